"""A mean over no items has NaN gradients even at weight 0. This stops them on a replica that has no items.

Zeroing that replica's gradients afterwards would be wrong. Its rows may still matter through batch norm or
`gather`, which would also have spread the NaN to the other replicas.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from torchdist.memory.graphs import walk
from torchdist.strategies.common.weighting import Weight

Cleaner = Callable[[Tensor], Tensor]
Cleaners = dict[Node, dict[int, Cleaner]]  # for the gradients that leave each node, by their position


def _without_nan(gradient: Tensor) -> Tensor:
    return gradient.nan_to_num(0.0, 0.0, 0.0)


def _children(node: Node) -> Iterator[tuple[int, Node]]:
    return ((place, child) for place, (child, _) in enumerate(node.next_functions) if child is not None)


def _may_communicate(node: Node) -> bool:
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"


def _makes_our_calls(node: Node) -> bool:
    """Reentrant checkpointing counts, since it hides its layers."""
    function = getattr(node, "_forward_cls", type(node))
    return function.__module__.startswith(("torchdist.", "torch.utils.checkpoint"))


def _descendants(nodes: list[Node]) -> set[Node]:
    return set(walk(child for node in nodes for _, child in _children(node)))


def _may_be_sparse(node: Node) -> bool:
    """Its own gradients cannot be cleaned."""
    return type(node).__name__.startswith("Embedding") and getattr(node, "_saved_sparse", False)


def _where_needed(graph: list[Node], is_weightless: Tensor) -> Cleaners:
    """On a GPU every replica runs the cleaners, since its host cannot know its weight. So they are few.

    Until it reaches a node that may bring in other replicas' gradients, a weightless gradient is just 0. It
    is set to that as it leaves this part of the graph. Beyond, NaN is removed after the first such nodes,
    before our own calls, and before the parameters.
    """
    zero = functools.cache(lambda dtype, device: torch.zeros((), dtype=dtype, device=device))

    def to_zero(gradient: Tensor) -> Tensor:
        return torch.where(is_weightless.to(gradient.device), zero(gradient.dtype, gradient.device), gradient)

    def to_finite(gradient: Tensor) -> Tensor:
        return torch.where(is_weightless.to(gradient.device), _without_nan(gradient), gradient)

    opaque = list(filter(_may_communicate, graph))
    ours = list(filter(_makes_our_calls, opaque))
    beyond, shared = _descendants(opaque), _descendants(ours).union(ours)
    cleaners: Cleaners = {}
    for node in graph:
        for place, child in _children(node):
            is_last = not child.next_functions or _may_be_sparse(child)
            if node in beyond or _may_communicate(node):
                if is_last or node not in beyond or (child in shared and node not in shared):
                    cleaners.setdefault(node, {})[place] = to_finite
            elif is_last or child in beyond or _may_communicate(child):
                cleaners.setdefault(node, {})[place] = to_zero
    return cleaners


def _clean(
    cleaners: dict[int, Cleaner], gradients: tuple[Tensor | None, ...], _: object
) -> tuple[Tensor | None, ...]:
    return tuple(
        cleaners[place](each) if place in cleaners and each is not None and not each.is_sparse else each
        for place, each in enumerate(gradients)
    )


@contextlib.contextmanager
def guarding(loss: Tensor, weight: Weight) -> Iterator[None]:
    """Around the backward pass."""
    cleaners: Cleaners = {}
    if isinstance(weight, Tensor):
        cleaners = _where_needed(list(walk([loss.grad_fn])), weight == 0)
    elif weight == 0:
        cleaners = {
            node: {place: _without_nan for place, _ in _children(node)} for node in walk([loss.grad_fn])
        }
    hooks = [node.register_hook(functools.partial(_clean, each)) for node, each in cleaners.items()]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
