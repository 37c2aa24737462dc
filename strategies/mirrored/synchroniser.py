"""Decides when the replicas add up their gradients, and whose.

Each replica's loss is weighted by its share, so the global gradient is the plain sum of theirs.
A backward pass ends with one meeting, at which each rank says which parameters have a gradient.
"""

import contextlib
import functools
import itertools
import json
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.matching import Payload
from torchdist.collectives.transfers import Transfers
from torchdist.data import SliceTracker
from torchdist.embedding.shards import shard_of
from torchdist.errors import CollectiveError
from torchdist.sharding import is_partial
from torchdist.strategies.common import models, weighting
from torchdist.strategies.common.comm_hooks import CommHook
from torchdist.strategies.common.soundness import Soundness
from torchdist.strategies.mirrored import ddp_reducer
from torchdist.strategies.mirrored.gradients import ModelGradients, merge_layouts, sum_gradients
from torchdist.strategies.mirrored.overlap import Overlap
from torchdist.strategies.mirrored.rates import LearningRates, Rates
from torchdist.strategies.mirrored.sending import BucketQueue

# By their numbers: the layouts of each model's gradients, and each optimizer's learning rates.
_Report = tuple[dict[int, str], Rates]

_DROPPED = ""  # the layouts of a model that this rank has collected as garbage, and others perhaps not yet


