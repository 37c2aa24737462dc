"""Reads from a loss's graph which of its terms are means over a counted number of items, such as tokens."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

_NLL = ("NllLossBackward0", "NllLoss2DBackward0")
_MEAN = 1  # torch's code for reduction="mean"
# Label smoothing adds a second term, which is divided by the same count.
_SMOOTHING = ["SumBackward0", "MaskedFillBackward0", "NegBackward0"]
_LINEAR = {
    "Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "Stack", "Cat", "ToCopy", "Clone", "Alias",
    "View", "Squeeze", "Unsqueeze", "NanToNum",
}  # fmt: skip
_NONLINEAR = {"Exp", "Log", "Pow", "Sqrt", "Abs", "Clamp", "Where"}


@dataclass
class Terms:
    """What one replica's loss is made of. The tensors are scalars, on the loss's device or the CPU."""

    # The loss is a sum of these, times constants, and the rest.
    nodes: list[Any] = field(default_factory=list)
    counts: list[Tensor] = field(default_factory=list)  # what each of those was divided by
    constants: list[Tensor] = field(default_factory=list)
    suspects: list[Tensor] = field(default_factory=list)  # perhaps counts, of terms that cannot be reweighted
    has_rest: bool = False


def _first_descendants(node: Any, depth: int) -> list[Any]:
    found: list[Any] = []
    while len(found) < depth and node.next_functions and (node := node.next_functions[0][0]) is not None:
        found.append(node)
    return found


def _is_of_one_row(node: Any, rows: int) -> bool:
    """As in a sum of cross_entropy(logits[i], labels[i]), which is a mean over rows after all."""
    for below in _first_descendants(node, 5):
        if below.name() == "SelectBackward0" and below._saved_dim == 0:
            return bool(below._saved_self_sym_sizes[0] == rows)
        if below.name() == "UnbindBackward0" and below._saved_dim == 0:
            return len(below._input_metadata) == rows
    return False


def _scalars(values: Any) -> list[Tensor]:
    return [value.detach() for value in values if isinstance(value, Tensor) and value.dim() == 0]


def _visit(node: Any, is_linear: bool, rows: int, terms: Terms) -> list[tuple[Any, bool]]:
    """Note what this node says, and return those to visit next."""
    name = node.name()
    children = [child for child, _ in node.next_functions]
    live, operation = [child for child in children if child is not None], name.partition("Backward")[0]
    below = [each.name() for each in _first_descendants(node, 3)] if name == "DivBackward0" else []
    if (name in _NLL and node._saved_reduction == _MEAN) or below == _SMOOTHING:
        count = node._saved_total_weight if name in _NLL else node._saved_other.detach()
        if _is_of_one_row(node, rows):
            terms.has_rest = True
        elif is_linear:
            terms.nodes.append(node)
            terms.counts.append(count)
        else:
            terms.suspects.append(count)
        return []
    if name == "CompiledFunctionBackward":  # its graph is hidden, but it too has saved what it divided by
        terms.suspects += [each for each in _scalars(node.saved_tensors) if each.is_floating_point()]
    if operation not in _LINEAR and operation not in _NONLINEAR:
        terms.has_rest = True
        return []
    if operation in _NONLINEAR or (
        operation in ("Mul", "Div") and (len(live) > 1 or (operation == "Div" and children[0] is None))
    ):
        is_linear, terms.has_rest = False, True
    elif name in ("MulBackward0", "DivBackward0"):
        constant = _scalars([node._saved_self if children[0] is None else node._saved_other])
        is_of_a_sum = bool(below) and (
            below[0] == "SumBackward0" or getattr(live[0], "_saved_reduction", _MEAN) != _MEAN
        )
        (terms.suspects if is_of_a_sum else terms.constants).extend(constant)
    return [(child, is_linear) for child in live]


def plain_count(loss: Tensor) -> float | None:
    """The count, at little cost, if the loss is just one cross entropy on the CPU."""
    try:
        count = getattr(loss.grad_fn, "_saved_total_weight", None)
    except RuntimeError:  # the graph has been freed, which the backward pass will say
        return None
    return count.tolist() if count is not None and count.is_cpu else None  # a third of item()'s time


def terms_of(loss: Tensor, rows: int) -> Terms:
    """`rows` are those of the slice."""
    terms, todo = Terms(), [] if loss.grad_fn is None else [(loss.grad_fn, True)]
    seen = set(todo)
    with contextlib.suppress(RuntimeError):  # the graph has been freed, which the backward pass will say
        for node, is_linear in todo:
            new = [pair for pair in dict.fromkeys(_visit(node, is_linear, rows, terms)) if pair not in seen]
            seen.update(new)
            todo += new
    sizes = (
        {node._saved_self.shape[1:2] for node in terms.nodes if node.name() in _NLL}
        if len(terms.nodes) == rows > 1
        else ()
    )
    if len(sizes) == 1 and all(node.name() in _NLL for node in terms.nodes):
        # One for each row, or as many heads: there is no telling which.
        return Terms(suspects=terms.suspects + terms.counts, has_rest=True)
    return terms
