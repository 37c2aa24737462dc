"""Decides when the replicas add up their gradients, and whose.

Each replica's loss is weighted by its share, so the global gradient is the plain sum of theirs.
A backward pass ends with one call, at which each rank says which parameters have a gradient.
"""

import contextlib
import functools
import json
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer

from torchdist.collectives.matching import Payload
from torchdist.collectives.transfers import Transfers
from torchdist.eager import eager
from torchdist.embedding.shards import shard_of
from torchdist.errors import CollectiveError
from torchdist.memory import graphs, undo
from torchdist.sharding import is_partial
from torchdist.strategies.common import models
from torchdist.strategies.common.audit import Audit
from torchdist.strategies.common.gradients import ddp_reducer
from torchdist.strategies.common.gradients.comm_hooks import CommHook
from torchdist.strategies.common.gradients.model import ModelGradients, merge_layouts, sum_gradients
from torchdist.strategies.common.gradients.overlap import Overlap
from torchdist.strategies.common.gradients.rates import LearningRates, Rates
from torchdist.strategies.common.gradients.registry import Registry
from torchdist.strategies.common.gradients.sending import BucketQueue
from torchdist.strategies.common.gradients.sync import GradientSync
from torchdist.strategies.setup import Setup

# By their numbers: the layouts of each model's gradients, and each optimizer's learning rates. Then notes.
_Report = tuple[dict[int, str], Rates, dict[str, Any]]

_DROPPED = ""  # the layouts of a model that this rank has collected as garbage, and others perhaps not yet


class Sharded(Protocol):
    """Models whose gradients are summed in the middle of the pass, unit by unit."""

    @property
    def is_under_way(self) -> bool:
        """Whether a pass has reached one. If it is a bare one, they then end it."""

    def owns(self, parameter: Tensor) -> bool: ...
    def begin(self, loss: Tensor, options: dict[str, Any]) -> None: ...
    def finish(self, creates_graph: bool) -> None: ...
    def abandon(self) -> None: ...


