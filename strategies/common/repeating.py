"""How replicas agree to repeat a step of `run` in which one of them ran out of memory."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from torchdist.collectives.control import job
from torchdist.collectives.peers import PeerCommunicator
from torchdist.errors import OUT_OF_MEMORY, CollectiveAbortedError
from torchdist.memory.steps import RetryGroup
from torchdist.strategies.common.models import Prepared

T = TypeVar("T")


class RetryingReplicas(RetryGroup):
    """The ranks that commit together, and so also repeat a step together."""

    def __init__(self, comm: PeerCommunicator, device: torch.device, prepared: Prepared) -> None:
        self._comm, self._device, self._prepared = comm, device, prepared

    def trained(self) -> Iterable[Tensor]:
        return self._prepared.parameters()

    def attempt(self, step: Callable[[], T]) -> T:
        with self._comm.numbered_step():
            result = step()
            if not self._comm.is_alone:
                self._comm.barrier("the end of run()")  # so that none goes on while another may yet fail
        return result

    def is_secondary(self, error: BaseException) -> bool:
        return isinstance(error, CollectiveAbortedError) and error.cause == OUT_OF_MEMORY

    def halt(self) -> bool:
        if self._comm.is_alone:
            return False
        # This also gives up the buckets of gradients that were on their way.
        job.current().reset("is recovering from running out of memory in run()", OUT_OF_MEMORY)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return True

    def agree(self, objection: str | None) -> str | None:
        if self._comm.is_alone:
            return objection
        everyones = self._comm.gather_values(objection, "run() after running out of memory")
        others = (
            f"Out of memory on some replica. On rank {rank}: {each}"
            for rank, each in enumerate(everyones)
            if each
        )
        return objection or next(others, None)
