"""Walks autograd's graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def walk(roots: Iterable[Any], seen: set[Any] | None = None) -> Iterator[Any]:
    """These nodes and all that they lead to, nearest first, but for those already `seen`."""
    seen = set() if seen is None else seen
    found = [root for root in dict.fromkeys(roots) if root is not None and root not in seen]
    seen.update(found)
    for node in found:
        yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)


def leaves(nodes: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors whose gradients these nodes accumulate."""
    return (leaf for node in nodes if (leaf := getattr(node, "variable", None)) is not None)
