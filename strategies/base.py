"""`td.Strategy`: the calls of a training loop. They check their arguments, and hand on to the parts."""

import atexit
import builtins
import contextlib
import io
import numbers
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, TypedDict, TypeVar, overload

from torch import Tensor, float16, nn
from torch.optim import Optimizer
from typing_extensions import Self, Unpack

from torchdist import context, trees, variables
from torchdist.arguments import keyword
from torchdist.collectives.group import group_of
from torchdist.data import DistributedLoader
from torchdist.eager import eager
from torchdist.parameters import uncompiled
from torchdist.raw import is_dtensor
from torchdist.sharding import state_dicts_hold
from torchdist.strategies import settings
from torchdist.strategies.common import combining, models, tables
from torchdist.strategies.common import precision as precisions
from torchdist.strategies.common.gradients.comm_hooks import CommHook
from torchdist.strategies.common.replicator import Choices
from torchdist.strategies.common.sharded import choosing
from torchdist.strategies.common.sharded.building import building
from torchdist.strategies.common.weighting import Count, check_loss
from torchdist.strategies.parts import Parts
from torchdist.strategies.saving import StrategyTraining
from torchdist.strategies.setup import Setup
from torchdist.strategies.step import Step
from torchdist.variables import Variable, store_of

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
Opt = TypeVar("Opt", bound=Optimizer)


class _Keywords(TypedDict, total=False):
    """Those of `prepare`."""

    shard_update: bool
    shard_weights: bool | int
    shard_units: Iterable[nn.Module | type[nn.Module]] | None
    precision: str | None
    sync_batchnorm: bool
    comm_hook: Any


