"""A **crew** is the replicas that make one update together: all in "sync", and else one worker's."""

import contextlib
import dataclasses
import itertools
import os
import secrets
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist import cluster as clusters
from torchdist import context, trees
from torchdist.callsite import warn
from torchdist.checkpoint.keeper import Keeper
from torchdist.cluster import Cluster, torchrun
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control import stores
from torchdist.collectives.relayed import Relayed
from torchdist.collectives.world import World
from torchdist.data import sources
from torchdist.eager import eager
from torchdist.embedding.shards import TableStore, shard_of
from torchdist.errors import CollectiveError, Dismissed, quote
from torchdist.memory import undo
from torchdist.parameters import parameters_of
from torchdist.strategies import relaunch
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import devices
from torchdist.strategies.common.weighting import Count
from torchdist.strategies.mirrored.replicated import ReplicatedStrategy
from torchdist.strategies.parameter_server import optimizers
from torchdist.strategies.parameter_server.copies import Copies
from torchdist.strategies.parameter_server.data import Alike
from torchdist.strategies.parameter_server.gradients import ServerSync
from torchdist.strategies.parameter_server.keeping import ServerKeeper
from torchdist.strategies.parameter_server.placement import need_of
from torchdist.strategies.parameter_server.remote import RemoteOptimizer
from torchdist.strategies.parameter_server.roles import Role
from torchdist.strategies.parameter_server.server.state import GLOBAL_STEP
from torchdist.strategies.parameter_server.servers import Servers
from torchdist.strategies.parameter_server.tables import ServerStore
from torchdist.strategies.parameter_server.variables import RemoteVariableStore, ServerVariables
from torchdist.updater import Updater
from torchdist.variables import Variable


