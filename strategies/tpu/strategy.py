"""The loop sees each global batch whole, and XLA cuts the work and sums the gradients."""

import builtins
import contextlib
import dataclasses
import io
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from torchdist import cluster as clusters
from torchdist import context, randomness
from torchdist.checkpoint.keeper import Keeper
from torchdist.cluster import Cluster
from torchdist.cluster.variables import Variables
from torchdist.collectives.relayed import Alone
from torchdist.data import DistributedLoader, sources
from torchdist.eager import eager
from torchdist.embedding.shards import TableStore
from torchdist.memory import undo
from torchdist.parameters import uncompiled
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import combining, models
from torchdist.strategies.common.replication import copy_model_from_chief, copy_optimizer_from_chief
from torchdist.strategies.common.weighting import Count
from torchdist.strategies.mirrored.sharding import check_shardable
from torchdist.strategies.tpu import data, detection, placing, updates
from torchdist.strategies.tpu.keeping import XlaKeeper
from torchdist.strategies.tpu.norms import RunningStatistics
from torchdist.strategies.tpu.recompiling import Recompilations
from torchdist.strategies.tpu.runtime import Runtime
from torchdist.strategies.tpu.tables import XlaStore

T = TypeVar("T")


def _hold_in_place(model: nn.Module, _: object) -> None:
    """After `load_state_dict`. A plain function, so that the model can still be copied and pickled."""
    if isinstance(strategy := context.current(), TPUStrategy):
        for parameter in model.parameters():
            if parameter.device.type == "xla":
                placing.hold_in_place(parameter, strategy._runtime)


