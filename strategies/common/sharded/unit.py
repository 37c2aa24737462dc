"""One unit at work: gathered around each call of it, and its gradients reduced when its pass ends."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from torchdist import trees
from torchdist.collectives import process_group
from torchdist.collectives.control.families import UNIT
from torchdist.collectives.mesh import Mesh
from torchdist.eager import eager
from torchdist.strategies.common.gradients.ddp_reducer import current_pass
from torchdist.strategies.common.sharded.fsdp import Slot, State

_next_node: Callable[[], int] = vars(torch.autograd)["_get_sequence_nr"]  # it has no public name

# By some words of torch's own error.
_ADVICE = {
    "mixed torch.Tensor and DTensor": (
        "A sharded weight was used outside a call of its unit. Use it inside that module's forward, or make "
        "the module that uses it the unit, with prepare(shard_units=[...])."
    ),
    "RegisterPostBackwardFunction": (
        "A unit with sharded weights cannot change its input in place. Begin it with inplace=False, or with "
        "x = x + y in place of x += y."
    ),
}


class Passes(Protocol):
    """The backward pass that is running, as a unit needs it."""

    def enter(self, unit: "Unit") -> float:
        """Returns what the summed gradients are to be divided by."""

    def note_call(self, unit: "Unit", nodes: range) -> None:
        """With the sequence numbers of the autograd nodes that the call has made."""

    def note_reduction(self, unit: "Unit", slots: list[Slot]) -> None: ...


class Unit:
    """Outside a call, its modules always show the sharded parameters, even while it stays gathered."""

    def __init__(self, name: str, state: State, mesh: Mesh, device: torch.device, passes: Passes) -> None:
        self._mesh, self._passes, self._device = mesh, passes, device
        self.label = UNIT + (name or "of the model's remaining parameters")
        self.opener: object = None  # the module or method that is running, and has had it gathered
        self.is_in_backward = False
        self.is_pinned = False  # by a graph of gradients, which uses its weights outside any call
        self._is_lent = False  # a view of a weight has left the call, so its memory must stay
        self._first_node = self._borrowers = 0  # as the call began
        self.autocast: torch.dtype | None = None
        self._context, self._widens = contextlib.ExitStack(), False
        self.bind(state)

    def bind(self, state: State) -> None:
        """Take over from FSDP2's own hooks. It is done again each time that the ranks change."""
        self.state, self.slots, mesh = state, state.slots, self._mesh
        state.remove_hooks()
        if self.slots:
            shards, copies = state.ranks()
            if sorted(mesh.grad.members) != sorted(
                {one + other - mesh.step.rank for one in shards for other in copies}
            ):
                raise ValueError(
                    f"fully_shard was given a mesh of {len(shards) * len(copies)} ranks, but the batch is "
                    f'split over {mesh.grad.size}. Give it strategy.device_mesh["data"].'
                )
            self._calls = mesh.among(shards)
            self._copies = process_group.of(copies) if len(copies) > 1 else None
            state.route(self._gather, self._reduce, self._copies or process_group.of(copies))
            for method, around in (
                ("pre_backward", self._before_backward),
                ("post_backward", self._after_backward),
                ("reshard", self._reshard),
            ):
                state.intercept(method, around)

    def _gather(self, result: Tensor, own: Tensor) -> None:
        is_backward = current_pass() != -1
        self._calls.all_gather(
            result, own, f"{self.label} in the {'backward' if is_backward else 'forward'} pass"
        )

    def _reduce(self, result: Tensor, source: Tensor) -> None:
        self._calls.reduce_scatter(result, source, "sum", f"the sum of the gradients of {self.label}")

    def _reshard(self, plain: Callable[[], None]) -> None:
        if not (self.is_pinned or self._is_lent):
            plain()

    def _count_borrowers(self) -> int:
        return sum(slot.borrowers() for slot in self.slots)

    def show(self, is_whole: bool) -> None:
        for slot in self.slots if self.state.is_gathered else ():
            slot.show(is_whole)

    # The forward pass

    @eager
    def open(self, opener: object, args: Any, kwargs: Any) -> Any:
        """Returns the arguments to run it with."""
        if current_pass() == -1:
            self._check_untouched()
            self.state.release()  # it may have stayed gathered for a backward pass that never came
        try:
            args, kwargs = self.state.before_forward(args, kwargs)
        except BaseException:
            self.abandon()
            raise
        self.show(is_whole=True)
        self.opener, self._first_node = opener, _next_node()
        self._borrowers = 0 if torch.is_grad_enabled() else self._count_borrowers()
        for slot in self.slots:
            slot.watch()
        self._widens = self.autocast is not None and not torch.is_autocast_enabled(self._device.type)
        if self._widens:
            self._context.enter_context(torch.autocast(self._device.type, self.autocast))
        return args, kwargs

    def _check_untouched(self) -> None:
        if self._mesh.guest is not None:
            raise RuntimeError(
                "A joiner gets its sharded weights only in checkpointer.run(), so its set-up cannot call the "
                "model. Move that call into the function. The job goes on."
            )
        for slot in self.slots:
            if fault := slot.fault():
                raise RuntimeError(
                    f"{slot.name} was {fault} after its weights were sharded. Resize, convert or add to the "
                    "model before prepare, and change gradients after strategy.backward."
                )

    @eager
    def close(self, output: Any) -> Any:
        """Also after an exception, with no output."""
        self.opener = None
        self._context.close()
        if output is None and isinstance(error := sys.exc_info()[1], RuntimeError):
            for words, advice in _ADVICE.items():
                if words in str(error) and advice not in str(error):
                    error.args = (f"{error} {advice}",)
        if self.state.is_gathered and sum(slot.keep_edits() for slot in self.slots):
            self.state.await_edits()
        if self._widens:
            output = trees.map_tensors(
                lambda each: each.float() if each.dtype == self.autocast else each, output
            )
        if not self.is_in_backward:
            self._is_lent = not torch.is_grad_enabled() and self._count_borrowers() > self._borrowers
            output = trees.map_tensors(self._made_safe, output)
            if torch.is_grad_enabled() and self.slots:
                self._passes.note_call(self, range(self._first_node, _next_node()))
        output = self.state.after_forward(output)
        if not self.is_in_backward and current_pass() == -1:
            self.show(is_whole=False)
            if not (torch.is_grad_enabled() or self.is_pinned or self._is_lent):
                self.state.release()
        self._is_lent = False
        return output

    def _made_safe(self, output: Tensor) -> Tensor:
        """A copy, if it is part of a weight, whose memory is about to go, or cannot carry a hook.

        The backward pass finds the unit by a hook on each output. A view loses its hooks when it is changed
        in place, and a leaf keeps them for good.
        """
        may_be_weight = self._is_lent or output._base is not None or isinstance(output, torch.nn.Parameter)
        if torch.is_grad_enabled() and output.requires_grad:
            return output.clone() if may_be_weight or output.is_leaf else output
        if (may_be_weight or torch.is_grad_enabled()) and any(slot.is_in(output) for slot in self.slots):
            return output.clone()
        return output

    # The backward pass

    def _before_backward(self, plain: Callable[..., None], prefetches: bool, *unused: Any) -> None:
        self._passes.enter(self)
        self.is_in_backward, self.is_pinned = True, self.is_pinned or torch.is_grad_enabled()
        plain(prefetches and self._device.type != "cpu", *unused)  # a CPU would only do the same work sooner
        self.show(is_whole=True)

    def _after_backward(self, plain: Callable[..., None], *unused: Any) -> None:
        """Every rank sends every trained parameter's gradient, since its own graph may lack some."""
        trained = [slot for slot in self.slots if slot.sharded.requires_grad and slot.whole is not None]
        is_due = self.is_in_backward or any(slot.has_gradient for slot in trained)
        self.is_in_backward = False
        if not self.is_pinned:
            if is_due and trained:
                self.state.divide_by(self._passes.enter(self))
                self._passes.note_reduction(self, trained)
                dtype = (
                    None if self.state.has_one_dtype and self.autocast is None else trained[0].sharded.dtype
                )
                for slot in trained:
                    slot.hand_in(dtype)
            with self._naming_the_sum():
                plain()
        self.show(is_whole=False)
        self.state.rest()

    @contextlib.contextmanager
    def _naming_the_sum(self) -> Iterator[None]:
        """Or HSDP's copies could add up the gradients of different units of one size."""
        if self._copies is None:
            yield
            return
        self._copies.subject = f"the sum of the gradients of {self.label}"
        try:
            yield
        finally:
            self._copies.subject = None

    def abandon(self) -> None:
        self.opener, self.is_in_backward, self.is_pinned = None, False, False
        self._context.close()
        self.state.abandon()
