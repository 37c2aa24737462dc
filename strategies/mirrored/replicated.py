"""What strategies share whose replicas are processes, each with a whole copy of the model."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchdist.eager import eager
from torchdist.embedding.shards import shard_of
from torchdist.memory import undo
from torchdist.parameters import parameters_of
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import combining, devices, models, tables, weighting, weightless
from torchdist.strategies.common.batchnorm import GlobalBatchNorm
from torchdist.strategies.common.replication import (
    copy_model_from_chief,
    copy_optimizer_from_chief,
    refuse_divergent_modules,
)
from torchdist.strategies.common.weighting import Count, Weight
from torchdist.strategies.mirrored.synchroniser import AllReduceSync

T = TypeVar("T")


class ReplicatedStrategy(Strategy):
    def _start(self) -> torch.device:
        transport = self._settings.get("transport", "auto")
        local_size = self.cluster.local_world_size or self._mesh.local_size
        device = devices.choose(
            self._settings.get("device"), self.local_rank, local_size, self.world_size == 1
        )
        if device.type not in ("cpu", "cuda") or transport == {"cpu": "nccl", "cuda": "shm"}[device.type]:
            raise ValueError(
                f"transport={transport!r} cannot carry a model on {device}. Use transport='auto', on a CPU "
                "or a CUDA GPU."
            )
        signature = f"get_strategy({self.name!r}, device={device.type!r})"
        self._uses_backend = self._team.transfer(
            signature, lambda transfers, _: transfers.has_channel(device)
        )
        if device.type == "cuda" and transport != "gloo":
            devices.refuse_shared_gpus(device, self._team, can_use_gloo="transport" in self._options)
        self._mesh.start_default_group(signature, devices.backend(device, transport))
        self._gradients = self._make_synchroniser()
        if self._uses_backend:
            self._team.background = self._gradients.buckets
        self._batch_norm = GlobalBatchNorm(self._team, self._tracker)
        self._unprepared: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._last_weight: Weight = 1 / self._team.size
        self._step_hook = (
            register_optimizer_step_pre_hook(self._before_any_step)
            if self.world_size > 1 or self._uses_servers
            else None
        )
        return device

    def _make_synchroniser(self) -> AllReduceSync:
        return AllReduceSync(
            self._team, self._tracker, self._seed_ranks, lambda: self._syncing, self._soundness
        )

    def _replicate(
        self,
        model: nn.Module,
        optimizers: tuple[Optimizer, ...],
        arguments: str,
        sync_batchnorm: bool,
        stateless: Container[Optimizer] = (),
    ) -> None:
        """The `stateless` optimizers keep no state on the replicas."""
        if self.world_size > 1:
            refuse_divergent_modules(model)
        copy_model_from_chief(model, optimizers, arguments, self._team)
        self._gradients.add(model)
        if self.device.type == "cuda":
            self._soundness.guard(model, optimizers)
        if sync_batchnorm and self._team.size > 1:
            self._batch_norm.install(model)
        for optimizer in optimizers:
            if optimizer not in self._optimizers:
                if optimizer not in stateless:
                    copy_optimizer_from_chief(optimizer, self._team)
                self._gradients.rates.watch(optimizer)

    def _undo_point(self) -> Callable[[], None]:
        undo.on_undo(self._gradients.undo_point())
        undo.on_undo(self._team.undo_point())
        return super()._undo_point()

    def _trains(self, parameter: Tensor) -> bool:
        shard = shard_of(parameter)
        return self._gradients.owns(parameter) if shard is None else shard.store is self._table_store

    @eager
    def _backward(
        self,
        loss: Tensor,
        count: Count,
        reduction: str,
        batch: Any,
        scale: Tensor | None,
        options: dict[str, Any],
    ) -> None:
        self._seed_ranks()
        if self._has_sharded_tables:
            tables.check_only_looked_up(loss)
        part = self._slice_for("backward", batch, weighs=count is None and reduction == "mean", trains=True)
        if reduction == "sum":
            weight: Weight = float(not weighting.is_stand_in(part))
        else:
            weight = weighting.share(count, part, self._team, self.device, self._soundness, loss)
        self._last_weight = weight
        # A replica with nothing to learn from may well return a constant.
        constant = not loss.requires_grad and (isinstance(weight, Tensor) or weight == 0)
        with self._batch_norm.during_backward(part), self._gradients.collecting(loss, options):
            if not constant:
                with weightless.guarding(loss, weight):
                    weighting.run_backward(loss, weight if scale is None else weight * scale, options)
        if scale is None:  # the loss scaler changes them too
            self._gradients.note_local_gradients()

    @eager
    def _settle_gradients(self, parameters: Iterable[Tensor], stepping: Optimizer | None = None) -> bool:
        return self._gradients.settle(parameters, stepping)

    def _globalise(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """An optimizer may branch on the loss, as LBFGS does, so all replicas must see the same."""

        def global_closure() -> Any:
            self._last_weight = 1 / self._team.size
            with torch.enable_grad():
                loss = closure()
            self._settle_gradients(parameters_of(optimizer))
            return (
                None
                if loss is None
                else combining.reduce_weighted(loss, "mean", self._last_weight, self._team)
            )

        return global_closure

    def _update_weights(
        self, optimizer: Optimizer, step: Callable[..., T], closure: Callable[[], Any] | None
    ) -> Any:
        return step() if closure is None else step(self._globalise(optimizer, closure))

    def _adopt_unprepared(self, optimizer: Optimizer) -> None:
        tables.adopt_optimizer(optimizer)
        self._gradients.rates.watch(optimizer)

    @eager
    def _before_any_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Keeps the replicas together under an optimizer made after `prepare`, as is usual with DDP."""
        if optimizer in self._optimizers:
            return None
        parameters = list(parameters_of(optimizer))
        if not any(map(self._trains, parameters)):
            if not self._team.refusal and any(map(self._gradients.is_loose, parameters)):
                self._tracker.warn_once("loose", str(models.stranger(parameters[0])))
            return None
        self._team.check_allowed("optimizer.step()")
        self._soundness.poll()
        if optimizer not in self._unprepared:
            self._adopt_unprepared(optimizer)
            self._unprepared.add(optimizer)
        if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
            self._settle_gradients(parameters)
            return None
        return args[:1], {**kwargs, "closure": self._globalise(optimizer, closure)}

    def _whole_state(self, obj: Any) -> dict[str, Any]:
        state = super()._whole_state(obj)
        if isinstance(obj, nn.Module) and self._team.size > 1 and not self._team.refusal:
            # Without sync_batchnorm each replica keeps statistics of its own. As in DDP, the chief's count.
            names = [name for name in self._batch_norm.unsynchronised_buffers(obj) if name in state]
            if names:
                state = copy.copy(state)
                state.update({name: state[name].clone() for name in names})
                self._team.broadcast_in_place(
                    [state[name] for name in names], f"state_dict({len(names)} buffers)"
                )
        return state

    @contextlib.contextmanager
    def local(self) -> Iterator[None]:
        with super().local(), self._gradients.set_aside():
            yield

    def _stop(self) -> None:
        self._gradients.close()
        if self._step_hook is not None:
            self._step_hook.remove()
