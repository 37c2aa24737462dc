"""Who takes part in what. Other code asks the mesh for the ranks of a role, and keeps no rank or size."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control import job as jobs
from torchdist.collectives.control.job import this_process
from torchdist.collectives.peers import PeerCommunicator
from torchdist.collectives.world import World

_IN_LOCAL = "this code is inside strategy.local(). Move the call out of that block."
_CLOSED = "the strategy is closed. Close it after the last such call."


class Mesh:
    """One communicator for each role. All are the same one until a strategy, while it builds, splits them.

    - `world`: every training process. For `barrier`, `broadcast` and `chief_first`.
    - `batch`: the ranks that split a batch. For loaders, `gather` and `reduce`.
    - `grad`: the ranks whose gradients are summed. For `count=`, batch norm and tables.
    - `step`: the ranks that commit an update, and save a checkpoint, together.
    """

    def __init__(self, connection: World, transport: str, timeout: float) -> None:
        self._connection, self._timeout = connection, timeout
        self.step = connection.communicator(transport, timeout)
        self.grad: Communicator = self.step
        self.world: Communicator = self.step
        self.batch: Communicator = self.step
        self._own = [self.step]
        self.local_rank, self.is_closed = connection.local_rank, False

    @property
    def generation(self) -> int:
        """How often the job's groups have formed anew, as they do at `td.reset`. The roles outlast that."""
        return jobs.current().generation

    @property
    def local_size(self) -> int:
        """How many of the connected ranks are on this host."""
        return self._connection.hosts.count(self._connection.hosts[self.step.rank])

    def hosts(self) -> list[Any]:
        """For each rank of `world`, a value that is equal for those on one host. All must call it."""
        if self.world is self.step:
            return self._connection.hosts
        machine = this_process(0, self._connection.cluster.node_rank).machine
        return self.world.gather_values(machine, "chief_first(local=True)")

    def split(self, size: int) -> PeerCommunicator:
        """This rank's run of `size` consecutive ranks of `step`."""
        if size == self.step.size:
            return self.step
        self._own.append(self._connection.communicator("auto", self._timeout, size))
        return self._own[-1]

    def start_default_group(self, name: str, backend: str) -> None:
        self._connection.start_default_group(self.step, name, backend, self._timeout)

    def _refuse(self, why: str | None) -> None:
        for communicator in (self.world, self.batch, self.grad, *self._own):
            communicator.refusal = _CLOSED if self.is_closed else why

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, every call raises."""
        before = self.step.refusal
        self._refuse(_IN_LOCAL)
        try:
            yield
        finally:
            self._refuse(before)

    def close(self, error: BaseException | None) -> None:
        """Leave the job, and tell the other ranks of the error if there is one."""
        self._connection.leave(error)
        self.is_closed = True
        self._refuse(_CLOSED)
        for communicator in self._own:
            communicator.close()
