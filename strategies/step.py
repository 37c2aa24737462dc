"""One training step under every strategy: the backward pass, clipping and the update.

Up to `Step._commit` no weight has changed, and `run` can undo the step. After that it cannot.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchdist import activity
from torchdist.data import Slice
from torchdist.eager import eager
from torchdist.memory import steps, undo
from torchdist.parameters import parameters_of
from torchdist.patches import Change
from torchdist.strategies.common import combining, models, tables, weighting, weightless
from torchdist.strategies.common.clipping import clip_by_global_norm
from torchdist.strategies.common.counting import CountFinder
from torchdist.strategies.common.gradients.user_hooks import trying_hooks
from torchdist.strategies.common.padding import LeftPadding
from torchdist.strategies.common.precision import LossScaler
from torchdist.strategies.common.repeating import RetryingReplicas
from torchdist.strategies.common.sharded import superseded
from torchdist.strategies.common.skipping import step_unless
from torchdist.strategies.common.weighting import Count, Weight
from torchdist.strategies.parts import Parts
from torchdist.strategies.setup import Setup
from torchdist.variables import StepCounter

T = TypeVar("T")


class Step:
    """Owns the count of updates and the loss scale, and decides when an update counts."""

    def __init__(self, setup: Setup, parts: Parts) -> None:
        self._setup, self._parts, self._gradients = setup, parts, parts.gradients
        self._mesh, self._tracker, self._soundness = setup.mesh, setup.tracker, setup.soundness
        self._retrying = RetryingReplicas(setup.mesh.step, parts.device, setup.prepared)
        self.counter = StepCounter(parts.device)
        self.calls = 0  # of optimizer.step(), skipped ones included
        self.is_unapplied = False  # whether a backward pass has come since the last of them
        self._passes = self._applied_passes = 0  # also for optimizers that were never prepared
        self.scaler: LossScaler | None = None
        self._restored_scale: dict[str, Any] = {}
        self._weight: Weight = 1.0  # of the latest loss
        self._mean_loss: weakref.ref[Tensor] | None = None  # that loss, if it is a mean
        self._counts = CountFinder(setup, parts.gradients, parts.device)
        self._padding = LeftPadding(setup, parts.gradients)
        self._passes_to_try = 0  # in which the parameters' own hooks are still to be tried
        self._has_optimizers = False
        self._adopted: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        if parts.gradients.sees_any_step:
            setup.patches.hook(Change.ANY_STEP, None, register_optimizer_step_pre_hook(self._before_any_step))
        setup.after_leaving += [undo.uninstall, self._keep_guards]
        setup.on_interruption.append(self._drop_gradients)
        setup.on_regroup.append(lambda _: self._counts.regroup())

    @property
    def awaits_update(self) -> bool:
        """Whether gradients have been computed that an optimizer is still to use."""
        is_unused = self.is_unapplied and self._passes != self._applied_passes
        return is_unused and bool(self._setup.prepared.optimizers or self._adopted)

    def _drop_gradients(self) -> None:
        self.is_unapplied = False
        for parameter in self._setup.prepared.parameters():
            parameter.grad = None

    def add(self, model: nn.Module, optimizers: tuple[Optimizer, ...], scales_loss: bool) -> None:
        """Expect a new model's losses, and take charge of its optimizers' `step`."""
        self._counts.expect(max(1, len(optimizers)))
        self._padding.watch(model)
        self._passes_to_try += max(1, len(optimizers)) * self._mesh.grad.is_plural
        self._has_optimizers |= bool(optimizers)
        if scales_loss and self.scaler is None:
            self.scaler = LossScaler(self._parts.device, self._setup.prepared)
            self._gradients.is_scaled = True
            guard = register_optimizer_step_pre_hook(eager(self.scaler.guard_unprepared))
            self._setup.patches.hook(Change.ANY_STEP, None, guard)
            self.scaler.resume(**self._restored_scale)
        for optimizer in optimizers:
            if optimizer not in self._setup.prepared.optimizers:
                self._setup.prepared.optimizers[optimizer] = None
                self._setup.patches.wrap(Change.STEP, optimizer, "step", self._update)

    def restore_scale(self, state: dict[str, Any]) -> None:
        """From a checkpoint, which may come before `prepare`."""
        self._restored_scale = state
        if self.scaler is not None:
            self.scaler.resume(**state)

    def _keep_guards(self) -> None:
        """After closing, what would give a wrong result as a plain object must go on raising."""
        updaters = self._parts.replicator.updaters.items()
        for held in (
            *self._soundness.in_doubt(),
            *(each for each, updater in updaters if updater.owns_state(each)),
        ):
            self._setup.patches.keep(held)

    # The backward pass

    @eager
    @activity.shown_as("backward")
    def backward(
        self, loss: Tensor, count: Count, reduction: str, batch: Any, options: dict[str, Any]
    ) -> None:
        gradients, tracker = self._gradients, self._tracker
        self._soundness.poll()
        undo.keep_gradients()
        tracker.note_trained_on(batch)
        self._counts.factor, self._passes = 1.0, self._passes + 1
        self._mean_loss = weakref.ref(loss) if reduction == "mean" and gradients.sums_slices else None
        part, weight = self._weigh(loss, count, reduction, batch) if gradients.sums_slices else (None, 1.0)
        gradients.begin_backward(part, self.is_unapplied)
        # Activation checkpointing runs batch norm again, which must know the slice.
        outer, tracker.known, self.is_unapplied, self._weight = tracker.known, part, True, weight
        differentiate = self._differentiate_on_trial if self._passes_to_try else self._differentiate
        try:
            if self.scaler is None:
                differentiate(loss, weight, weight, options)
            else:
                with self.scaler.scaling() as scale:
                    differentiate(loss, weight, weight * scale, options)
        finally:
            tracker.known = outer
            while self._counts.hooks:
                self._counts.hooks.pop().remove()
            gradients.end_backward()

    def _weigh(self, loss: Tensor, count: Count, reduction: str, batch: Any) -> tuple[Slice | None, Weight]:
        """The slice, and its share of the global loss. With that weight, the gradients just add up."""
        self._setup.seeds()
        if self._setup.prepared.has_sharded_tables:
            tables.check_only_looked_up(loss)
        part = self.slice_for("backward", batch, weighs=count is None and reduction == "mean", trains=True)
        comm, gradients = self._mesh.grad, self._gradients
        gradients.subject = "" if part is None or batch is not None else f" on {part.name}"
        self._padding.note(part)
        if reduction == "sum":
            return part, float(not weighting.is_stand_in(part))
        share = weighting.share(count, part, comm, self._parts.device, self._soundness, loss)
        # With no loader to keep them in step, ranks may make different numbers of passes inside no_sync.
        if (
            count is not None
            or isinstance(share, Tensor)
            or comm.size == 1
            or (part is None and gradients.in_no_sync)
        ):
            return part, share
        is_whole = not (self._setup.prepared.has_sharded_tables or self._setup.prepared.has_dtensors)
        can_rescale = gradients.is_syncing() and self.scaler is None and is_whole
        return part, self._counts.weigh(
            loss, part, share, can_rescale and not (self.is_unapplied and self._has_optimizers)
        )

    def weight_of(self, value: Any) -> Weight | None:
        """The weight that `backward` gave it, if it is the latest loss, or that loss detached."""
        loss = self._mean_loss and self._mean_loss()
        if loss is None or self._mesh.batch is not self._mesh.grad or self._mesh.grad.size == 1:
            return None
        is_plain = type(value) is type(loss) is Tensor and value.device == loss.device
        return self._weight * self._counts.factor if is_plain and value.is_set_to(loss) else None

    def slice_for(self, call: str, batch: Any, weighs: bool, trains: bool = False) -> Slice | None:
        """The slice that a call refers to. None where the replicas weigh equally."""
        return None if self._mesh.batch.size == 1 else self._tracker.use(call, batch, weighs, trains)

    def _differentiate(self, loss: Tensor, weight: Weight, factor: Weight, options: dict[str, Any]) -> None:
        with self._gradients.collecting(loss, options):
            if not isinstance(weight, Tensor) and weight != 0:
                weighting.run_backward(loss, factor, options)
            elif loss.requires_grad:  # a replica with nothing to learn from may well return a constant
                with weightless.guarding(loss, weight):
                    weighting.run_backward(loss, factor, options)

    def _differentiate_on_trial(
        self, loss: Tensor, weight: Weight, factor: Weight, options: dict[str, Any]
    ) -> None:
        self._passes_to_try -= 1
        with trying_hooks(self._setup):
            self._differentiate(loss, weight, factor, options)

    # Using the gradients

    def _finalize(self, parameters: Iterable[Tensor], stepping: Optimizer | None = None) -> None:
        if self._gradients.finalize(parameters, stepping) and self.scaler is not None:
            self.scaler.inspect()

    @activity.shown_as("clip_grad_norm_")
    def clip(self, parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
        undo.keep_gradients()
        if self._setup.prepared.has_dtensors:
            parameters = list(map(superseded.current, parameters))
        self._parts.tables.separate_gradients(parameters)
        self._finalize(parameters)
        return clip_by_global_norm(parameters, max_norm, norm_type)

    def _evaluate(
        self, optimizer: Optimizer, closure: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a closure. An optimizer may branch on the loss, as LBFGS does, so all get the global one."""
        comm = self._mesh.grad
        self._weight, self._counts.factor = 1 / comm.size, 1.0
        with torch.enable_grad():
            loss = closure(*args, **kwargs)
        self._finalize(parameters_of(optimizer))
        if loss is None or not self._gradients.sums_slices:
            return loss
        return combining.reduce_weighted(loss, "mean", self._weight * self._counts.factor, comm)

    def _update(
        self, plain: Callable[..., Any], optimizer: Optimizer, /, closure: Any = None, **options: Any
    ) -> Any:
        """What a prepared optimizer's `step` does."""
        if self._mesh.world.size > 1 or not self._mesh.is_closed:
            self._mesh.step.check_allowed("optimizer.step()")
        self._soundness.poll(optimizer)
        updater, scaler, loss = self._parts.replicator.updater(optimizer), self.scaler, None
        step: Callable[..., Any] = functools.partial(plain, optimizer, **options)
        if closure is None:
            if updater.needs_global_gradients or scaler is not None:
                self._finalize(
                    parameters_of(optimizer), optimizer if updater.needs_global_gradients else None
                )
        elif updater.takes_closure and scaler is None:  # it may be called many times, so after the commit
            is_local = self._gradients.sums_slices and callable(closure)
            step = functools.partial(
                step, functools.partial(self._evaluate, optimizer, closure) if is_local else closure
            )
        else:
            loss = self._evaluate(optimizer, closure)
        overflow = None if scaler is None else scaler.overflowed(optimizer)
        self._commit()
        if scaler is not None and overflow is not None:
            scaler.adjust(optimizer, overflow)
            step = functools.partial(step_unless, overflow, optimizer, step)
        result = updater.apply(optimizer, step, overflow)
        self.counter.counted = self.counter.counted + (1 if overflow is None else ~overflow * 1)
        self.is_unapplied = False
        return result if loss is None else loss

    def _commit(self) -> None:
        """The point of no return. Inside `run`, no rank passes it until all have come this far."""
        if undo.current() is not None and not self._mesh.step.is_alone:
            self._mesh.step.barrier("optimizer.step() in run()")
        self._hold_for_transfers()
        undo.forbid("the optimizer had begun its update")
        self.calls += 1
        activity.current.steps += 1

    def _hold_for_transfers(self) -> None:
        """With `min_replicas` no update may be queued behind a GPU's transfer, which could yet fail."""
        if (elasticity := self._setup.elasticity) is not None:
            elasticity.check_may_train("optimizer.step()")
            if self._parts.device.type != "cpu":
                self._soundness.confirm()

    @eager
    def _before_any_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Keeps the replicas together under an optimizer made after `prepare`, as is usual with DDP."""
        if optimizer in self._setup.prepared.optimizers:
            return None
        if self._setup.prepared.has_dtensors:
            superseded.repoint(optimizer)
        if not self._gradients.trains(parameters := list(parameters_of(optimizer))):
            for parameter in parameters if self.is_unapplied else ():
                models.refuse_dtensor(parameter)
            return None
        self._mesh.step.check_allowed("optimizer.step()")
        self._soundness.poll()
        if optimizer not in self._adopted:
            self._parts.replicator.adopt(optimizer)
            self._adopted.add(optimizer)
        activity.current.steps += 1
        if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
            self._finalize(parameters)
        self._hold_for_transfers()
        self.calls += 1
        if not self._setup.prepared.optimizers:
            self._applied_passes = self._passes
        if closure is None:
            return None
        return args[:1], {**kwargs, "closure": functools.partial(self._evaluate, optimizer, closure)}

    # A step that can be repeated

    def run(self, fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        if not (self._setup.settings.get("defrag", True) and steps.is_needed()):
            with self._mesh.step.numbered_step():
                return fn(*args, **kwargs)

        def attempt() -> T:
            if self._parts.shares_one_program:
                undo.forbid("the hosts of a pod run one program")
            was_unapplied = self.is_unapplied

            def restore() -> None:
                self.is_unapplied = was_unapplied

            undo.on_undo(restore)
            undo.on_undo(self._mesh.step.undo_point())
            self._gradients.keep_undo_point()
            self._counts.keep_undo_point()
            return fn(*args, **kwargs)

        return steps.run_together(self._retrying, attempt, (args, kwargs))
