"""Who takes part in what. Other code asks the mesh for the ranks of a role, and keeps no rank or size."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control.job import this_process
from torchdist.collectives.flat import FlatCalls
from torchdist.collectives.peers import PeerCommunicator
from torchdist.collectives.places import Kinship
from torchdist.collectives.relayed import Alone
from torchdist.collectives.world import World

_IN_LOCAL = "this code is inside strategy.local(). Move the call out of that block."
_CLOSED = "the strategy is closed. Close it after the last such call."


class Mesh:
    """One communicator for each role. Most are `step` until a strategy, while it builds, splits them.

    - `world`: every training process. For `barrier`, `broadcast` and `chief_first`.
    - `batch`: the ranks that split a batch. For loaders, `gather` and `reduce`.
    - `grad`: the ranks whose gradients are summed. For `count=`, batch norm and tables.
    - `tensor`: the ranks of one replica, which split its layers. Without `tensor_parallel`, this one alone.
    - `step`: the ranks that commit an update, and save a checkpoint, together.
    """

    def __init__(self, connection: World, transport: str, timeout: float) -> None:
        self.connection, self._timeout = connection, timeout
        self.step = connection.communicator(transport, timeout)
        self.grad: Communicator = self.step
        self.world: Communicator = self.step
        self.batch: Communicator = self.step
        self.tensor: Communicator = Alone()
        self.replica_size = 1
        self._own = [self.step]
        self._subgroups: dict[tuple[int, ...], FlatCalls] = {}
        self.local_rank, self.is_closed = connection.local_rank, False
        self.guest: tuple[int, int] | None = (
            None  # the rank and size that a joiner shows until it is admitted
        )
        self._backend = "gloo"  # of the default group

    @property
    def local_size(self) -> int:
        """How many of the connected ranks are on this host."""
        return self.connection.hosts.count(self.connection.hosts[self.step.rank])

    @property
    def step_hosts(self) -> list[int]:
        """For each rank of `step`, a number that is equal for those on one host."""
        return self.connection.hosts

    def hosts(self) -> list[Any]:
        """For each rank of `world`, a value that is equal for those on one host. All must call it."""
        if self.world is self.step:
            return self.connection.hosts
        machine = this_process(0, self.connection.cluster.node_rank).machine
        return self.world.gather_values(machine, "chief_first(local=True)")

    def among(self, ranks: Sequence[int]) -> FlatCalls:
        """Those ranks of `step`, this one among them. Asked for again, it is the same. It does not block."""
        if (members := tuple(ranks)) not in self._subgroups:
            step, kinship = self.step, self.step.kinship
            assert kinship is not None
            key = f"{step.key}, ranks {xxhash.xxh64_hexdigest(repr(members).encode())}"
            arguments = len(members), members.index(step.rank), step.transport, self._timeout
            comm = PeerCommunicator(
                key, *arguments, Kinship(kinship.family, members, kinship.places), step.losses
            )
            comm.refusal, self._subgroups[members] = step.refusal, FlatCalls(comm)
            step.relatives.append(comm)
            self._own.append(comm)
        return self._subgroups[members]

    def run_of(self, size: int) -> PeerCommunicator:
        """The run of that many consecutive ranks of `step` that this one is in."""
        first = self.step.rank - self.step.rank % size
        return self.step if size == self.step.size else self.among(range(first, first + size)).comm

    def divide(self, replica_size: int) -> None:
        """Make each replica that many consecutive ranks, which all get the same slice."""
        rank, size = self.step.rank, self.step.size
        self.replica_size, first = replica_size, rank - rank % replica_size
        self.tensor = self.among(range(first, first + replica_size)).comm
        self.batch = self.grad = self.among(range(rank % replica_size, size, replica_size)).comm

    def start_default_group(self, name: str, backend: str) -> None:
        self._backend = backend
        self.connection.start_default_group(self.step, name, backend, self._timeout)

    def reseat(self) -> None:
        """Follow the connection to its new ranks, which all call this. No role may have been split off."""
        self.step.reseat(*self.connection.seat())
        self._own, self._subgroups, self.guest = [self.step], {}, None
        self.refuse(None)
        self.connection.survey(self.step, "re-forming")
        self.start_default_group("re-forming", self._backend)

    def refuse(self, why: str | None) -> None:
        for communicator in (self.world, self.batch, self.grad, *self._own):
            communicator.refusal = _CLOSED if self.is_closed else why

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, every call raises."""
        before = self.step.refusal
        self.refuse(_IN_LOCAL)
        try:
            yield
        finally:
            self.refuse(before)

    def close(self, error: BaseException | None) -> None:
        """Leave the job, and tell the other ranks of the error if there is one."""
        self.connection.leave(error)
        self.is_closed = True
        self.refuse(_CLOSED)
        for communicator in self._own:
            communicator.close()