class ParameterServerStrategy(ReplicatedStrategy):
    """On a server, making it serves the workers, and then exits. docs/parameter-servers.md has the rest."""

    name = "parameter_server"
    _options = (
        *Strategy._options,
        "num_ps",
        "replicas_per_worker",
        "consistency",
        "rpc",
        "token",
        "snapshot_dir",
    )
    _uses_servers = True
    _takes_comm_hooks = False
    _gradients: ServerSync

    # Starting and ending

    def _resolve_cluster(self) -> Cluster:
        cluster = clusters.with_servers(clusters.resolve(), self._settings.get("num_ps"))
        relaunch.start_replicas(cluster, self._settings)
        self._consistency: str | int = self._settings.get("consistency", "sync")
        by_task = cluster.launcher == "tf_config"
        self._replicas: int = (
            (cluster.local_world_size or 1) if by_task else self._settings.get("replicas_per_worker", 1)
        )
        if cluster.role == "worker":
            if any(count % self._replicas for count in (cluster.world_size, cluster.local_world_size or 0)):
                raise ValueError(
                    f"replicas_per_worker={self._replicas} must divide the {cluster.world_size} training "
                    "processes, and those of each host."
                )
            devices.check_enough_gpus(self._settings.get("device"), cluster.local_world_size or 1)
        return cluster

    def _join_world(self) -> World:
        cluster, replicas = self.cluster, self._replicas
        self._role = Role(cluster, self._settings, self._timeout)
        if cluster.role == "ps":
            self._role.serve()
            raise Dismissed
        in_step = self._consistency == "sync"
        self._role.announce_restarts(0 if in_step or not cluster.servers else replicas)
        if in_step:
            return super()._join_world()
        if cluster.launcher == "tf_config" and replicas > 1 and (own := torchrun.resolve(os.environ)):
            return World.join(own, self._timeout)
        crew = dataclasses.replace(
            cluster, rank=cluster.rank % replicas, world_size=replicas, local_world_size=replicas
        )
        store = self._role.store and dist.PrefixStore(f"worker {cluster.rank // replicas}", self._role.store)
        return World.join(crew, self._timeout, store)

    def _make_synchroniser(self) -> ServerSync:
        # The loss scaler must judge whole gradients.
        return ServerSync(
            self._team,
            self._tracker,
            self._seed_ranks,
            lambda: self._syncing and self._scaler is not None,
            self._soundness,
        )

    def _start(self) -> torch.device:
        device, crew = super()._start(), self._team
        life = crew.broadcast_value(secrets.token_hex(8), "get_strategy()")
        servers = Servers(
            self._role.call(), len(self.cluster.servers), self.rank, self.world_size, life, self._timeout
        )
        in_step = self._consistency == "sync"
        job = {"ranks": self.world_size, "replicas": self._replicas, "consistency": self._consistency}
        try:
            servers.join({**job, "life": life if in_step else "any"})
            self._role.announce_joined()
        except BaseException:
            servers.close()
            self._role.close(waits=False)
            self._stop()
            raise
        self._servers, self._copies = servers, Copies(servers, in_step, crew.rank == 0)
        if crew.size < self.world_size:
            self._mesh.world = self._mesh.batch = Relayed(self.world_size, self.rank, servers.share)
        self._worker = self._mesh.split(self._replicas)
        self._cells = ServerVariables(servers, self._worker, device)
        self._tables = ServerStore(servers, crew, device, self._gradients.table_factor)
        self._remote: weakref.WeakKeyDictionary[Optimizer, RemoteOptimizer] = weakref.WeakKeyDictionary()
        self._optimizer_numbers, self._loader_numbers, self._tickets = (itertools.count() for _ in range(3))
        self._named: dict[str, weakref.ref[Tensor]] = {}
        self._has_rows = True  # whether the gradients come from more than stand-in rows
        self._before_leaving: list[Callable[[], None]] = []
        return device

    def _make_table_store(self) -> TableStore:
        return self._tables

    def _make_keeper(self) -> Keeper:
        return ServerKeeper(self)

    def _updater(self, optimizer: Optimizer) -> Updater:
        return self._remote.get(optimizer) or Updater()

    def _step_cell(self) -> RemoteVariableStore:
        return RemoteVariableStore(self._cells, 0, GLOBAL_STEP)

    def _uncaught(self) -> BaseException | None:
        """The servers wait for a worker that has failed to start again."""
        return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)

    def _finish_work(self, error: BaseException | None) -> None:
        while self._before_leaving and error is None:
            self._before_leaving.pop()()
        super()._finish_work(error)

    def _leave(self, error: BaseException | None) -> None:
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        try:
            if (
                self.is_chief
                and not failed
                and self._role.store is not None
                and stores.is_the_chiefs(self.cluster)
            ):
                with contextlib.suppress(CollectiveError):
                    self._servers.call(0, "await_joined")
            self._servers.leave(f"raised {quote(error)}" if error is not None and failed else None)
        finally:
            self._servers.close()
            super()._leave(error)
            self._role.close(waits=not failed)

    # Training

    @property
    def placement(self) -> dict[str, list[str]]:
        """Each prepared parameter's servers. A name that an earlier model has too gets a `'`."""
        return {
            name: [
                self._servers.placement(server)
                for server in sorted({piece.server for piece in self._copies.pieces(parameter)})
            ]
            for name, reference in self._named.items()
            if (parameter := reference()) is not None
        }

    def _runs_on_servers(self, optimizer: Optimizer) -> bool:
        if (why := optimizers.why_unsendable(optimizer)) is None:
            return True
        problem = f"{type(optimizer).__name__} cannot run on the parameter servers, since {why}."
        self._check_can_step_here(optimizer, f"{problem} Use another, or consistency='sync' without tables.")
        if not isinstance(optimizer, torch.optim.LBFGS):
            warn(f"{problem} It runs on the workers instead, each of which holds all of its state.")
        return False

    def _check_can_step_here(self, optimizer: Optimizer, otherwise: str) -> None:
        if self._consistency != "sync" or any(map(shard_of, parameters_of(optimizer))):
            raise ValueError(otherwise)

    def _prepare(
        self, model: nn.Module, optimizers: tuple[Optimizer, ...], shard_update: bool, sync_batchnorm: bool
    ) -> None:
        """The servers share out the optimizers' state whatever `shard_update` says."""
        remote = [each for each in optimizers if each not in self._optimizers and self._runs_on_servers(each)]
        self._replicate(model, optimizers, f"sync_batchnorm={sync_batchnorm}", sync_batchnorm, remote)
        self._copies.add(model, [(need_of(each), list(parameters_of(each))) for each in remote])
        for optimizer in remote:
            key = f"optimizer {next(self._optimizer_numbers)}"
            self._remote[optimizer] = RemoteOptimizer(
                optimizer, key, self._servers, self._copies, self._team, self._soundness
            )
        for name, parameter in model.named_parameters():
            while (
                name in self._named and (known := self._named[name]()) is not None and known is not parameter
            ):
                name += "'"
            self._named[name] = weakref.ref(parameter)

    def _adopt_unprepared(self, optimizer: Optimizer) -> None:
        advice = "Only the servers can update these weights. Pass the optimizer to strategy.prepare."
        self._check_can_step_here(optimizer, advice)
        super()._adopt_unprepared(optimizer)

    def _open_source(self, loader: Any, sharded: bool) -> sources.Source:
        if self._everyone is self._team:
            return super()._open_source(loader, sharded)
        if sharded:
            return sources.Sharded(loader, self._team)
        return Alike(loader, next(self._loader_numbers), self._servers, self.world_size)

    @eager
    def backward(
        self,
        loss: Tensor,
        *,
        count: Count = None,
        reduction: str = "mean",
        batch: Any = None,
        **autograd_options: Any,
    ) -> None:
        self._team.check_allowed("backward()")
        part = self._tracker.latest if batch is None else self._tracker.find(batch)
        self._has_rows = (
            (self._has_rows and self._unapplied) or part is None or part.rows_among(self._team.size) > 0
        )
        undo.keep_gradients()
        self._gradients.release()
        try:
            super().backward(loss, count=count, reduction=reduction, batch=batch, **autograd_options)
        finally:
            self._gradients.guard()

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        undo.keep_gradients()
        self._tables.separate_gradients(listed)
        return super().clip_grad_norm_(listed, max_norm, norm_type)

    @eager
    def _step(self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None) -> Any:
        if (remote := self._remote.get(optimizer)) is None:
            counted = self._steps.counted
            result = super()._step(optimizer, step, closure)
            if self._team.rank == 0:
                self._step_cell().set_alone(torch.as_tensor(self._steps.counted - counted), adds=True)
            self._gradients.meet("the end of optimizer.step()")
            return result
        self._team.check_allowed("optimizer.step()")
        self._soundness.poll(optimizer)
        self._replicas_in_run.begin_update()
        self._step_calls += 1
        loss = None if closure is None else self._globalise(optimizer, closure)()
        applies = self._has_rows
        if self._scaler is not None:
            if self._settle_gradients(parameters_of(optimizer)):
                self._scaler.inspect()
            applies &= not self._scaler.judge(optimizer)
        if isinstance(self._consistency, int):
            self._servers.call(0, "await_turn", bound=self._consistency)
        if applies:
            Optimizer.profile_hook_step(lambda _: remote.step(optimizer, self._gradients))(
                optimizer
            )  # runs its hooks
        else:
            remote.skip()
        vars(optimizer)["_opt_called"] = True  # or schedulers warn that it has never stepped
        self._unapplied = False
        return loss

    def _whole_state(self, obj: Any) -> dict[str, Any]:
        """Between meetings, since another replica may be loading state before, or after."""
        self._meet_if_allowed("state_dict()")
        if isinstance(obj, Optimizer) and obj in self._remote:
            state = self._remote[obj].full_state(obj)
        else:
            if isinstance(obj, nn.Module) and not self._closed:
                self._copies.refresh()
            state = super()._whole_state(obj)
        self._meet_if_allowed("the end of state_dict()")
        return state

    def _meet_if_allowed(self, signature: str) -> None:
        if not self._team.refusal:
            self._team.barrier(signature)

    def _to_device(self, value: Any) -> Any:
        return trees.map_tensors(lambda tensor: tensor.to(self.device), value)

    # Variables

    def colocate_vars_with(self, v: Variable) -> contextlib.AbstractContextManager[None]:
        self._check_variable(v, "colocate_vars_with")
        return self._cells.beside(v._cell)

    def _make_cell(self, value: Tensor, label: str) -> context.VariableStore:
        return self._cells.make(value, label)

    def _updating_team(self, label: str) -> Communicator:
        return self._worker
