"""How replicas agree to repeat a step of `run` in which one of them ran out of memory."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from torchdist.collectives.control import job
from torchdist.errors import CollectiveAbortedError
from torchdist.memory import undo
from torchdist.memory.steps import RetryGroup

if TYPE_CHECKING:
    from torchdist.strategies.base import Strategy

T = TypeVar("T")

_NEWS = "is recovering from running out of memory in run()"
_SIGNS = (_NEWS, "OutOfMemoryError", "ResourceExhaustedError")


class Replicas(RetryGroup):
    def __init__(self, strategy: "Strategy") -> None:
        self._strategy, self._team = strategy, strategy._team

    @property
    def _is_alone(self) -> bool:
        return self._team.size == 1 or bool(self._team.refusal)

    def trained(self) -> Iterable[Tensor]:
        return self._strategy._models.parameters()

    def attempt(self, step: Callable[[], T]) -> T:
        with self._team.numbered_step():
            result = step()
            if not self._is_alone:
                self._team.barrier("the end of run()")  # so that none goes on while another may yet fail
        return result

    def begin_update(self) -> None:
        """Only once all have come this far, since it cannot be undone."""
        if undo.current() is not None and not self._is_alone:
            self._team.barrier("optimizer.step() in run()")
        undo.forbid("the optimizer had begun its update")

    def is_secondary(self, error: BaseException) -> bool:
        return isinstance(error, CollectiveAbortedError) and any(sign in error.reason for sign in _SIGNS)

    def halt(self) -> bool:
        if self._is_alone:
            return False
        job.current().reset(_NEWS)  # which also gives up buckets of gradients that were on their way
        if self._strategy.device.type == "cuda":
            torch.cuda.synchronize(self._strategy.device)
        return True

    def agree(self, objection: str | None) -> str | None:
        if self._is_alone:
            return objection
        objections = self._team.gather_values(objection, "run() after running out of memory")
        return objection or next(
            (
                f"Out of memory on some replica. On rank {rank}: {each}"
                for rank, each in enumerate(objections)
                if each
            ),
            None,
        )
