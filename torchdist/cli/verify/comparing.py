"""Finds the first tensor in which an update differs from one process's by more than rounding."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

# Of a gradient's norm, by the coarsest dtype that went into it.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_FLOOR = 1e-2  # of the largest gradient's norm. A gradient that should be 0 is all rounding
_UPDATE_TOLERANCE = 0.05


class Update(NamedTuple):
    """The state after one update."""

    gradients: Tensors
    buffers: Tensors
    weights: Tensors


class Difference(NamedTuple):
    """A tensor that is not one process's."""

    kind: str  # "gradient", "buffer" or "weight"
    name: str
    how: str


def _size(tensor: Tensor) -> float:
    """The norm of its finite elements."""
    size = float(tensor.norm())
    return size if 1e-15 < size < math.inf else float(tensor.nan_to_num(0.0, 0.0, 0.0).abs().double().norm())


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())  # the first is much quicker


def _wide(tensor: Tensor) -> Tensor:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return (
        tensor if is_inexact and tensor.itemsize >= 4 else tensor.float() if is_inexact else tensor.double()
    )


def _how(
    mine: Tensor | None, theirs: Tensor | None, scale: float, limit: float, counted: Tensor | None = None
) -> str | None:
    if mine is None or theirs is None:
        present = mine if theirs is None else theirs
        if present is None or not present.any():
            return None
        return f"is missing {'on the ranks' if mine is None else 'in one process'}"
    if mine.shape != theirs.shape:
        return f"has shape {list(mine.shape)} instead of {list(theirs.shape)}"
    if not (_is_finite(mine) and _is_finite(theirs)) and not torch.equal(mine.isfinite(), theirs.isfinite()):
        return "is finite in one run, and not in the other"
    gaps = _wide(mine) - _wide(theirs)
    gap = _size(gaps if counted is None else gaps.mul_(counted))
    return None if gap <= limit else f"is off by {gap / scale:.2%}" if scale else f"is off by {gap:.2g}"


class Comparer:
    """Each update starts from one process's weights, so rounding does not add up over the steps."""

    def __init__(self) -> None:
        self.dtypes = {torch.float64}  # that the script has computed in
        # Where a gradient is mostly rounding, Adam makes a full update of it. Such elements are left out.
        self._counted: Tensors = {}

    def first_difference(self, mine: Update, theirs: Update, before: Tensors) -> Difference | None:
        self.dtypes |= {each.dtype for each in theirs.gradients.values()}
        tolerance = max(_TOLERANCES.get(dtype, _TOLERANCES[torch.float32]) for dtype in self.dtypes)
        floor = _FLOOR * max((_size(_wide(each)) for each in theirs.gradients.values()), default=0.0)
        is_skipped = not all(map(_is_finite, (*theirs.gradients.values(), *mine.gradients.values())))
        for name in (
            () if is_skipped and torch.float16 in self.dtypes else {**theirs.gradients, **mine.gradients}
        ):
            found, expected = mine.gradients.get(name), theirs.gradients.get(name)
            scale = 0.0 if expected is None else _size(_wide(expected))
            if how := _how(found, expected, scale, tolerance * (scale + floor)):
                return Difference("gradient", name, how)
            if found is not None and expected is not None:
                agrees = (_wide(found) - _wide(expected)).abs() <= _wide(expected).abs().mul_(0.01)
                self._counted[name] = agrees & self._counted.get(name, agrees)
        for kind, founds, expecteds in (
            ("buffer", mine.buffers, theirs.buffers),
            ("weight", mine.weights, theirs.weights),
        ):
            for name, expected in expecteds.items():
                start = before.get(name)
                moved = _size(
                    _wide(expected)
                    - (_wide(start) if start is not None and start.shape == expected.shape else 0)
                )
                rounding = (
                    4 * torch.finfo(expected.dtype).eps * _size(_wide(expected))
                    if expected.is_floating_point()
                    else 0
                )
                share = (
                    min(10 * tolerance, 0.5)
                    if kind == "buffer" or tolerance < 1e-6
                    else max(_UPDATE_TOLERANCE, 5 * tolerance)
                )
                share = max(share, 1e-4) if kind == "weight" else share
                if how := _how(
                    founds.get(name), expected, moved, share * moved + rounding, self._counted.get(name)
                ):
                    return Difference(kind, name, how + " of its change" * how.endswith("%"))
        return None