class TPUStrategy(Strategy):
    """docs/tpu.md says what differs from the other strategies."""

    name = "tpu"
    _options = ("timeout", "defrag", "tpu")
    _has_replica_local_variables = False
    _precisions = ("bf16",)
    _takes_comm_hooks = False

    def _resolve_cluster(self) -> Cluster:
        cluster = clusters.resolve()
        runtime = self._runtime = Runtime(detection.require_address(self._settings.get("tpu")))
        if cluster.launcher == "none" and runtime.hosts > 1:  # a TPU VM that sets no variables
            rank, host = runtime.pod()
            port = Variables(os.environ, "Set MASTER_PORT to a free port.").port("tpu")
            cluster = dataclasses.replace(
                cluster, launcher="tpu", rank=rank, world_size=runtime.hosts, host=host, port=port
            )
        if cluster.world_size != runtime.hosts:
            raise ValueError(
                f"The launcher started {cluster.world_size} processes, but XLA has joined {runtime.hosts}, "
                "so gradients would not be summed. Start one process on each host of the TPU, with python: "
                "it drives all of that host's devices."
            )
        return cluster

    def _start(self) -> torch.device:
        runtime, team = self._runtime, self._team
        runtime.arrange(
            [each for own in team.gather_values(runtime.own_devices(), "get_strategy('tpu')") for each in own]
        )
        if self.cluster.launcher != "none":
            self._mesh.start_default_group("get_strategy()", "gloo")
        self.num_replicas, self._tracker = runtime.devices, data.WholeBatches()
        self._statistics, self._recompilations = RunningStatistics(runtime), Recompilations(runtime)
        self._updates: weakref.WeakKeyDictionary[Optimizer, updates.Updates] = weakref.WeakKeyDictionary()
        self._seeded_from: int | None = None
        self._evaluations: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # since the last launch
        return runtime.device

    def _make_table_store(self) -> TableStore:
        return XlaStore(self._runtime)

    def _make_keeper(self) -> Keeper:
        return XlaKeeper(self)

    def _launch(self) -> None:
        self._evaluations.clear()
        self._runtime.launch()

    def _undo_point(self) -> Callable[[], None]:
        if self.world_size > 1:
            undo.forbid("the hosts of a pod run one program")
        return super()._undo_point()

    def _stop(self) -> None:
        self._runtime.wait()

    # Models

    def _move(self, model: nn.Module, optimizers: tuple[Optimizer, ...]) -> None:
        for optimizer in optimizers:
            updates.check(optimizer)
        if self.world_size > 1:
            if (
                any(parameter.device.type == "xla" for parameter in model.parameters())
                and uncompiled(model) not in self._models
            ):
                raise ValueError(
                    "On a pod, prepare gives every host the chief's weights. Leave them on the CPU until "
                    "then."
                )
            if uncompiled(model) not in self._models:
                copy_model_from_chief(model, optimizers, "prepare", self._team)
            for optimizer in (each for each in optimizers if each not in self._optimizers):
                copy_optimizer_from_chief(optimizer, self._team)
        placing.move(model, self._runtime)

    def _prepare(
        self, model: nn.Module, optimizers: tuple[Optimizer, ...], shard_update: bool, sync_batchnorm: bool
    ) -> None:
        """Batch norm is global whatever `sync_batchnorm` says."""
        for optimizer in optimizers:
            if shard_update:
                check_shardable(optimizer)
            if optimizer not in self._updates:
                self._updates[optimizer] = updates.Updates(optimizer, self._runtime)
            self._updates[optimizer].cuts_everything |= shard_update
            if optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())  # puts it beside its parameters
        self._statistics.install(model)
        if model not in self._models:
            model.register_load_state_dict_post_hook(_hold_in_place)
            for module in models.entry_points(model):
                models.wrap_forward(module, self._around_forward)
        # XLA's generator ignores torch.manual_seed, and must be the same on every host.
        if (
            seed := self._team.broadcast_value(torch.initial_seed(), "prepare()'s seed")
        ) != self._seeded_from:
            self._seeded_from = seed
            self._runtime.seed(randomness.mix(seed))

    def _around_forward(
        self, forward: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not (torch.is_grad_enabled() and module.training):
            self._note_evaluation(module)
        return forward(module, *args, **kwargs)

    @eager
    def _note_evaluation(self, module: nn.Module) -> None:
        """A loop with neither steps nor our loader would trace one graph without end."""
        if module in self._evaluations:
            self._launch()
        self._evaluations.add(module)

    # Data

    def _open_source(self, loader: Any, sharded: bool) -> sources.Source:
        if self.world_size == 1:
            return super()._open_source(loader, sharded)
        return data.OwnRows(loader, sharded, self._team, self.num_replicas)

    def distribute(self, loader: Iterable[T], *, sharded: bool = False) -> DistributedLoader[T]:
        return DistributedLoader(
            loader,
            sharded,
            self._team,
            self._tracker,
            self._seed_ranks,
            self._open_source,
            self.device,
            self._send,
        )

    def _send(self, batch: Any) -> Any:
        self._launch()  # what the loop did with the last batch, if it made no step
        self._recompilations.note_batch(batch)
        return data.send(batch, self._runtime)

    # Training

    def _backward(
        self,
        loss: Tensor,
        count: Count,
        reduction: str,
        batch: Any,
        scale: Tensor | None,
        options: dict[str, Any],
    ) -> None:
        # Autograd has no thread for XLA if a backward pass on the CPU came first.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward(**options)

    @eager
    def _update_weights(
        self, optimizer: Optimizer, step: Callable[..., T], closure: Callable[[], Any] | None
    ) -> Any:
        loss: Any
        if isinstance(optimizer, LBFGS):
            loss = step(closure)
        else:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self._updates[optimizer].step(optimizer, step)
        self._launch()
        self._recompilations.note_step()
        return loss

    def _whole_state(self, obj: Any) -> dict[str, Any]:
        self._launch()
        state: dict[str, Any] = placing.to_host(obj.state_dict())
        return state

    # Working together

    @eager
    def gather(self, value: Any, *, batch: Any = None) -> Any:
        self._team.check_allowed("gather()")
        return combining.gather(value, None, Alone())

    @eager
    def reduce(self, value: Any, op: str = "mean", *, count: Count = None, batch: Any = None) -> Any:
        self._team.check_allowed("reduce()")
        return combining.reduce(value, op, None, None, Alone(), self.device, self._soundness)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Printing a tensor runs a program, which every host must."""
        builtins.print(*args, **(kwargs if self.is_chief else {**kwargs, "file": io.StringIO()}))

    def local(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        if self.world_size > 1:
            raise RuntimeError(
                "Every host of a pod must run every computation, so there is no local(). Evaluate on all."
            )
        return super().local()

    def _combine(self, amount: Tensor, aggregation: str, label: str, is_update: bool) -> Tensor:
        if self.world_size == 1:
            return amount
        return super()._combine(amount.cpu(), aggregation, label, is_update).to(self.device)
