"""Variables on servers. A worker's first replica makes each update, and tells the others the result."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torchdist.collectives.numbering import numbers_in
from torchdist.collectives.operations import describe
from torchdist.collectives.relayed import Alone
from torchdist.strategies.parameter_server import roles
from torchdist.strategies.parameter_server.server.state import GLOBAL_STEP, Tag
from torchdist.strategies.parameter_server.servers import Servers
from torchdist.strategies.setup import Setup
from torchdist.variables import StepCounter, VariableHome, VariableStore

_colocated: ContextVar[int | None] = ContextVar("torchdist_colocated", default=None)

_in_update = ContextVar("torchdist_in_update", default=False)


class RemoteVariableStore(VariableStore):
    """A value on one server."""

    def __init__(self, home: "ServerVariables", server: int, key: str) -> None:
        self.server, self._key, self._comm = server, key, home.comm
        self._servers, self._worker, self._home = home.servers, home.updating, home.device
        self.placement = self._servers.placement(server)
        self.device = roles.central_device() if self._servers.is_central else roles.CPU

    def _tag(self) -> Tag:
        if _in_update.get():
            raise RuntimeError(
                "The function given to strategy.update may run several times, so it must update no variable."
            )
        return self._servers.tag(f"rank {self._servers.rank}")

    def _set(self, tag: Tag, value: Tensor, adds: bool = False, version: int | None = None) -> Any:
        return self._servers.call(
            self.server, "set_variable", tag=tag, key=self._key, value=value, adds=adds, version=version
        )

    def _by_first(self, call: Callable[[], Any]) -> Any:
        if self._worker.size == 1:
            return call()
        return self._worker.broadcast_value(
            call() if self._worker.rank == 0 else None, f"an update of {self._key}"
        )

    def _change(self, value: Tensor, adds: bool) -> Tensor:
        with self._servers.lock:
            tag = self._tag()
            result: Tensor = self._by_first(lambda: self._set(tag, value, adds))
        return result.to(self._home)

    def as_int(self) -> int:
        return int(self._servers.call(self.server, "read_variable", key=self._key)[0])

    def read(self) -> Tensor:
        value: Tensor = self._servers.call(self.server, "read_variable", key=self._key)[0]
        return value.to(self._home)

    def write(self, value: Tensor) -> Tensor:
        return self._change(value, False)

    def add(self, amount: Tensor) -> Tensor:
        return self._change(amount, True)

    def set_alone(self, value: Tensor, adds: bool = False) -> None:
        """Without this worker's other replicas."""
        with self._servers.lock:
            self._set(self._tag(), value, adds)

    def restore(self, value: Tensor) -> None:
        if self._servers.takes_restore and self._comm.rank == 0:
            self.set_alone(value)

    def update(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Tries again if another worker changed the value in the meantime."""
        with self._servers.lock:
            tag = self._tag()
            while True:
                value, version = self._by_first(
                    lambda: self._servers.call(self.server, "read_variable", key=self._key)
                )
                token = _in_update.set(True)
                try:
                    new = function(value.to(self._home))
                finally:
                    _in_update.reset(token)
                result: Tensor | None = self._by_first(lambda: self._set(tag, new, version=version))  # noqa: B023
                if result is not None:
                    return result.to(self._home)


class ServerVariables(VariableHome):
    """Places variables round the servers, in the order in which they are made."""

    def __init__(
        self, setup: Setup, device: torch.device, servers: Servers, replicas_per_worker: int
    ) -> None:
        super().__init__(setup.mesh.step, device, setup.tracker.note_combining)
        self.servers = servers
        self.updating = Alone() if setup.mesh.step.is_elastic else setup.mesh.run_of(replicas_per_worker)
        self.steps = RemoteVariableStore(self, 0, GLOBAL_STEP)
        self._made = self._turns = 0
        setup.on_regroup.append(self._regroup)

    def _regroup(self, term: int) -> None:
        self._made = self._turns = next(numbers_in(term))

    def step_store(self, counter: StepCounter) -> VariableStore:
        return self.steps  # the first server counts the updates of all workers

    @contextlib.contextmanager
    def beside(self, store: VariableStore) -> Iterator[None]:
        token = _colocated.set(store.server if isinstance(store, RemoteVariableStore) else _colocated.get())
        try:
            yield
        finally:
            _colocated.reset(token)

    def make(self, value: Tensor, label: str) -> RemoteVariableStore:
        if value.is_meta:
            raise ValueError(f"{label} cannot start from a tensor on the meta device. Give it values.")
        if (server := _colocated.get()) is None:
            server, self._turns = self._turns % self.servers.count, self._turns + 1
        key, self._made = f"variable {self._made}", self._made + 1
        form = f"{label} of {describe(value.cpu())}"
        self.servers.declare(key, form, "make_variable", {server: {"key": key, "value": value}})
        return RemoteVariableStore(self, server, key)
