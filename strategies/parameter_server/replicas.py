"""Prepares models whose weights the servers hold, and keeps the workers' copies fresh around checkpoints."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist.callsite import warn
from torchdist.collectives.numbering import numbers_in
from torchdist.eager import eager
from torchdist.embedding.shards import shard_of
from torchdist.parameters import parameters_of
from torchdist.strategies.common.replicas import Replicas
from torchdist.strategies.common.replicator import Choices
from torchdist.strategies.parameter_server import optimizers as plain_data
from torchdist.strategies.parameter_server.copies import Copies
from torchdist.strategies.parameter_server.gradients import ServerSync
from torchdist.strategies.parameter_server.placement import need_of
from torchdist.strategies.parameter_server.remote import ServerUpdater
from torchdist.strategies.parameter_server.variables import RemoteVariableStore, ServerVariables
from torchdist.strategies.setup import Setup
from torchdist.updater import Updater


class WorkerUpdater(Updater):
    """Runs an optimizer that the servers cannot, such as LBFGS, on every worker."""

    def __init__(self, gradients: ServerSync, steps: RemoteVariableStore) -> None:
        self._gradients, self._steps = gradients, steps

    @eager
    def apply(self, optimizer: Optimizer, step: Callable[[], Any], overflow: Tensor | None) -> Any:
        result = step()
        if self._gradients.comm.rank == 0:
            self._steps.set_alone(torch.tensor(int(not overflow), device="cpu"), adds=True)
        self._gradients.agree("the end of optimizer.step()")
        return result


class ServerReplicas(Replicas):
    """Puts weights and optimizers on the servers, which shard them whatever `shard_update` says."""

    takes_comm_hooks = False
    gradients: ServerSync

    def __init__(self, setup: Setup, gradients: ServerSync, variables: ServerVariables) -> None:
        super().__init__(setup, variables.device, gradients)
        self.servers, self._on_workers = variables.servers, WorkerUpdater(gradients, variables.steps)
        self.copies = Copies(self.servers, self.servers.consistency == "sync", self.comm)
        self.tickets = itertools.count()  # of the functions that any Coordinator schedules
        self._optimizer_numbers, self._restores = itertools.count(), itertools.count(1)
        self._named: dict[str, weakref.ref[Tensor]] = {}
        setup.on_regroup += [self._regroup, self.copies.regroup]

    def _regroup(self, term: int) -> None:
        """A joiner has not made the calls that the loop did, so numbers start from one that all know."""
        self._optimizer_numbers, self._restores = numbers_in(term), numbers_in(term)

    def placement(self) -> dict[str, list[str]]:
        return {
            name: list(
                map(self.servers.placement, sorted({piece.server for piece in self.copies.pieces(parameter)}))
            )
            for name, reference in self._named.items()
            if (parameter := reference()) is not None
        }

    def _check_can_step_here(self, optimizer: Optimizer, otherwise: str) -> None:
        if self.servers.consistency != "sync" or any(map(shard_of, parameters_of(optimizer))):
            raise ValueError(otherwise)

    def _runs_on_servers(self, optimizer: Optimizer) -> bool:
        if (why := plain_data.why_unsendable(optimizer)) is None:
            return True
        problem = f"{type(optimizer).__name__} cannot run on the parameter servers, since {why}."
        self._check_can_step_here(optimizer, f"{problem} Use another, or consistency='sync' without tables.")
        if not isinstance(optimizer, torch.optim.LBFGS):
            warn(f"{problem} It runs on the workers instead, each of which holds all of its state.")
        return False

    def add(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        if any(gradients.resized() for gradients in self.gradients.registry.all()):
            raise ValueError(
                "A parameter was resized, but the servers hold it already. Resize it before prepare."
            )
        remote = [each for each in optimizers if each not in self.updaters and self._runs_on_servers(each)]
        self.stateless.update(remote)
        super().add(model, optimizers, choices._replace(shard_update=False))
        self.copies.add(model, [(need_of(each), list(parameters_of(each))) for each in remote])
        for each in remote:
            key = f"optimizer {next(self._optimizer_numbers)}"
            self.updaters[each] = ServerUpdater(
                each, key, self.setup, self.servers, self.copies, self.gradients
            )
        for optimizer in optimizers:
            self.updaters.setdefault(optimizer, self._on_workers)
        for name, parameter in model.named_parameters():
            while (
                name in self._named and (known := self._named[name]()) is not None and known is not parameter
            ):
                name += "'"
            self._named[name] = weakref.ref(parameter)

    def adopt(self, optimizer: Optimizer) -> None:
        advice = "Only the servers can update these weights. Pass the optimizer to strategy.prepare."
        self._check_can_step_here(optimizer, advice)
        super().adopt(optimizer)

    def full_state(self, held: Any, keeps: bool = True) -> dict[str, Any]:
        """Between barriers, since another replica may be loading state before, or after."""
        if not self.comm.is_alone:
            self.comm.barrier("state_dict()")
        if isinstance(held, nn.Module) and not self.setup.is_closed:
            self.copies.refresh()
        state = super().full_state(held, keeps)
        if not self.comm.is_alone:
            self.comm.barrier("the end of state_dict()")
        return state

    def before_saving(self) -> None:
        self.comm.barrier("checkpointer.save()")  # so that every replica's updates of variables have arrived
        self.copies.refresh()
        super().before_saving()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """The chief's worker loads the servers. If it restarts, it must not take them back in time."""
        servers, key = self.servers, f"Call {next(self._restores)} of checkpointer.restore()"
        if servers.is_guest:
            yield
            return
        is_done = servers.call(0, "agree", key=key) is not None
        is_chiefs = servers.rank == self.comm.rank
        servers.takes_restore = is_chiefs and not self.comm.broadcast_value(is_done, "checkpointer.restore()")
        yield
        if servers.takes_restore:
            self.copies.refresh()
            self.comm.barrier("the end of checkpointer.restore()")
        servers.call(0, "agree", key=key, value=servers.takes_restore or None, waits=True)
        self.copies.refresh(keeping_edits=False)
