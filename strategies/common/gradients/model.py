"""One model's gradients, which are either global (the same on every replica) or local (yet to be summed)."""

import functools
import json
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.transfers import Transfers
from torchdist.raw import is_dtensor, local
from torchdist.strategies.common.gradients import ddp_reducer
from torchdist.strategies.common.gradients.comm_hooks import CommHook
from torchdist.strategies.common.gradients.overlap import Layout, Overlap, lay_out
from torchdist.strategies.common.gradients.sending import BucketQueue

# A gradient's layout is one character. A sparse one's is its number of sparse dimensions.
# They sort in this order, so the greatest among the ranks' is the layout of their sum.
NONE, DENSE = "-", "d"


def _layout(gradient: Tensor | None) -> str:
    return NONE if gradient is None else str(gradient.sparse_dim()) if gradient.is_sparse else DENSE


def merge_layouts(reports: list[str]) -> str:
    return reports[0] if len(reports) == 1 else "".join(map(max, zip(*reports, strict=True)))


def _dense_gradient(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    if gradient is None or gradient.is_sparse:
        gradient = parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
    return local(gradient)


def _sum_sparse(parameter: Tensor, sparse_dims: int, comm: Communicator) -> None:
    if parameter.grad is None:
        indices = torch.empty((sparse_dims, 0), dtype=torch.int64, device=parameter.device)
        values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
    else:
        mine = parameter.grad.detach().coalesce()
        indices, values = mine.indices(), mine.values()
    indices, values = (comm.all_gather(part, "backward's sparse gradient")[0] for part in (indices.T, values))
    parameter.grad = torch.sparse_coo_tensor(
        indices.T, values, parameter.shape, check_invariants=False
    ).coalesce()


def sum_gradients(parameters: Sequence[Tensor], comm: Communicator) -> None:
    """For parameters that have a gradient of the same layout on every rank."""
    layouts = [_layout(parameter.grad) for parameter in parameters]
    dense = [
        _dense_gradient(parameter)
        for parameter, layout in zip(parameters, layouts, strict=True)
        if layout == DENSE
    ]
    checksum = zlib.crc32(json.dumps([layouts, [parameter.shape for parameter in parameters]]).encode())
    signature = f"a step with {len(parameters)} assigned gradients (checksum {checksum})"
    comm.transfer(signature, lambda transfers, _: transfers.all_reduce(dense))
    for parameter, layout in zip(parameters, layouts, strict=True):
        if layout != DENSE:
            _sum_sparse(parameter, int(layout), comm)


class ModelGradients:
    """Hooks one model's parameters, keeps its buckets, and knows which of its gradients have been summed."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[Tensor],
        on_gradient: Callable[..., Any],
        queue: BucketQueue,
    ) -> None:
        self.hook: CommHook | None = None
        self._queue = queue
        self.parameters = list(parameters)
        self.partial = False  # whether the gradients are local
        self.arrivals: list[int] = []  # in the backward pass that is running, or ran last
        self.model, self._on_gradient = weakref.ref(model), on_gradient
        self._summed: list[weakref.ref[Tensor] | None] = [None] * len(parameters)
        self._overlap: Overlap | None = None
        self._reentrant = False  # some gradient has arrived twice in one pass, which the Reducer refuses
        sparse = {
            id(module.weight)
            for module in model.modules()
            if getattr(module, "sparse", False) is True and hasattr(module, "weight")
        }
        self._unbucketed = {
            index
            for index, parameter in enumerate(self.parameters)
            if id(parameter) in sparse or parameter.is_complex() or is_dtensor(parameter)
        }
        self._never_bucketed = frozenset(self._unbucketed)
        self._split = list(filter(is_dtensor, self.parameters))
        self._hooks: list[tuple[Any, Any]] = []
        self._storages: list[weakref.ref[Any]] = []
        self._rehook()

    def when_dropped(self, callback: Callable[[], None]) -> None:
        """Call it once every module that holds one of the parameters is gone."""
        model = self.model()
        assert model is not None
        holders = [
            module for module in model.modules() if next(module.parameters(recurse=False), None) is not None
        ]
        alive = set(map(id, holders))

        def count_down(holder: int) -> None:
            alive.discard(holder)
            if not alive:
                callback()

        for holder in holders:
            weakref.finalize(holder, count_down, id(holder)).atexit = False

    def keep_hooked(self) -> None:
        """Converting a parameter, even there and back, gives it a new storage and drops its hooks."""
        for parameter, storage in zip(self.parameters, self._storages, strict=True):
            if parameter.untyped_storage() is not storage():
                if self.resized():
                    raise RuntimeError(
                        "A parameter was resized after prepare, as by resize_token_embeddings. Resize it "
                        "before that, or call strategy.prepare again before the next forward pass."
                    )
                self._rehook()
                return

    def resized(self) -> bool:
        return any(each.shape != shape for each, shape in zip(self.parameters, self._shapes, strict=True))

    def follow_resizing(self) -> None:
        """autograd's node for a parameter remembers its shape, for as long as a hook or a bucket holds it."""
        if self.resized():
            self.unhook()
            self._rehook()

    def _rehook(self) -> None:
        """Frozen parameters are hooked too, so that nothing needs doing when they are unfrozen."""
        old, self._hooks = self._hooks, []
        for _, handle in old:
            handle.remove()
        for index, parameter in enumerate(self.parameters):
            if parameter.is_floating_point() or parameter.is_complex():
                node = ddp_reducer.accumulator(parameter)
                self._hooks.append(
                    (node, node.register_prehook(functools.partial(self._on_gradient, self, index)))
                )
        self._shapes: list[torch.Size] = [parameter.shape for parameter in self.parameters]
        self._storages = [weakref.ref(parameter.untyped_storage()) for parameter in self.parameters]
        if self._overlap is not None and [node for node, _ in old] != [node for node, _ in self._hooks]:
            summed = [index for index in range(len(self.parameters)) if self.is_summed(index)]
            self._overlap.rehook()  # which moves the gradients into its new buckets
            for index in summed:
                self.note_summed(index)

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop()[1].remove()
        self._close_overlap()

    def _close_overlap(self) -> None:
        if self._overlap is not None:
            self._overlap.close()
            self._overlap = None

    def forget(self) -> None:
        """All that passes have left or shown."""
        self._close_overlap()
        self.swap([None] * len(self.parameters))
        self.partial = self._reentrant = False
        self._unbucketed = set(self._never_bucketed)

    def version(self) -> int:
        """Grows when a local gradient is changed in place."""
        gradients = [parameter.grad for parameter in self.parameters if self.partial]
        return sum(gradient._version for gradient in gradients if gradient is not None)

    def swap(self, gradients: list[Tensor | None]) -> list[Tensor | None]:
        before = [parameter.grad for parameter in self.parameters]
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        return before

    def undo_point(self) -> Callable[[], None]:
        before = self.partial, list(self._summed)

        def restore() -> None:
            self.partial, self._summed = before

        return restore

    def is_summed(self, index: int) -> bool:
        gradient, known = self.parameters[index].grad, self._summed[index]
        return gradient is None or (known is not None and known() is gradient)

    def note_summed(self, index: int) -> None:
        gradient = self.parameters[index].grad
        self._summed[index] = None if gradient is None else weakref.ref(gradient)

    def begin(self, comm: Communicator) -> bool:
        """Make global gradients local again: the chief keeps them. True if there were any from before."""
        if self.partial:
            return True
        self.partial, had_any = True, False
        for index, parameter in enumerate(self.parameters):
            if parameter.grad is None:
                continue
            had_any = True
            if not self.is_summed(index):
                parameter.grad = parameter.grad.detach() / comm.size  # assigned by the loop: take the mean
            elif comm.rank != 0:
                parameter.grad = None
        return had_any

    def complete_split(self) -> None:
        """The ranks of a replica may each have a part of a split layer's gradient, as of a norm's weight."""
        parameter: Any
        for parameter in self._split:
            if parameter.grad is not None and parameter.grad.placements != parameter.placements:
                parameter.grad = parameter.grad.detach().redistribute(placements=parameter.placements)

    def layouts(self) -> str:
        return "".join([_layout(parameter.grad) for parameter in self.parameters])

    @property
    def overlap(self) -> Overlap | None:
        """None until a pass has shown which gradients there are, and again after a reset."""
        return None if self._overlap is None or self._overlap.channel.closed else self._overlap

    def can_overlap(self) -> bool:
        return self.overlap is not None and not self._reentrant

    def overlap_reduction(self) -> None:
        if self._overlap is not None and self.can_overlap():
            self._overlap.arm()

    # Inside the call that ends the pass, where `layouts` is the same on every rank

    def fill_buckets(self) -> Overlap | None:
        self._reentrant |= len(set(self.arrivals)) < len(self.arrivals)
        if self.overlap is not None:
            self.overlap.fill(self.arrivals)
        return self.overlap

    def add_up_the_rest(self, layouts: str, transfers: Transfers) -> None:
        """Once the buckets are summed: the dense gradients that were in none, which the next pass's hold."""
        self._unbucketed.update(index for index, layout in enumerate(layouts) if layout not in (NONE, DENSE))
        dense = {index for index, layout in enumerate(layouts) if layout == DENSE}
        if self.hook is not None:
            self._extend_buckets(dense - self._unbucketed, transfers)
        done = set(() if self.overlap is None else self.overlap.members)
        for index in done:
            if layouts[index] == NONE:
                self.parameters[index].grad = None  # unused everywhere, so the optimizer must skip it
        transfers.all_reduce([_dense_gradient(self.parameters[index]) for index in sorted(dense - done)])
        if self.hook is None and transfers.has_channel(self.parameters[0].device):
            wanted = (dense | done) - self._unbucketed
            if wanted != done:
                self._replace_buckets([], wanted, transfers)

    def _extend_buckets(self, wanted: set[int], transfers: Transfers) -> None:
        """A hook must see every gradient, and its state goes by the buckets' numbers, so those stay."""
        kept = [] if self._overlap is None else self._overlap.layout
        summed = 0 if self.overlap is None else len(kept)
        new = wanted.difference(*kept)
        if new or summed < len(kept):
            self._replace_buckets(kept, new, transfers)
            assert self._overlap is not None
            self._overlap.fill(())
            self._queue.finish_from(self._overlap, summed)

    def _replace_buckets(self, kept: Layout, others: set[int], transfers: Transfers) -> None:
        layout = kept + lay_out(self.parameters, self._chiefs_order(others, transfers), self.hook)
        self._close_overlap()
        if layout:
            self._overlap = Overlap(self.parameters, layout, self.hook, transfers, self._queue.launch_full)

    def use_hook(self, hook: CommHook) -> None:
        self.hook = hook
        self._close_overlap()

    def _chiefs_order(self, indices: set[int], transfers: Transfers) -> list[int]:
        """Buckets fill soonest when laid out in the order in which the gradients arrive."""
        places = {index: place for place, index in enumerate(self.arrivals)}
        order = sorted(indices, key=lambda index: (places.get(index, len(self.arrivals)), -index))
        shared = torch.tensor(order, dtype=torch.int64, device="cpu")
        transfers.broadcast([shared])
        return shared.tolist()

    def finish(self, layouts: str, comm: Communicator) -> None:
        for index, layout in enumerate(layouts):
            if layout not in (NONE, DENSE):
                _sum_sparse(self.parameters[index], int(layout), comm)
            self.note_summed(index)
        self.partial = False
