"""Reads from a loss's graph which of its terms are means over a counted number of items, such as tokens."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch._C import _autograd

from torchdist.memory.graphs import walk

# What a cross entropy is taken over: all rows of the slice, one row, or there is no telling on this rank.
BATCH, ROW, EITHER = "b", "r", "e"

_NLL = ("NllLossBackward0", "NllLoss2DBackward0")
_MEAN, _SUM = 1, 2  # torch's codes for a loss's `reduction`
# Label smoothing adds a second term, which is divided by the same count.
_SMOOTHING = ["SumBackward0", "MaskedFillBackward0", "NegBackward0"]
_LINEAR = {
    "Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "Stack", "Cat", "ToCopy", "Clone", "Alias",
    "View", "Squeeze", "Unsqueeze", "NanToNum",
}  # fmt: skip
_NONLINEAR = {"Exp", "Log", "Pow", "Sqrt", "Abs", "Clamp", "Where"}


class Path(NamedTuple):
    """What is done to a node's value on its way to the loss."""

    is_linear: bool = True
    scale: float = 1.0  # the product of the constants that are on the host
    constants: tuple[Tensor, ...] = ()  # those that are on a GPU
    is_scaled: bool = False  # by any constant, even if that is 1 this time
    is_added: bool = False  # to other terms
    is_divided: bool = False  # by the slice's rows, or a multiple of them

    @property
    def may_average_rows(self) -> bool:
        return self.is_added and self.is_divided


class Term(NamedTuple):
    """One mean cross entropy."""

    node: Any
    total: Tensor  # what it was divided by
    targets: int
    path: Path
    span: str


@dataclass
class Terms:
    """What one replica's loss is made of. The tensors are scalars, on the loss's device or the CPU."""

    counted: list[Term] = field(default_factory=list)  # the loss is a sum of these, scaled, and the rest
    suspects: list[Tensor] = field(default_factory=list)  # perhaps counts, of terms that cannot be reweighted
    means: list[tuple[float, float]] = field(default_factory=list)  # of any other: its items and its scale
    hidden: list[tuple[Any, float]] = field(default_factory=list)  # checkpointed cross entropies, and scales
    has_rest: bool = False


def _saved(node: Any, name: str) -> Any:
    """None if it was saved under `checkpoint`, or if the graph has been freed, which the pass will say."""
    # Reading it would run that part of the model once more. That begins by pushing hooks, which now fails.
    _autograd._saved_tensors_hooks_disable("only looking", False)
    try:
        return getattr(node, name, None)
    except RuntimeError:
        return None
    finally:
        _autograd._saved_tensors_hooks_enable()


def _scalar(node: Any, name: str) -> Tensor | None:
    value = _saved(node, f"_saved_{name}")
    return value.detach() if isinstance(value, Tensor) and value.dim() == 0 else None


def _first_descendants(node: Any, depth: int) -> list[Any]:
    found: list[Any] = []
    while len(found) < depth and node.next_functions and (node := node.next_functions[0][0]) is not None:
        found.append(node)
    return found


def _items_into(node: Any) -> int:
    child, output = node.next_functions[0]
    shape = (0,) if child is None else child._input_metadata[output].shape
    return math.prod(size for size in shape if type(size) is int)  # a jagged dimension has none


def _picks_one_row(node: Any, rows: int) -> bool:
    """As in cross_entropy(logits[i], labels[i])."""
    for below in _first_descendants(node, 5 if node.name() in _NLL else 9):
        if below.name() == "SelectBackward0" and below._saved_dim == 0:
            return bool(below._saved_self_sym_sizes[0] == rows)
        if below.name() == "UnbindBackward0" and below._saved_dim == 0:
            return len(below._input_metadata) == rows
    return False


def _is_a_sum(node: Any) -> bool:
    for each in (node, *_first_descendants(node, 3)):
        if each.name() not in ("NegBackward0", "MulBackward0", "ToCopyBackward0"):
            return each.name() == "SumBackward0" or getattr(each, "_saved_reduction", _MEAN) != _MEAN
    return False


def _is_multiple(number: float, rows: int) -> bool:
    """One row divides anything, so there only 1 says something."""
    if rows < 2 or not math.isfinite(number):
        return number == rows
    return number >= rows and math.isclose(number / rows, round(number / rows))


def _scaled(path: Path, constant: Tensor, divides: bool, rows: int) -> Path:
    path = path._replace(is_scaled=True)
    if not constant.is_cpu or constant.is_complex():
        return path._replace(constants=(*path.constants, constant))
    value = float(constant)
    inverse = 1 / value if value else math.inf
    factor, divisor = (inverse, value) if divides else (value, inverse)
    return path._replace(scale=path.scale * factor, is_divided=path.is_divided or _is_multiple(divisor, rows))


