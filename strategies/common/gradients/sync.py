"""The interface by which `Step` has the replicas' gradients summed."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchdist.data import Slice


class GradientSync:
    """Makes `.grad` the global gradient. This base class is for loops that see whole batches."""

    sums_slices = False  # whether each replica's loss is that of its slice, and so needs a weight
    sees_any_step = False  # whether it must also act when an optimizer that was never prepared steps
    in_no_sync = is_scaled = False  # `Step` sets these

    def __init__(self) -> None:
        self.notes: dict[str, Any] = {}  # go to every rank with the next sum, at no further call
        # Each is given all ranks' notes, if there are any, and a way to list the parameters that were summed.
        self.listeners: list[Callable[[list[dict[str, Any]], Callable[[], list[Tensor]]], None]] = []
        self.subject = ""  # the batch of the latest pass, which must be the same on every rank

    def begin_backward(self, part: Slice | None, accumulates: bool) -> None:
        """Before anything touches `.grad`. It `accumulates` if another pass came since the last update."""

    def is_syncing(self) -> bool:
        """Whether a backward pass ends with the sum."""
        return False

    def collecting(self, loss: Tensor, options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
        """Around autograd's own pass."""
        return contextlib.nullcontext()

    def end_backward(self) -> None:
        """Before the loop can see `.grad` again, even after an exception."""

    def finalize(self, parameters: Iterable[Tensor], stepping: Optimizer | None = None) -> bool:
        """Make these gradients global, before a clip or that optimizer's update. True if any changed."""
        return False

    def trains(self, parameters: list[Tensor]) -> bool:
        """Whether any of these is a prepared model's."""
        return False

    def table_factor(self) -> float:
        """What a table multiplies the sum of the replicas' gradients by, in the pass that is running."""
        return 1.0

    def keep_undo_point(self) -> None:
        """At the start of `run`: note how to forget the passes that follow."""

    def set_aside(self) -> contextlib.AbstractContextManager[None]:
        """Gradients that are computed inside are this rank's own, and are gone afterwards."""
        return contextlib.nullcontext()
