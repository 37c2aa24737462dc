"""Notices a loop that keeps compiling, which is what makes most TPU jobs slow."""

from collections import deque
from typing import Any

from torchdist import trees
from torchdist.callsite import warn
from torchdist.strategies.tpu.runtime import Runtime

_STEPS = 16  # that are judged together
_TOO_MANY = 12  # of them with a compilation


class Recompilations:
    """Counts the steps that compile, and warns once if most do."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._count = runtime, runtime.compilations()
        self._compiled: deque[bool] = deque(maxlen=_STEPS)
        self._shapes: deque[tuple[tuple[int, ...], ...]] = deque(maxlen=_STEPS)
        self._has_warned = False

    def note_batch(self, batch: Any) -> None:
        self._shapes.append(tuple(tuple(tensor.shape) for tensor in trees.tensors(batch)))

    def note_step(self) -> None:
        count, self._count = self._count, self._runtime.compilations()
        self._compiled.append(self._count > count)
        if sum(self._compiled) < _TOO_MANY or self._has_warned:
            return
        self._has_warned, shapes = True, list(dict.fromkeys(self._shapes))
        cause = (
            f"The batches' shapes keep changing ({shapes[-2]!s:.100}, then {shapes[-1]!s:.100}). Pad to a "
            "few fixed lengths."
            if len(shapes) > _STEPS // 4
            else "The likely cause is a Python number that changes in each step, which should be a tensor on "
            "the device; or a shape that depends on the data, as from a mask or nonzero. PT_XLA_DEBUG=1 "
            "shows the lines."
        )
        warn(
            f"XLA has compiled a new program in {sum(self._compiled)} of the last {len(self._compiled)} "
            f"steps. {cause}"
        )