class AllReduceSync:
    def __init__(
        self,
        team: Communicator,
        tracker: SliceTracker,
        seed_ranks: Callable[[], None],
        syncing: Callable[[], bool],
        soundness: Soundness,
    ) -> None:
        self._team, self._tracker, self._seed_ranks, self._syncing = team, tracker, seed_ranks, syncing
        self._models: dict[int, ModelGradients] = {}
        self._owners: dict[int, tuple[ModelGradients, int]] = {}  # by the parameter's id
        self.rates = LearningRates(soundness)
        self.buckets = BucketQueue(team.rank)
        self._ever_bucketed: set[int] = set()  # models' numbers; the same on every rank
        self._numbers = itertools.count()
        self._managed = False  # inside strategy.backward
        self._overlapping = False
        self._bare_task: int | None = None
        self._aside: dict[ModelGradients, list[Tensor | None]] | None = None
        self._loose: set[int] = set()  # ids of parameters that a loss used and no prepared model holds
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # since the last backward pass
        self._versions: int | None = None  # of the local gradients, as a pass inside no_sync left them
        self._suspicious = True  # some module, anywhere, has been given a parameter or a child
        self._registrations = [
            nn.modules.module.register_module_parameter_registration_hook(self._suspect),
            nn.modules.module.register_module_module_registration_hook(self._suspect),
        ]
        self._reported: _Report = {}, {}
        self._encoded = json.dumps(self._reported).encode()
        # A backward pass has run since the last meeting, even if it left no gradient here.
        self._pending = False

    def use_hook(self, model: nn.Module, hook: CommHook) -> None:
        for gradients in {self._owners[id(each)][0] for each in model.parameters() if not shard_of(each)}:
            gradients.use_hook(hook)

    def add(self, model: nn.Module) -> None:
        named = {
            name: parameter
            for name, parameter in model.named_parameters()
            if id(parameter) not in self._owners and not shard_of(parameter)
        }
        if not named:
            return
        number = next(self._numbers)
        gradients = self._models[number] = ModelGradients(model, named, self._on_gradient, self.buckets)
        self._owners.update(
            {id(parameter): (gradients, index) for index, parameter in enumerate(gradients.parameters)}
        )
        gradients.when_dropped(functools.partial(self._drop, number))

    def _drop(self, number: int) -> None:
        if (gradients := self._models.pop(number, None)) is not None:
            for parameter in gradients.parameters:
                del self._owners[id(parameter)]
            gradients.unhook()

    def _suspect(self, *_: object) -> None:
        self._suspicious = True

    def close(self) -> None:
        for registration in self._registrations:
            registration.remove()
        for number in list(self._models):
            self._drop(number)

    def owns(self, parameter: Tensor) -> bool:
        return id(parameter) in self._owners or shard_of(parameter) is not None

    def is_loose(self, parameter: Tensor) -> bool:
        return id(parameter) in self._loose

    def note_local_gradients(self) -> None:
        self._versions = self._version() if self._pending else None

    def _version(self) -> int:
        return sum(gradients.version() for gradients in list(self._models.values()))

    def undo_point(self) -> Callable[[], None]:
        """How to forget later backward tracker, once the gradients themselves have been put back."""
        by_model = [each.undo_point() for each in list(self._models.values())]
        state = {
            "_pending": self._pending,
            "_stepped": self._stepped.copy(),
            "_bare_task": None,
            "_versions": None,
        }

        def restore() -> None:
            vars(self).update(state)
            for each in by_model:
                each()

        return restore

    # During a backward pass

    def table_factor(self) -> float:
        """Tables sum the replicas' gradients, but a bare `loss.backward()` asks for their mean."""
        if self._managed:
            return 1.0
        self._note_bare_pass()
        return 1 / self._team.size

    def _on_gradient(self, gradients: ModelGradients, index: int, incoming: tuple[Tensor | None, ...]) -> Any:
        """Runs just before autograd adds to a parameter's `.grad`."""
        if not self._managed:
            return self._on_bare_gradient(gradients, incoming[0])
        if not gradients.arrivals:
            gradients.begin(self._team)
            if self._overlapping:
                gradients.overlap_reduction()
        gradients.arrivals.append(index)
        return None

    @contextlib.contextmanager
    def collecting(self, loss: Tensor, options: dict[str, Any]) -> Iterator[None]:
        """Around a weighted backward pass."""
        syncing, everyone = self._syncing(), list(self._models.values())
        may_overlap = syncing and not options.get("create_graph")
        graph = list(weighting.nodes(loss)) if may_overlap and self._ever_bucketed else []
        is_reentrant = any("Checkpoint" in type(node).__name__ for node in graph)
        self._overlapping = may_overlap and not is_reentrant
        for gradients in everyone:
            gradients.arrivals.clear()
            gradients.keep_hooked()
        if self._suspicious:
            leaves = (getattr(node, "variable", None) for node in weighting.nodes(loss))
            self._loose |= {
                id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter) and not self.owns(leaf)
            }
        if syncing:
            self.buckets.begin_pass(self._sending_early(graph) if may_overlap else [])
        self._managed = self._pending = True
        self._stepped.clear()
        try:
            yield
            self._managed = False
            self.buckets.end_pass()
            if self._suspicious:
                for gradients in everyone:
                    gradients.audit(self._owners)
                self._suspicious = False
            if syncing:
                self._synchronise("backward()")
        except BaseException as error:
            self._managed = False
            self._abandon_buckets(error)
            raise

    def _abandon_buckets(self, error: BaseException) -> None:
        if self.buckets.has_launched:
            self._team.fail("backward()", error)  # they would meet the wrong step's
        self.buckets.clear()
        for overlap in filter(None, (gradients.overlap for gradients in list(self._models.values()))):
            overlap.disarm()

    def _sending_early(self, graph: list[Node]) -> list[Overlap]:
        """The buckets that may leave during this pass. With several models, the ranks must agree on whose."""
        known = dict(self._models)
        numbers = [number for number, gradients in known.items() if gradients.overlap is not None]
        if len(self._ever_bucketed) > 1:
            by_gradients = {known[number]: number for number in numbers}
            owners = (self._owners.get(id(getattr(node, "variable", None))) for node in graph)
            reached = dict.fromkeys(
                by_gradients[each[0]] for each in owners if each and each[0] in by_gradients
            )
            chiefs, *others = self._team.gather_values(list(reached), "backward()")
            numbers = [number for number in chiefs if all(number in theirs for theirs in others)]
        return [overlap for number in numbers if (overlap := known[number].overlap) is not None]

    def _on_bare_gradient(self, gradients: ModelGradients, gradient: Tensor | None) -> Any:
        if self._aside is not None:
            if gradients not in self._aside:
                self._aside[gradients] = gradients.swap([None] * len(gradients.parameters))
            return None
        gradients.begin(self._team)
        self._note_bare_pass()
        return None if gradient is None else (gradient / self._team.size,)

    def _note_bare_pass(self) -> None:
        self._pending = True
        if ddp_reducer.current_pass() != self._bare_task:
            self._bare_task = ddp_reducer.current_pass()
            ddp_reducer.after_pass(self._after_bare_backward)

    def _after_bare_backward(self) -> None:
        self._bare_task = self._versions = None
        self._stepped.clear()
        self._seed_ranks()
        part = self._tracker.use("backward", None, weighs=False, trains=True) if self._team.size > 1 else None
        if part is not None and not part.is_even:
            self._tracker.warn_once(
                "bare",
                f"loss.backward() weighs all replicas alike, but their slices have {part.sizes[:16]} rows, "
                "so the gradient is not the global batch's. Use strategy.backward(loss).",
            )
        if self._syncing() and self._pending:
            self._synchronise("loss.backward()")

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Gradients computed inside are this rank's own affair, and are gone afterwards."""
        outer, self._aside = self._aside, {}
        try:
            yield
        finally:
            for gradients, kept in self._aside.items():
                gradients.swap(kept)
            self._aside = outer

    # The meeting

    def _report(self, layouts: dict[int, str]) -> bytes:
        # A hook may block until every rank has run it, so none may leave its own until the meeting.
        urgent = self.buckets.hooked()
        for number, gradients in list(self._models.items()):
            if (overlap := gradients.overlap) in urgent:
                gradients.begin(self._team)
            if gradients.partial and number not in layouts:
                layouts[number] = gradients.layouts()
                if overlap is not None and (overlap.armed or overlap in urgent):
                    overlap.fill(gradients.arrivals)  # afterwards, since it gives every member a gradient
        self.buckets.launch_full()
        rates = self.rates.report()
        if (layouts, rates) != self._reported:  # most steps repeat the last one's
            self._reported = dict(layouts), rates
            self._encoded = json.dumps(self._reported).encode()
        return self._encoded

    def _synchronise(self, signature: str) -> None:
        own_layouts: dict[int, str] = {}
        add_up = functools.partial(self._add_up, dict(self._models), own_layouts)
        try:
            while (outcome := self._team.transfer(signature, add_up, self._report(own_layouts))) is None:
                pass  # some rank had no gradient for a model, and now knows that it takes part
        except BaseException as error:
            self._abandon_buckets(error)
            raise
        plans, fault = outcome
        self._pending = False
        for gradients, layouts in plans:
            gradients.finish(layouts, self._team)
        if fault is not None:
            raise fault

    def _add_up(
        self,
        known: dict[int, ModelGradients],
        own_layouts: dict[int, str],
        transfers: Transfers,
        differing: list[Payload] | None,
    ) -> tuple[list[tuple[ModelGradients, str]], CollectiveError | None] | None:
        reports = [self._reported] if differing is None else list(map(decode_report, differing))
        numbers = sorted({number for layouts, _ in reports for number in layouts})
        if any(len(layouts) < len(numbers) for layouts, _ in reports):
            for number in numbers:
                if number in self._models:
                    known[number].begin(self._team)
                else:
                    own_layouts.setdefault(number, _DROPPED)
            return None
        plans = []
        for number in numbers:
            everyones = [layouts[number] for layouts, _ in reports]
            if _DROPPED not in everyones:
                plans.append((known[number], merge_layouts(everyones)))
            elif number in known:
                known[number].partial = False
        filled = [gradients.fill_buckets() for gradients, _ in plans]
        self.buckets.finish([overlap for overlap in filled if overlap is not None])
        for gradients, layouts in plans:
            gradients.add_up_the_rest(layouts, transfers)
        self._ever_bucketed.update(number for number in numbers if number in known and known[number].overlap)
        return plans, self.rates.compare([rates for _, rates in reports], transfers)

    # Before gradients are used

    def settle(self, parameters: Iterable[Tensor], stepping: Optimizer | None) -> bool:
        if self._aside:
            return False
        owned = []
        for parameter in parameters:
            if (owner := self._owners.get(id(parameter))) is not None:
                owned.append((parameter, *owner))
            elif self._team.size > 1 and not is_partial(parameter):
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
            self._synchronise("a step after no_sync()")
        # With no backward pass since its last step, whatever an optimizer finds was written by the loop.
        rewritten = stepping is not None and stepping in self._stepped
        if stepping is not None:
            self._stepped.add(stepping)
        assigned = [
            parameter
            for parameter, gradients, index in owned
            if parameter.grad is not None and (rewritten or not gradients.is_summed(index))
        ]
        if assigned:
            self._average(assigned)
            for parameter in assigned:
                gradients, index = self._owners[id(parameter)]
                gradients.note_summed(index)
        return unsynchronised or bool(assigned)

    def _own_weight(self) -> float:
        """Gradients that the loop assigned itself, from torch.autograd.grad say, are each slice's own."""
        part = self._tracker.use("step", None, weighs=True, trains=True) if self._team.size > 1 else None
        return 1 / self._team.size if part is None else part.share_among(self._team.size)

    def _weighted(self, parameter: Tensor, weight: float) -> Tensor:
        assert parameter.grad is not None
        gradient = parameter.grad.detach()
        return gradient * weight if weight else torch.zeros_like(gradient)

    def _average(self, parameters: list[Tensor]) -> None:
        weight = self._own_weight()
        for parameter in parameters:
            parameter.grad = self._weighted(parameter, weight)
        sum_gradients(parameters, self._team)


def decode_report(payload: Payload) -> _Report:
    layouts, rates = ({int(number): value for number, value in part.items()} for part in json.loads(payload))
    return layouts, rates
