"""What every strategy does, and the few methods that each must supply."""

import atexit
import builtins
import contextlib
import functools
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Self

from torchdist import context
from torchdist.checkpoint.keeper import Keeper
from torchdist.cluster import Cluster
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control.job import DEFAULT_TIMEOUT
from torchdist.collectives.group import group_of
from torchdist.collectives.mesh import Mesh
from torchdist.collectives.world import World
from torchdist.data import DistributedLoader, Slice, SliceTracker, sources
from torchdist.eager import eager
from torchdist.embedding.peers import PeerStore
from torchdist.embedding.shards import TableStore
from torchdist.memory import steps, undo
from torchdist.parameters import parameters_of, uncompiled
from torchdist.randomness import RankSeeds
from torchdist.sharding import state_dicts_hold
from torchdist.strategies import settings
from torchdist.strategies.common import combining, exits, models, tables
from torchdist.strategies.common import precision as precisions
from torchdist.strategies.common.clipping import clip_by_global_norm
from torchdist.strategies.common.comm_hooks import CommHook
from torchdist.strategies.common.keeping import StrategyKeeper
from torchdist.strategies.common.repeating import Replicas
from torchdist.strategies.common.skipping import step_unless
from torchdist.strategies.common.soundness import Soundness
from torchdist.strategies.common.stepping import StepCounter, wrap_step
from torchdist.strategies.common.weighting import Count, check_loss
from torchdist.updater import Updater
from torchdist.variables import LocalVariableStore, Variable

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
Opt = TypeVar("Opt", bound=Optimizer)


