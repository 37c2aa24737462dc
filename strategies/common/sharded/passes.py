"""The backward passes of all sharded models: ending each, and agreeing on which parameters had gradients."""

import bisect
import itertools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torchdist import trees
from torchdist.memory import graphs
from torchdist.strategies.common.gradients import ddp_reducer
from torchdist.strategies.common.gradients.all_reduce import AllReduceSync
from torchdist.strategies.common.sharded import superseded
from torchdist.strategies.common.sharded.fsdp import Slot
from torchdist.strategies.common.sharded.unit import Unit

_REMEMBERED_CALLS = 1 << 14  # of units, whose graphs may still be differentiated


class ShardedPasses:
    """FSDP2 sums these gradients unit by unit. The call that ends the pass carries the rest of the news."""

    def __init__(self, gradients: AllReduceSync) -> None:
        self._gradients = gradients
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._owners = weakref.WeakValueDictionary[int, Unit]()  # by parameter's id
        self._places: dict[int, int] = {}  # by parameter's id: a number that is the same on every rank
        self._entered: dict[object, Unit] = {}  # one unit of each tree that this pass has reached
        self._zeros: dict[int, Tensor] = {}  # parameters that had no gradient, and have been sent only zeros
        self._calls: deque[tuple[range, weakref.ref[Unit]]] = deque(maxlen=_REMEMBERED_CALLS)
        self._hooks: list[RemovableHandle] = []
        self._is_bare = self._has_gradients = False
        gradients.listeners.append(self._hear)

    def add(self, unit: Unit) -> None:
        self._units[next(self._numbers)] = unit
        for slot in unit.slots:
            self._owners[id(slot.sharded)], self._places[id(slot.sharded)] = unit, next(self._numbers)

    def owns(self, parameter: Tensor) -> bool:
        return id(parameter) in self._owners

    def unit_of(self, parameter: Tensor) -> Unit | None:
        return self._owners.get(id(parameter))

    @property
    def is_under_way(self) -> bool:
        return bool(self._entered)

    def note_call(self, unit: Unit, nodes: range) -> None:
        self._calls.append((nodes, weakref.ref(unit)))

    def _hook_first_nodes(self, loss: Tensor) -> None:
        """A gradient may enter a unit past its outputs, as that of a loss which it has stored does.

        Autograd runs later nodes first, so the last one that a call made is the first to need its weights.
        """
        nodes = {node._sequence_nr(): node for node in graphs.walk([loss.grad_fn])}
        numbers = sorted(nodes)
        for made, reference in reversed(self._calls):
            if not (place := bisect.bisect_left(numbers, made.stop)):
                break
            if numbers[place - 1] in made and (unit := reference()) is not None:
                self._hooks.append(nodes[numbers[place - 1]].register_prehook(unit.state.before_backward))

    def begin(self, loss: Tensor, options: dict[str, Any]) -> None:
        inputs = options.get("inputs")
        if any(self.owns(superseded.current(each)) for each in trees.tensors(inputs)):
            raise ValueError(
                "backward(inputs=) cannot name sharded weights. Leave it out, and freeze the others with "
                "requires_grad_(False)."
            )
        self._hook_first_nodes(loss)
        for unit in list(self._units.values()):  # a method that runs the pass itself has not returned yet
            if unit.opener is not None and ddp_reducer.current_pass() == -1:
                unit.close(None)
                unit.is_in_backward = True
                unit.show(is_whole=True)
                self._entered.setdefault(unit.state.tree, unit)

    def enter(self, unit: Unit) -> float:
        if not self._entered and not self._gradients.is_managed:
            self._is_bare, self._has_gradients = True, False
            ddp_reducer.after_pass(self._after_bare_pass)
        self._entered.setdefault(unit.state.tree, unit)
        return float(self._gradients.comm.size) if self._is_bare else 1.0

    def note_reduction(self, unit: Unit, slots: list[Slot]) -> None:
        for slot in slots:
            if slot.has_gradient:
                self._has_gradients = True
                self._zeros.pop(self._places[id(slot.sharded)], None)
            elif slot.sharded.grad is None:
                self._zeros[self._places[id(slot.sharded)]] = slot.sharded

    def finish(self, creates_graph: bool = False) -> None:
        """Once autograd is done, and before the call that ends the pass."""
        self._remove_hooks()
        for unit in list(self._units.values()):
            if unit.is_pinned and not creates_graph:
                unit.is_pinned, unit.is_in_backward = False, True
                self._entered.setdefault(unit.state.tree, unit)
        for unit in list(self._entered.values()):
            unit.state.finish_tree()
        self._entered, self._is_bare = {}, False
        if self._zeros:
            self._gradients.notes["unused"] = sorted(self._zeros)
        if creates_graph and any(
            slot.has_gradient for unit in list(self._units.values()) for slot in unit.slots
        ):
            self.abandon()
            raise RuntimeError(
                "With sharded weights .grad cannot have a graph. Leave out backward(create_graph=True); "
                "torch.autograd.grad of the inputs, as in a gradient penalty, works."
            )

    def _after_bare_pass(self) -> None:
        if not self._entered:  # the replicated parameters' hooks have ended it already
            return
        try:
            self.finish(creates_graph=self._is_pinning())
            had_any = self._has_gradients or self._gradients.is_pending
            if self._gradients.comm.agree("loss.backward()", had_any):
                self._gradients.after_bare_backward(is_pending=True)
            else:  # as in torch.autograd.grad of the inputs
                self._hear([self._gradients.notes], list)
                self._gradients.notes.pop("unused", None)
        except BaseException:
            self.abandon()
            raise

    def _is_pinning(self) -> bool:
        return torch.is_grad_enabled() and any(unit.is_pinned for unit in list(self._units.values()))

    def _hear(self, notes: list[dict[str, Any]], _: Callable[[], list[Tensor]]) -> None:
        """The optimizer must skip a parameter that no rank has used."""
        for place in set(self._zeros).intersection(*(each.get("unused", ()) for each in notes)):
            self._zeros[place].grad = None
        self._zeros, self._has_gradients = {}, False

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def abandon(self) -> None:
        self._remove_hooks()
        self._entered, self._zeros, self._is_bare, self._has_gradients = {}, {}, False, False
        for unit in list(self._units.values()):
            unit.abandon()