class Strategy(ABC):
    """Spreads a training loop over replicas. Get one from `td.get_strategy`, which has the options.

    It has the attributes `name`, `device`, `rank`, `local_rank`, `world_size`, `num_replicas`, `is_chief`,
    `cluster`, `group` (a `td.Group` of all ranks) and `global_step` (a `td.Variable` that counts updates).
    Unless a method says otherwise, every rank calls it, in the same order, or all get a `CollectiveError`.
    """

    name: ClassVar[str]
    _options: ClassVar[tuple[str, ...]] = settings.COMMON
    _becomes_current = True

    def __init__(self, **options: Any) -> None:
        setup = self._setup = Setup(self.name, self._options, options)
        try:
            parts = self._parts = self._build(setup)
            self._mesh, self._step = setup.mesh, Step(setup, parts)
            self.global_step = parts.variables.global_step(self._step.counter)
            parts.tables.global_step = store_of(self.global_step).as_int
        except BaseException as error:
            setup.close(error)
            raise
        self.cluster, self.device, self.local_rank = setup.cluster, parts.device, setup.mesh.local_rank
        self.group = group_of(setup.mesh.world, setup.note_group_call)
        training = StrategyTraining(setup, parts, self._step, self.global_step)
        context.provide(self, setup, setup.mesh, self._step, training, *vars(parts).values())
        if self._becomes_current:
            context.make_current(self)
            setup.on_close.append(lambda _: context.forget(self))
            atexit.register(setup.close_at_exit)

    @abstractmethod
    def _build(self, setup: Setup) -> Parts:
        """All that a strategy supplies: it calls `setup.connect`, and makes its parts."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} rank {self.rank} of {self.world_size} on {self.device}>"

    @property
    def rank(self) -> int:
        """This process's number among the training processes, from 0."""
        return self._mesh.world.rank if self._mesh.guest is None else self._mesh.guest[0]

    @property
    def world_size(self) -> int:
        """The number of training processes. Servers are not counted."""
        return self._mesh.world.size if self._mesh.guest is None else self._mesh.guest[1]

    @property
    def num_replicas(self) -> int:
        """Into how many slices a batch is cut."""
        return self._parts.spmd_devices or (
            self._mesh.batch.size if self._mesh.guest is None else self.world_size
        )

    @property
    def is_chief(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def device_mesh(self) -> Any:
        """A torch `DeviceMesh` with the dimensions "data" and "tensor", whose calls never hang.

            parallelize_module(model, strategy.device_mesh["tensor"], plan)  # and then prepare

        Raises ValueError under a strategy that cannot train DTensors.
        """
        return self._parts.replicator.device_mesh

    # Training

    def building(self) -> contextlib.AbstractContextManager[None]:
        """Build a model inside that a host cannot hold once for each of its ranks.

            with strategy.building():
                model = AutoModelForCausalLM.from_pretrained(name)

        Its weights are those that the chief would have built alone. Until `prepare(shard_weights=True)` they
        are in a temporary file, one for each host.
        """
        return building(self._mesh, self.device)

    @overload
    def prepare(self, model: M, /, **keywords: Unpack[_Keywords]) -> M: ...
    @overload
    def prepare(self, model: M, optimizer: Opt, /, **keywords: Unpack[_Keywords]) -> tuple[M, Opt]: ...
    @overload
    def prepare(self, model: nn.Module, *optimizers: Optimizer, **keywords: Unpack[_Keywords]) -> Any: ...
    def prepare(
        self,
        model: nn.Module,
        *optimizers: Optimizer,
        shard_update: bool = False,
        shard_weights: bool | int = False,
        shard_units: Iterable[nn.Module | type[nn.Module]] | None = None,
        precision: str | None = None,
        sync_batchnorm: bool = True,
        comm_hook: Any = None,
    ) -> Any:
        """Move a model to the device, give every replica the chief's weights, and keep them in step.

            model, optimizer = strategy.prepare(model, optimizer, precision="bf16")

        Args:
            model: It is changed in place, and keeps its class and its `state_dict` keys.
            optimizers: Those that train it.
            shard_update: Give each replica a share of the optimizers' state and work.
            shard_weights: Shard the weights and gradients too: over all replicas, or that many to a copy.
            shard_units: The modules, or their classes, whose weights are gathered at once. By default the
                children of the outermost `ModuleList`s and `Sequential`s.
            precision: "bf16" or "fp16", for autocast around `forward`. The latter also scales the loss.
            sync_batchnorm: Whether batch norm takes its statistics over the global batch.
            comm_hook: One of DDP's communication hooks, or a `(state, hook)` pair.

        Returns the model, or a tuple in the order given. Raises ValueError if the ranks' models differ, the
        model is already wrapped, or an optimizer holds a parameter of no prepared model.
        """
        self._mesh.step.check_allowed("prepare()")
        prepared, replicator = self._setup.prepared, self._parts.replicator
        models.check(model, optimizers, prepared)
        precision = keyword(precision)
        hook, inner = None if comm_hook is None else CommHook(comm_hook), uncompiled(model)
        if hook is not None and not replicator.takes_comm_hooks:
            raise ValueError(
                f"comm_hook replaces the all-reduce of gradients, which {self.name} does not make. Leave it "
                "out, or use a mirrored strategy."
            )
        if hook is not None and (precision == "fp16" or self._step.scaler is not None):
            hook.refuse_loss_scaling()
        dtype = precisions.check(precision, replicator.precisions, inner, optimizers)
        units = choosing.asked_for(inner, shard_units)
        if units is not None and not shard_weights:
            raise ValueError("shard_units has no use without shard_weights. Pass shard_weights=True too.")
        choices = Choices(shard_update, sync_batchnorm, hook, shard_weights, units, dtype)
        replicator.check(inner, optimizers, choices)
        prepared.has_sharded_tables |= tables.adopt(inner, optimizers, self._parts.tables)
        replicator.add(inner, optimizers, choices)
        prepared.add(inner)
        prepared.calls.append(
            f"{choices.describe(inner)}, precision={precision}, {hook and hook.name} on {self.device.type}"
        )
        if dtype is not None:
            precisions.autocast(inner, self.device, dtype, self._setup.patches)
        self._step.add(inner, optimizers, scales_loss=dtype is float16)
        return (model, *optimizers) if optimizers else model

    def _plain(self, value: T) -> T:
        """A split layer may give a DTensor, which stands for one tensor of this replica."""
        if self._mesh.replica_size == 1 and not self._setup.prepared.has_dtensors:
            return value
        found: T = trees.map_tensors(lambda each: each.full_tensor() if is_dtensor(each) else each, value)  # type: ignore[attr-defined]
        return found

    def distribute(self, loader: Iterable[T], *, sharded: bool = False) -> DistributedLoader[T]:
        """Return a loader of this replica's slice, on its device, of each batch that `loader` yields.

            for x, y in strategy.distribute(DataLoader(data, batch_size=256, shuffle=True)): ...

        The batch size stays the global one. With `sharded=True`, `loader` already yields this replica's own
        data, and may end early. Raises ValueError for a `DistributedSampler`, or datasets that differ.
        """
        return DistributedLoader(loader, sharded, self._parts.distributor)

    def backward(
        self,
        loss: Tensor,
        *,
        count: Count = None,
        reduction: str = "mean",
        batch: Any = None,
        **autograd_options: Any,
    ) -> None:
        """Add the gradient of the global batch's loss to `.grad`, as `loss.backward()` would in one process.

            strategy.backward((losses * mask).sum() / mask.sum(), count=mask.sum())

        Args:
            loss: This replica's.
            count: The number of items that `loss` is the mean of. By default it is what torch's cross entropy
                divided by, or else the slice's rows.
            reduction: "sum" if the global loss is the sum of the replicas', and not their weighted mean.
            batch: Any tensor of the slice that the loss comes from, if that is not the latest one.
            autograd_options: Those of `Tensor.backward`.

        Raises TypeError if `loss` is no tensor, and ValueError for a negative count or an unknown batch.
        """
        self._mesh.grad.check_allowed("backward()")
        check_loss(loss, reduction)
        self._step.backward(self._plain(loss), count, reduction, batch, autograd_options)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside, `backward` accumulates gradients without communicating. It changes no result."""
        gradients = self._parts.gradients
        before, gradients.in_no_sync = gradients.in_no_sync, True
        try:
            yield
        finally:
            gradients.in_no_sync = before

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor:
        """`torch.nn.utils.clip_grad_norm_` on the global gradient, even if sharded. Returns the norm."""
        return self._step.clip(
            [parameters] if isinstance(parameters, Tensor) else list(parameters), max_norm, norm_type
        )

    def state_dict(self, obj: Any, *, chief_only: bool = False) -> dict[str, Any]:
        """Return a model's or optimizer's whole state, as one process would have it.

            state = strategy.state_dict(model)  # on every rank, even if only the chief saves it

        With `chief_only` the others get an empty one, and never hold a sharded model whole.
        Raises TypeError if `obj` has no `state_dict`, and RuntimeError if a GPU's fault has spoilt it.
        """
        if not callable(getattr(obj, "state_dict", None)):
            raise TypeError(f"state_dict takes a model or an optimizer, not {type(obj).__name__}.")
        with state_dicts_hold("full"):
            state = self._parts.replicator.full_state(obj, self.is_chief or not chief_only)
        self._setup.soundness.confirm(obj)
        return state if self.is_chief or not chief_only else {}

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Return `fn(*args, **kwargs)`, called as one step. If any replica runs out of memory, all repeat it.

            loss = strategy.run(train_step, x, y)  # fetch batches outside, since it may run twice

        Raises `memory.ResourceExhaustedError` if recovery cannot help, or the update had already begun.
        """
        with context.entered(self, cross_replica=False):
            return self._step.run(fn, args, kwargs)

    # Working together

    @eager
    def gather(self, value: Any, *, batch: Any = None, pad: float | None = None, rows: bool = False) -> Any:
        """Return every replica's rows, in the global batch's order. Gradients flow back through it.

            predictions, labels = strategy.gather((model(x).argmax(1), y))

        `value` is a tensor, an array, a list of plain values, or a container of those. A scalar becomes a
        vector with one entry for each replica that had real rows.

        Args:
            batch: As in `backward`.
            pad: Fills dimensions that differ between the replicas, at their end.
            rows: `value` is a list with one item for each row, of any shapes. These carry no gradients.

        Raises `CollectiveMismatchError` if other dimensions than 0 differ, and there is no `pad`.
        """
        self._mesh.batch.check_allowed("gather()")
        if pad is not None and (rows or not isinstance(pad, numbers.Real)):
            raise TypeError(
                f"pad is the number to fill tensors with, and has no use with rows=True; not {pad!r:.40}."
            )
        value = self._plain(value)
        part, comm = self._step.slice_for("gather", batch, weighs=False), self._mesh.batch
        return (
            combining.gather_rows(value, part, comm, self.device)
            if rows
            else combining.gather(value, part, comm, pad)
        )

    @eager
    def reduce(self, value: Any, op: str = "mean", *, count: Count = None, batch: Any = None) -> Any:
        """Return the replicas' tensors or numbers, or containers of them, combined into one.

            accuracy = strategy.reduce((model(x).argmax(1) == y).float().mean())

        `op` is "sum", "min", "max" or "mean". The mean weighs each replica by `count`, or else by its rows,
        except that the loss just given to `backward` is weighted as it was there. Pass `count` for any other
        mean over tokens. `batch` is as in `backward`. Another `op` is a ValueError.
        """
        self._mesh.batch.check_allowed("reduce()")
        part = self._step.slice_for("reduce", batch, weighs=op == "mean" and count is None)
        if op == "mean" and count is None and (weight := self._step.weight_of(value)) is not None:
            return combining.reduce_weighted(value, op, weight, self._mesh.batch)
        return combining.reduce(
            self._plain(value), op, count, part, self._mesh.batch, self.device, self._setup.soundness
        )

    @eager
    def broadcast(self, value: T) -> T:
        """Return the chief's tensor or JSON-like value. Raises TypeError if that cannot be sent."""
        result: T = combining.broadcast(value, self._mesh, self.device, self._setup.elasticity)
        return result

    def barrier(self) -> None:
        """Wait until every rank has called it."""
        self.group.barrier()

    @contextlib.contextmanager
    def chief_first(self, local: bool = False) -> Iterator[None]:
        """The chief (with `local`, each host's first rank) runs the block, and only then the others do.

        with strategy.chief_first():
            data = download_or_open(path)
        """
        world = self._mesh.world
        world.check_allowed("chief_first()")
        hosts = self._mesh.hosts() if local else [0] * world.size
        if first := hosts.index(hosts[world.rank]) == world.rank:
            try:
                yield
            except BaseException as error:
                if world.size > 1 and not isinstance(error, GeneratorExit):
                    world.fail("chief_first()", error)
                raise
        world.barrier(f"chief_first(local={local})")
        if not first:
            yield

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on the chief alone."""
        if self.is_chief:
            builtins.print(*args, **kwargs)
        elif self._parts.shares_one_program:  # printing a tensor runs a program, which every host must
            kwargs["file"] = io.StringIO()
            builtins.print(*args, **kwargs)

    @contextlib.contextmanager
    def local(self) -> Iterator[None]:
        """For code that one rank runs alone, such as an evaluation on the chief.

        Inside, batch norm is local, loaders yield whole batches, and a call that needs the other ranks raises
        RuntimeError. On a TPU pod, so does `local` itself.
        """
        if self._parts.shares_one_program:
            raise RuntimeError(
                "Every host of a pod must run every computation, so there is no local(). Evaluate on all."
            )
        with self._mesh.alone(), self._parts.gradients.set_aside():
            yield

    # Variables

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """Cross-replica context: an update to a `Variable` applies once, not once for each replica."""
        return context.entered(self, cross_replica=True)

    def colocate_vars_with(self, v: Variable) -> contextlib.AbstractContextManager[None]:
        """Variables that are made inside are kept on the same server as `v`."""
        home = self._parts.variables
        return home.beside(variables.store_of(home.check(v, "colocate_vars_with")))

    @eager
    def update(self, v: Variable, fn: Callable[..., Any], *args: Any) -> Tensor:
        """Replace the value of `v` by `fn(value, *args)`, atomically, and return it.

            strategy.update(best, torch.maximum, accuracy)

        `fn` may run more than once. Raises ValueError if `v` was made under another strategy.
        """
        return variables.update(self._parts.variables.check(v, "update"), lambda value: fn(value, *args))

    # Ending

    def close(self) -> None:
        """Finish any save, leave the job, and make the prepared models and optimizers plain ones again.

        It also happens at exit, and at the end of a `with` block. Raises if a save or a transfer has failed.
        """
        self._setup.close(sys.exc_info()[1])  # in a `finally`, the peers learn what is being raised

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._setup.close(error)


def accepted_options(kind: type[Strategy]) -> tuple[str, ...]:
    return kind._options