def _note_cross_entropy(node: Any, path: Path, rows: int, terms: Terms) -> None:
    is_nll = node.name() in _NLL
    if (count := _scalar(node, "total_weight" if is_nll else "other")) is None:
        terms.has_rest = True
        terms.hidden += [(node, path.scale)] * (is_nll and not path.may_average_rows)
        return
    targets = node._saved_target.numel() if is_nll else _items_into(node.next_functions[0][0])
    # With as many targets as rows, it may as well be one time step of all the rows.
    span = ROW if targets != rows and _picks_one_row(node, rows) else BATCH
    if path.is_linear:
        terms.counted.append(Term(node, count, targets, path, span))
    elif span == BATCH and not path.may_average_rows:
        terms.suspects.append(count)


def _visit(node: Any, path: Path, rows: int, terms: Terms) -> list[tuple[Any, Path]]:
    """Note what this node says, and return those to visit next."""
    name = node.name()
    children = [child for child, _ in node.next_functions]
    live, operation = [child for child in children if child is not None], name.partition("Backward")[0]
    is_mean = name == "MeanBackward0" or getattr(node, "_saved_reduction", None) == _MEAN
    is_smoothing = (
        name == "DivBackward0" and [each.name() for each in _first_descendants(node, 3)] == _SMOOTHING
    )
    if (is_mean and name in _NLL) or is_smoothing:
        _note_cross_entropy(node, path, rows, terms)
        return []
    if is_mean:
        items = _items_into(node)
        terms.means += [(items, path.scale)] * bool(
            path.scale and not (path.may_average_rows or path.constants)
        )
        path = path._replace(is_divided=path.is_divided or rows == 1 or _is_multiple(items, rows))
    if name == "CompiledFunctionBackward":
        # Its graph is hidden, but it too has saved what it divided by.
        saved = (each for each in _saved(node, "saved_tensors") or () if each is not None and each.dim() == 0)
        terms.suspects += [each.detach() for each in saved if each.is_floating_point()]
    if operation not in _LINEAR and operation not in _NONLINEAR:
        terms.has_rest |= path.scale != 0
        return []
    if operation in _NONLINEAR or (
        operation in ("Mul", "Div") and (len(live) > 1 or (operation == "Div" and children[0] is None))
    ):
        path, terms.has_rest = path._replace(is_linear=False), True
    elif name in ("MulBackward0", "DivBackward0"):
        if (constant := _scalar(node, "self" if children[0] is None else "other")) is not None:
            terms.suspects += [constant] * (_is_a_sum(live[0]) and not path.may_average_rows)
            path = _scaled(path, constant, operation == "Div", rows)
    elif operation in ("Stack", "Cat") or (operation == "Add" and (rows > 1 or None in children)):
        path = path._replace(is_added=True)  # Python's sum() begins by adding to 0
    return [(child, path) for child in live]


def _with_spans(terms: list[Term], rows: int) -> list[Term]:
    """Averaged terms that are as many as the rows may be one for each row, or the heads of one model."""
    averaged = [each for each in terms if each.span == BATCH and each.path.may_average_rows]
    if not rows or len(averaged) % rows:
        return terms
    span = ROW if any(each.targets % rows for each in averaged) else EITHER
    return [
        each._replace(span=span) if each.span == BATCH and each.path.may_average_rows else each
        for each in terms
    ]


def _sums_rows(node: Any, rows: int) -> bool:
    """Whether it is a loss with reduction="sum" of those rows, and not a penalty on a weight."""
    if getattr(node, "_saved_reduction", None) != _SUM or rows < 2:
        return False
    child, output = node.next_functions[0]
    if child is None or hasattr(child, "variable"):
        return False
    # Weights for each element may make it a mean.
    is_weighted = node.name() not in _NLL and _saved(node, "_saved_weight") is not None
    return not is_weighted and any(
        type(size) is int and size % rows == 0 for size in child._input_metadata[output].shape[:1]
    )


def is_summed_over_slice(loss: Tensor, rows: int) -> bool:
    """Whether its graph shows a loss with reduction="sum", perhaps plus other sums, and undivided."""
    nodes, terms = [loss.grad_fn], list[Any]()
    for node in nodes:
        if node is not None and node.name() == "AddBackward0":
            nodes += [child for child in {child for child, _ in node.next_functions} if child not in nodes]
        elif node is not None:
            terms.append(node)
    return (
        any(_sums_rows(each, rows) for each in terms)
        and all(map(_is_a_sum, terms))
        # A loss of gathered rows is the global one already.
        and not any(node.name() == "_GatherBackward" for node in walk(terms))
    )


def plain_count(loss: Tensor) -> float | None:
    """The count, at little cost, if the loss is just one cross entropy on the CPU."""
    count = _saved(loss.grad_fn, "_saved_total_weight")
    return count.tolist() if count is not None and count.is_cpu else None  # which is quicker than item()


def terms_of(loss: Tensor, rows: int) -> Terms:
    """`rows` are those of the slice."""
    terms, todo = Terms(), [] if loss.grad_fn is None else [(loss.grad_fn, Path())]
    seen = set()
    try:
        for node, path in todo:
            if (key := (node, path.is_linear, path.scale == 0)) not in seen:
                seen.add(key)
                todo += _visit(node, path, rows, terms)
    except RuntimeError:  # as for the shape of a nested tensor
        terms.has_rest = True
    terms.counted = _with_spans(terms.counted, rows)
    return terms