class Strategy(ABC):
    """How a training loop is spread over replicas. Get one from `td.get_strategy`."""

    name: ClassVar[str]
    _options: ClassVar[tuple[str, ...]] = ("device", "timeout", "defrag")
    _batch_size_is_global = True
    _precisions: ClassVar[tuple[str, ...]] = ("bf16", "fp16")
    _uses_servers = False
    _takes_comm_hooks = True
    _distributes_variables = True
    _has_replica_local_variables = True

    def __init__(self, **options: Any) -> None:
        if unknown := sorted(options.keys() - set(self._options)):
            raise ValueError(
                f"{self.name} has no option {unknown[0]!r}. Its options are: {', '.join(self._options)}."
            )
        self._settings = settings.resolve(self._options, options)
        self._environment: dict[str, str] | None = None  # what get_strategy read
        self._timeout: float = self._settings.get("timeout", DEFAULT_TIMEOUT)
        self.cluster = self._resolve_cluster()
        if self.cluster.servers and self.cluster.role != "evaluator" and not self._uses_servers:
            raise ValueError(
                f"The cluster has parameter servers, which {self.name} cannot use. Remove them from "
                "TF_CONFIG, or use the parameter_server strategy."
            )
        self.rank, self.world_size = self.cluster.rank, self.cluster.world_size
        self.num_replicas, self.is_chief = self.world_size, self.rank == 0
        self._tracker = SliceTracker()
        self._seed_ranks = RankSeeds(self.rank)
        self._models = models.Prepared()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._scaler: precisions.LossScaler | None = None
        self._restored_scale: dict[str, Any] = {}
        self._step_calls, self._unapplied = 0, False  # whether a backward pass has come since the last one
        self._syncing = True
        self._has_sharded_tables = False
        self._closed = False
        self._world = self._join_world()
        self._mesh = Mesh(self._world, self._settings.get("transport", "auto"), self._timeout)
        try:
            self.local_rank, self._team = self._mesh.local_rank, self._mesh.step
            self._soundness = Soundness(self._team)
            self.device = self._start()
        except BaseException as error:
            self._mesh.close(error)
            raise
        self._everyone = self._mesh.world
        self.group = group_of(self._everyone, self._tracker.note_combining)
        self._table_store = self._make_table_store()
        self._steps = StepCounter(self.device)
        self.global_step = Variable._in_cell(self._step_cell(), "global_step", "only_first", self)
        self._keeper = self._make_keeper()
        self._replicas_in_run = Replicas(self)
        self._announce()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} rank {self.rank} of {self.world_size} on {self.device}>"

    # What a strategy supplies

    @abstractmethod
    def _resolve_cluster(self) -> Cluster:
        """Describe the cluster, and refuse one that this strategy cannot use. Nothing is connected yet."""

    @abstractmethod
    def _start(self) -> torch.device:
        """Finish setting up, now that the ranks have met, and return this replica's device."""

    @abstractmethod
    def _prepare(
        self, model: nn.Module, optimizers: tuple[Optimizer, ...], shard_update: bool, sync_batchnorm: bool
    ) -> None:
        """Make replicas of a model that is already on the device."""

    @abstractmethod
    def _backward(
        self,
        loss: Tensor,
        count: Count,
        reduction: str,
        batch: Any,
        scale: Tensor | None,
        options: dict[str, Any],
    ) -> None:
        """Add the gradient of `scale` times the global loss to `.grad`."""

    def _join_world(self) -> World:
        return World.join(self.cluster, self._timeout)

    def _step_cell(self) -> context.VariableStore:
        return self._steps

    def _updating_team(self, label: str) -> Communicator:
        """The replicas whose amounts make one update of a variable."""
        return self._team

    def _move(self, model: nn.Module, optimizers: tuple[Optimizer, ...]) -> None:
        models.move(model, optimizers, self.device)

    def _use_comm_hook(self, model: nn.Module, hook: CommHook) -> None:  # noqa: B027 - optional
        """One replica alone sends no gradients, and so has no use for it."""

    def _make_table_store(self) -> TableStore:
        return PeerStore(self.device)

    def _updater(self, optimizer: Optimizer) -> Updater:
        return Updater()

    def _make_keeper(self) -> Keeper:
        return StrategyKeeper(self, self._team)

    def _open_source(self, loader: Any, sharded: bool) -> sources.Source:
        return sources.open_source(loader, sharded, self._team)

    def _settle_gradients(self, parameters: Iterable[Tensor], stepping: Optimizer | None = None) -> bool:
        """Make these gradients the global ones, before they are used. True if any changed."""
        return False

    def _update_weights(
        self, optimizer: Optimizer, step: Callable[..., T], closure: Callable[[], Any] | None
    ) -> T:
        return step() if closure is None else step(closure)

    def _whole_state(self, obj: Any) -> dict[str, Any]:
        state: dict[str, Any] = obj.state_dict()
        return state

    def _stop(self) -> None:  # noqa: B027 - optional
        """Let go of the prepared models."""

    # Training

    @overload
    def prepare(
        self,
        model: M,
        /,
        *,
        shard_update: bool = ...,
        precision: str | None = ...,
        sync_batchnorm: bool = ...,
        comm_hook: Any = ...,
    ) -> M: ...
    @overload
    def prepare(
        self,
        model: M,
        optimizer: Opt,
        /,
        *,
        shard_update: bool = ...,
        precision: str | None = ...,
        sync_batchnorm: bool = ...,
        comm_hook: Any = ...,
    ) -> tuple[M, Opt]: ...
    @overload
    def prepare(
        self,
        model: nn.Module,
        *optimizers: Optimizer,
        shard_update: bool = ...,
        precision: str | None = ...,
        sync_batchnorm: bool = ...,
        comm_hook: Any = ...,
    ) -> Any: ...
    def prepare(
        self,
        model: nn.Module,
        *optimizers: Optimizer,
        shard_update: bool = False,
        precision: str | None = None,
        sync_batchnorm: bool = True,
        comm_hook: Any = None,
    ) -> Any:
        """Move the model to the device and give every replica the chief's weights, all in place.

        Returns the model, or a tuple in the order given. `precision` is "bf16" or "fp16".
        `shard_update=True` gives each replica a share of the optimizers' state and work.
        `comm_hook` is one of DDP's communication hooks, or a `(state, hook)` pair.
        """
        self._team.check_allowed("prepare()")
        models.check(model, optimizers, self._models)
        hook = None if comm_hook is None else CommHook(comm_hook)
        if hook is not None and not self._takes_comm_hooks:
            raise ValueError(
                f"comm_hook replaces the all-reduce of gradients, which {self.name} does not make. Leave it "
                "out, or use a mirrored strategy."
            )
        if hook is not None and (precision == "fp16" or self._scaler is not None):
            hook.refuse_loss_scaling()
        self._has_sharded_tables |= tables.adopt(model, optimizers, self._table_store)
        dtype = precisions.check(precision, self._precisions, model, optimizers)
        self._move(model, optimizers)
        self._prepare(uncompiled(model), optimizers, shard_update, sync_batchnorm)
        if hook is not None:
            self._use_comm_hook(uncompiled(model), hook)
        self._models.add(uncompiled(model))
        if dtype is not None:
            precisions.autocast(uncompiled(model), self.device, dtype)
        if dtype is torch.float16 and self._scaler is None:
            self._scaler = precisions.LossScaler(self.device, self._models, self._optimizers)
            self._scaler.resume(**self._restored_scale)
        for optimizer in optimizers:
            if optimizer not in self._optimizers:
                self._optimizers[optimizer] = None
                wrap_step(optimizer, self._step)
        return (model, *optimizers) if optimizers else model

    def distribute(self, loader: Iterable[T], *, sharded: bool = False) -> DistributedLoader[T]:
        """This replica's slice, on its device, of each batch that the plain loader yields on the chief.

        With `sharded=True` the loader already yields this replica's own data, and may end early.
        """
        return DistributedLoader(
            loader, sharded, self._everyone, self._tracker, self._seed_ranks, self._open_source, self.device
        )

    def backward(
        self,
        loss: Tensor,
        *,
        count: Count = None,
        reduction: str = "mean",
        batch: Any = None,
        **autograd_options: Any,
    ) -> None:
        """Has the effect of `loss.backward()` on the global batch.

        `loss` is the mean over `count` items here (by default the slice's rows), or with
        `reduction="sum"` this replica's part of a sum. `batch` names the slice, if not the latest.
        """
        self._team.check_allowed("backward()")
        check_loss(loss, reduction)
        self._soundness.poll()
        undo.keep_gradients()
        self._tracker.note_trained_on(batch)
        self._unapplied = True
        if self._scaler is None:
            self._backward(loss, count, reduction, batch, None, autograd_options)
        else:
            with self._scaler.scaling() as scale:
                self._backward(loss, count, reduction, batch, scale, autograd_options)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without communicating. It changes no result."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor:
        """Clip the global gradient by its norm, and return that norm."""
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        undo.keep_gradients()
        if self._settle_gradients(listed) and self._scaler is not None:
            self._scaler.inspect()
        return clip_by_global_norm(listed, max_norm, norm_type)

    def _step(self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None) -> Any:
        """What a prepared optimizer's `step` does."""
        if self.world_size > 1 or not self._closed:
            self._team.check_allowed("optimizer.step()")
        self._soundness.poll(optimizer)
        self._replicas_in_run.begin_update()
        self._step_calls += 1
        if self._scaler is None:
            if closure is None:
                self._settle_gradients(parameters_of(optimizer), optimizer)
            result = self._update_weights(optimizer, step, closure)
            self._steps.counted, self._unapplied = self._steps.counted + 1, False
            return result
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._settle_gradients(parameters_of(optimizer), optimizer):
            self._scaler.inspect()
        overflow = self._scaler.judge(optimizer)
        self._update_weights(optimizer, functools.partial(step_unless, overflow, optimizer, step), None)
        self._steps.counted, self._unapplied = self._steps.counted + ~overflow * 1, False
        return loss

    def state_dict(self, obj: Any) -> dict[str, Any]:
        """A model's or optimizer's whole state, as one process would have it. Call it on every rank."""
        if not callable(getattr(obj, "state_dict", None)):
            raise TypeError(f"state_dict takes a model or an optimizer, not {type(obj).__name__}.")
        with state_dicts_hold("full"):
            state = self._whole_state(obj)
        self._soundness.confirm(obj)
        return state

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `fn` as one step of this replica. If any runs out of memory, all undo it and call it again."""

        def step() -> T:
            undo.on_undo(self._undo_point())
            return fn(*args, **kwargs)

        with context.entered(self, cross_replica=False):
            if self._settings.get("defrag", True) and steps.is_needed():
                return steps.run_together(self._replicas_in_run, step, (args, kwargs))
            with self._team.numbered_step():
                return fn(*args, **kwargs)

    def _undo_point(self) -> Callable[[], None]:
        """How to put back what a backward pass changes in the strategy."""
        return functools.partial(vars(self).update, _unapplied=self._unapplied)

    # Working together

    def _slice_for(self, call: str, batch: Any, weighs: bool, trains: bool = False) -> Slice | None:
        self._team.check_allowed(f"{call}()")
        return None if self.world_size == 1 else self._tracker.use(call, batch, weighs, trains)

    @eager
    def gather(self, value: Any, *, batch: Any = None) -> Any:
        """Every replica's rows, in the global batch's order. Scalars are stacked. Carries gradients."""
        return combining.gather(value, self._slice_for("gather", batch, weighs=False), self._mesh.batch)

    @eager
    def reduce(self, value: Any, op: str = "mean", *, count: Count = None, batch: Any = None) -> Any:
        """Combine tensors or numbers by "mean" (weighted as in `backward`), "sum", "min" or "max"."""
        part = self._slice_for("reduce", batch, weighs=op == "mean" and count is None)
        return combining.reduce(value, op, count, part, self._mesh.batch, self.device, self._soundness)

    @eager
    def broadcast(self, value: T) -> T:
        """The chief's JSON-like value, with each tensor on its kind of device. The others' is ignored."""
        result: T = combining.broadcast(value, self._everyone, self.device)
        return result

    def barrier(self) -> None:
        """Wait until every rank is here."""
        self.group.barrier()

    @contextlib.contextmanager
    def chief_first(self, local: bool = False) -> Iterator[None]:
        """The chief (with `local`, each host's first rank) runs the block, and then the others do."""
        self._team.check_allowed("chief_first()")
        hosts = self._mesh.hosts() if local else [0] * self.world_size
        first = hosts.index(hosts[self.rank]) == self.rank
        if first:
            try:
                yield
            except BaseException as error:
                if self.world_size > 1 and not isinstance(error, GeneratorExit):
                    self._everyone.fail("chief_first()", error)
                raise
        self._everyone.barrier(f"chief_first(local={local})")
        if not first:
            yield

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on the chief alone."""
        if self.is_chief:
            builtins.print(*args, **kwargs)

    @contextlib.contextmanager
    def local(self) -> Iterator[None]:
        """For code that one rank runs alone: batch norm is local, and loaders yield whole batches."""
        with self._mesh.alone():
            yield

    # Variables

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """Cross-replica context: an update to a `Variable` applies once, not once for each replica."""
        return context.entered(self, cross_replica=True)

    def colocate_vars_with(self, v: Variable) -> contextlib.AbstractContextManager[None]:
        """Variables made inside are kept where `v` is."""
        self._check_variable(v, "colocate_vars_with")
        return contextlib.nullcontext()

    @eager
    def update(self, v: Variable, fn: Callable[..., Any], *args: Any) -> Tensor:
        """Replace the value by `fn(value, *args)`, atomically, and return it. `fn` may run more than once."""
        self._check_variable(v, "update")
        return v._update(lambda value: fn(value, *args))

    def _check_variable(self, v: object, call: str) -> None:
        if not isinstance(v, Variable):
            raise TypeError(f"{call} takes a td.Variable, not {type(v).__name__}.")
        if v._strategy is not self and self._distributes_variables:
            raise ValueError(
                f"{call} was given a Variable of another strategy. Make it after get_strategy()."
            )

    def _make_cell(self, value: Tensor, label: str) -> context.VariableStore:
        return LocalVariableStore(
            self._combine(value.to(self.device), "only_first", label, True), self.device
        )

    def _combine(self, amount: Tensor, aggregation: str, label: str, is_update: bool) -> Tensor:
        team = self._updating_team(label) if is_update else self._team
        if aggregation != "only_first":
            self._tracker.note_combining()
        if team.size == 1:
            return amount
        return (
            team.broadcast(amount, label)
            if aggregation == "only_first"
            else team.all_reduce(amount, aggregation, label)
        )

    # Starting and ending

    def _announce(self) -> None:
        context.make_current(self)
        atexit.register(self._close_at_exit)

    def close(self) -> None:
        """Leave the job. It also happens at exit. Prepared models can still be evaluated."""
        self._close(sys.exc_info()[1])  # in a `finally`, the peers learn what is being raised

    def _close_at_exit(self) -> None:
        with exits.failing_the_process():
            self._close(self._uncaught())

    def _uncaught(self) -> BaseException | None:
        """The exception that is ending the process, if `_leave` needs it."""
        return None

    def _close(self, error: BaseException | None) -> None:
        if self._closed or self._world.is_inherited:
            return
        self._closed = True
        atexit.unregister(self._close_at_exit)
        context.forget(self)
        try:
            self._finish_work(error)
        except BaseException as failure:
            error = error or failure
            raise
        finally:
            self._leave(error)
        if error is None:
            self._tracker.settle(combining=False)

    def _leave(self, error: BaseException | None) -> None:
        self._mesh.close(error)
        self._stop()

    def _finish_work(self, error: BaseException | None) -> None:
        while self._keeper.before_closing:
            self._keeper.before_closing.pop()()
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._soundness.confirm()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(error)