class AllReduceSync(GradientSync):
    """Sums the replicas' gradients in buckets during each backward pass, or else at its end."""

    sums_slices = True

    def __init__(self, setup: Setup, device: torch.device) -> None:
        super().__init__()
        comm, self.audit = setup.mesh.grad, Audit(setup, device)
        self.comm, self._setup, self._tracker = comm, setup, setup.tracker
        self.sees_any_step = setup.cluster.world_size > 1 or comm.is_elastic
        self.rates, self.buckets = LearningRates(setup.soundness), BucketQueue(comm.rank)
        self.registry = Registry(self._on_gradient, self.buckets, setup.patches)
        self._device, self._may_overlap = device, setup.mesh.replica_size == 1
        self._sharded: Sharded | None = None
        self._find_channel("get_strategy()")
        self.stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # since the last backward pass
        self._pending = False  # a pass has run since the last sum, even if it left no gradient here
        self._ever_bucketed: set[int] = set()  # models' numbers; the same on every rank
        self._managed = self._overlapping = False  # the first is whether this is inside strategy.backward
        self._bare_task: int | None = None
        self._aside: dict[ModelGradients, list[Tensor | None]] | None = None
        self._versions: int | None = None  # of the local gradients, as a pass inside no_sync left them
        self._reported: _Report = {}, {}, {}
        self._encoded = json.dumps(self._reported).encode()
        setup.on_interruption.append(self._forget)
        setup.on_regroup += [self._regroup, self.registry.regroup, self.rates.regroup, self.audit.regroup]

    def _find_channel(self, call: str) -> None:
        self.has_channel = self.comm.transfer(call, lambda transfers, _: transfers.has_channel(self._device))
        self._setup.mesh.step.background = self.buckets if self.has_channel and self._may_overlap else None

    def _forget(self) -> None:
        self.buckets.clear()
        for gradients in self.registry.all():
            gradients.forget()
        self._pending, self._bare_task, self._versions, self.notes = False, None, None, {}
        self._ever_bucketed.clear()
        self.stepped.clear()

    def _regroup(self, term: int) -> None:
        self._forget()
        self.buckets.regroup(self.comm.rank)
        self._find_channel("re-forming")

    def is_syncing(self) -> bool:
        return not self.in_no_sync or self._sharded is not None  # or each rank would hold whole gradients

    @property
    def is_managed(self) -> bool:
        """Whether this is inside `strategy.backward`."""
        return self._managed

    @property
    def is_pending(self) -> bool:
        return self._pending

    def include(self, sharded: Sharded) -> None:
        """Buckets then wait for the pass to end, or ranks would mix them differently with its transfers."""
        self._sharded, self.registry.is_sharded, self._may_overlap = sharded, sharded.owns, False

    def use_hook(self, model: nn.Module, hook: CommHook) -> None:
        for gradients in {
            self.registry.owners[id(each)][0]
            for each in model.parameters()
            if id(each) in self.registry.owners
        }:
            gradients.use_hook(hook)

    def trains(self, parameters: list[Tensor]) -> bool:
        if any(
            id(each) in self.registry.owners
            or self._setup.prepared.holds_table(each)
            or self.registry.is_sharded(each)
            for each in parameters
        ):
            return True
        if not self.comm.refusal and not self.registry.loose.isdisjoint(map(id, parameters)):
            self._tracker.warn_once("loose", str(models.stranger(parameters[0])))
        return False

    def keep_undo_point(self) -> None:
        before = self._pending, self.stepped.copy(), dict(self.notes)
        self.audit.keep_undo_point()

        def restore() -> None:
            (self._pending, self.stepped, self.notes), self._bare_task, self._versions = before, None, None

        if self._sharded is not None:
            undo.on_undo(self._sharded.abandon)
        for each in (restore, *(gradients.undo_point() for gradients in self.registry.all())):
            undo.on_undo(each)

    # During a backward pass

    def end_backward(self) -> None:
        self._versions = self._version() if self._pending else None

    def _version(self) -> int:
        return sum(gradients.version() for gradients in self.registry.all())

    def table_factor(self) -> float:
        """Tables sum the replicas' gradients, but a bare `loss.backward()` asks for their mean."""
        if self._managed:
            return 1.0
        self._note_bare_pass()
        return 1 / self.comm.size

    def _on_gradient(self, gradients: ModelGradients, index: int, incoming: tuple[Tensor | None, ...]) -> Any:
        """Runs just before autograd adds to a parameter's `.grad`."""
        if not self._managed:
            return self._on_bare_gradient(gradients, incoming[0])
        if not gradients.arrivals:
            if gradients.begin(self.comm):
                self.notes["kept"] = True
            if self._overlapping:
                gradients.overlap_reduction()
        gradients.arrivals.append(index)
        return None

    @contextlib.contextmanager
    def collecting(self, loss: Tensor, options: dict[str, Any]) -> Iterator[None]:
        syncing = self.is_syncing()
        may_overlap = syncing and self._may_overlap and not options.get("create_graph")
        graph = list(graphs.walk([loss.grad_fn])) if may_overlap and self._ever_bucketed else []
        self._overlapping = may_overlap and not any("Checkpoint" in type(node).__name__ for node in graph)
        self.registry.before_pass(loss)
        if syncing:
            self.buckets.begin_pass(self._sending_early(graph) if may_overlap else [])
        self._managed = self._pending = True
        self.stepped.clear()
        try:
            if self._sharded is not None:
                self._sharded.begin(loss, options)
            yield
            if self._sharded is not None:
                self._sharded.finish(bool(options.get("create_graph")))
            self._managed = False
            self.buckets.end_pass()
            self.registry.after_pass()
            if syncing:
                self._synchronise(f"backward(){self.subject}")
        except BaseException as error:
            self._managed = False
            self._abandon_buckets(error)
            raise

    def _abandon_buckets(self, error: BaseException) -> None:
        if self.buckets.has_launched:
            self.comm.fail("backward()", error)  # they would meet the wrong step's
        self.buckets.clear()
        if self._sharded is not None:
            self._sharded.abandon()
        for overlap in filter(None, (gradients.overlap for gradients in self.registry.all())):
            overlap.disarm()

    def _sending_early(self, graph: list[Node]) -> list[Overlap]:
        """The buckets that may leave during this pass. With several models, the ranks must agree on whose."""
        known = dict(self.registry.models)
        numbers = [number for number, gradients in known.items() if gradients.overlap is not None]
        if len(self._ever_bucketed) > 1:
            by_gradients = {known[number]: number for number in numbers}
            owners = (self.registry.owners.get(id(leaf)) for leaf in graphs.leaves(graph))
            reached = dict.fromkeys(
                by_gradients[each[0]] for each in owners if each and each[0] in by_gradients
            )
            chiefs, *others = self.comm.gather_values(list(reached), "backward()")
            numbers = [number for number in chiefs if all(number in theirs for theirs in others)]
        return [overlap for number in numbers if (overlap := known[number].overlap) is not None]

    def _on_bare_gradient(self, gradients: ModelGradients, gradient: Tensor | None) -> Any:
        if self._aside is not None:
            if gradients not in self._aside:
                self._aside[gradients] = gradients.swap([None] * len(gradients.parameters))
            return None
        gradients.begin(self.comm)
        self._note_bare_pass()
        return None if gradient is None else (gradient / self.comm.size,)

    def _note_bare_pass(self) -> None:
        self._pending = True
        ends_it = self._sharded is not None and self._sharded.is_under_way
        if ddp_reducer.current_pass() != self._bare_task and not ends_it:
            self._bare_task = ddp_reducer.current_pass()
            ddp_reducer.after_pass(self._end_bare_pass)

    def _end_bare_pass(self) -> None:
        if self._sharded is None or not self._sharded.is_under_way:
            self.after_bare_backward()

    def after_bare_backward(self, is_pending: bool = False) -> None:
        self._pending |= is_pending
        self._bare_task = self._versions = None
        self.stepped.clear()
        self._setup.seeds()
        part = self._tracker.use("backward", None, weighs=False, trains=True) if self.comm.size > 1 else None
        if part is not None and not part.is_even:
            self._tracker.warn_once(
                "bare",
                f"loss.backward() weighs all replicas alike, but their slices have {part.sizes[:16]} rows, "
                "so the gradient is not the global batch's. Use strategy.backward(loss).",
            )
        self.subject = "" if part is None else f" on {part.name}"
        if self.is_syncing() and self._pending:
            self._synchronise(f"loss.backward(){self.subject}")

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        outer, self._aside = self._aside, {}
        try:
            yield
        finally:
            for gradients, kept in self._aside.items():
                gradients.swap(kept)
            self._aside = outer

    # The call that ends a pass

    def _report(self, layouts: dict[int, str]) -> bytes:
        # A hook may block until every rank has run it, so none may leave its own until that call.
        urgent = self.buckets.hooked()
        for number, gradients in list(self.registry.models.items()):
            if (overlap := gradients.overlap) in urgent:
                gradients.begin(self.comm)
            if gradients.partial and number not in layouts:
                layouts[number] = gradients.layouts()
                if overlap is not None and (overlap.armed or overlap in urgent):
                    overlap.fill(gradients.arrivals)  # afterwards, since it gives every member a gradient
        self.buckets.launch_full()
        rates = self.rates.report()
        if (layouts, rates, self.notes) != self._reported:  # most steps repeat the last one's
            self._reported = dict(layouts), rates, dict(self.notes)
            self._encoded = json.dumps(self._reported).encode()
        return self._encoded

    def _synchronise(self, signature: str) -> None:
        for gradients in self.registry.all() if self._setup.prepared.has_dtensors else ():
            gradients.complete_split()
        own_layouts: dict[int, str] = {}
        add_up = functools.partial(self._add_up, dict(self.registry.models), own_layouts)
        try:
            while (outcome := self.comm.transfer(signature, add_up, self._report(own_layouts))) is None:
                pass  # some rank had no gradient for a model, and now knows that it takes part
        except BaseException as error:
            self._abandon_buckets(error)
            raise
        plans, fault, notes = outcome
        self._pending = False
        for gradients, layouts in plans:
            gradients.finish(layouts, self.comm)
        if fault is not None:
            raise fault
        self.hear(notes, lambda: [each for gradients, _ in plans for each in gradients.parameters])

    def hear(self, notes: list[dict[str, Any]], summed: Callable[[], list[Tensor]]) -> None:
        """After a call that all ranks have made in the same step."""
        self.notes = {}
        for listener in self.listeners if any(notes) else ():
            listener(notes, summed)
        self.audit.after_sum()

    def _add_up(
        self,
        known: dict[int, ModelGradients],
        own_layouts: dict[int, str],
        transfers: Transfers,
        differing: list[Payload] | None,
    ) -> tuple[list[tuple[ModelGradients, str]], CollectiveError | None, list[dict[str, Any]]] | None:
        reports = [self._reported] if differing is None else list(map(decode_report, differing))
        numbers = sorted({number for layouts, _, _ in reports for number in layouts})
        if any(len(layouts) < len(numbers) for layouts, _, _ in reports):
            for number in numbers:
                if number in self.registry.models:
                    known[number].begin(self.comm)
                else:
                    own_layouts.setdefault(number, _DROPPED)
            return None
        plans = []
        for number in numbers:
            everyones = [layouts[number] for layouts, _, _ in reports]
            if _DROPPED not in everyones:
                plans.append((known[number], merge_layouts(everyones)))
            elif number in known:
                known[number].partial = False
        filled = [gradients.fill_buckets() for gradients, _ in plans]
        self.buckets.finish([overlap for overlap in filled if overlap is not None])
        for gradients, layouts in plans:
            gradients.add_up_the_rest(layouts, transfers)
        self._ever_bucketed.update(number for number in numbers if number in known and known[number].overlap)
        notes = [each[2] for each in reports] * (self.comm.size // len(reports))
        return plans, self.rates.compare([each[1] for each in reports], transfers), notes

    # Before gradients are used

    @eager
    def finalize(self, parameters: Iterable[Tensor], stepping: Optimizer | None = None) -> bool:
        if self._aside:
            return False
        self.refuse_within_pass()
        owned = []
        for parameter in parameters:
            if (owner := self.registry.owners.get(id(parameter))) is not None:
                owned.append((parameter, *owner))
            elif self._setup.mesh.step.is_plural and not (
                self.registry.is_sharded(parameter) or (shard_of(parameter) and is_partial(parameter))
            ):
                models.refuse_dtensor(parameter)
                raise models.stranger(parameter)
        unsynchronised = self._pending
        if unsynchronised:
            if self._versions is not None and self._version() > self._versions:
                self._tracker.warn_once(
                    "local_gradients",
                    "Gradients from inside no_sync were changed in place before they were synchronised, so "
                    "each replica changed only its own part. If that was clipping, use "
                    "strategy.clip_grad_norm_.",
                )
            undo.keep_gradients()
            self._synchronise(f"a step after no_sync(){self.subject}")
        # With no backward pass since its last step, whatever an optimizer finds was written by the loop.
        rewritten = stepping is not None and stepping in self.stepped
        if stepping is not None:
            self.stepped.add(stepping)
        assigned = [
            parameter
            for parameter, gradients, index in owned
            if parameter.grad is not None and (rewritten or not gradients.is_summed(index))
        ]
        if assigned:
            undo.keep_gradients()
            self._average(assigned)
            for parameter in assigned:
                gradients, index = self.registry.owners[id(parameter)]
                gradients.note_summed(index)
        return unsynchronised or bool(assigned)

    def refuse_within_pass(self) -> None:
        if self.comm.size > 1 and ddp_reducer.current_pass() != -1 and self._pending:
            raise RuntimeError(
                "An optimizer steps, or gradients are clipped, in the middle of the backward pass, as from "
                "register_post_accumulate_grad_hook. Each replica has only its own part of the gradient "
                "until the pass ends. Step after strategy.backward; to save memory, pass shard_update=True "
                "to prepare."
            )

    def own_weight(self) -> float:
        """Gradients that the loop assigned itself, from torch.autograd.grad say, are each slice's own."""
        part = self._tracker.use("step", None, weighs=True, trains=True) if self.comm.size > 1 else None
        return 1 / self.comm.size if part is None else part.share_among(self.comm.size)

    @property
    def is_aside(self) -> bool:
        return self._aside is not None

    def weighted(self, parameter: Tensor, weight: float) -> Tensor:
        assert parameter.grad is not None
        gradient = parameter.grad.detach()
        return gradient * weight if weight else torch.zeros_like(gradient)

    def _average(self, parameters: list[Tensor]) -> None:
        weight = self.own_weight()
        for parameter in parameters:
            parameter.grad = self.weighted(parameter, weight)
        sum_gradients(parameters, self.comm)


def decode_report(payload: Payload) -> _Report:
    *numbered, notes = json.loads(payload)
    layouts, rates = ({int(number): value for number, value in part.items()} for part in numbered)
    return layouts, rates, notes
