"""Finds the storage behind each live block, and whether it is safe to move.

It is safe only if every reference that torch counts, to the storage and to each tensor on it, can be traced
to Python or to autograd. Any other holder, such as a DLPack capsule or a collective, may have its address.
"""

import collections
import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torchdist.memory import allocator, graphs, pinning
from torchdist.memory.heap import Heap

_HELD_ELSEWHERE = "held outside Python, as by DLPack, DDP, a collective or a running operation"
_CAPTURED = "perhaps read by a live CUDA graph"


class Census(NamedTuple):
    """Which live blocks can be moved, and why the others cannot."""

    movable: dict[int, UntypedStorage]  # by address
    fixed: dict[str, int]  # the other live bytes, by the reason


def all_objects() -> list[Any]:
    gc.unfreeze()  # or what `gc.freeze` has set aside would be missed
    return gc.get_objects()


@functools.cache
def _saved_slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved_by(node: Any) -> Iterator[Tensor]:
    """Without unpacking them, which would run hooks and repeat checkpointed layers."""
    for name in _saved_slots(node.__class__):
        with contextlib.suppress(RuntimeError):  # freed by a backward pass
            slot = getattr(node, name)
            for saved in slot if isinstance(slot, tuple) else [slot]:
                if getattr(saved, "unpack_hook", None) is None and isinstance(
                    data := getattr(saved, "data", None), Tensor
                ):
                    yield data


def _is_captured(graph: Any) -> bool:
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


class _Search:
    """Finds every tensor that Python or autograd holds, and counts the references to it."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.references = collections.Counter[int]()  # to each tensor, besides its Python object's
        self.storages: list[UntypedStorage] = []
        self.has_graphs = False
        self._unvisited: list[Tensor] = []
        self._nodes: set[Any] = set()
        for held in all_objects():
            kind = type(held)  # isinstance would wake proxies
            if issubclass(kind, Tensor):
                self._add(held)
            elif kind is UntypedStorage:
                self.storages.append(held)
            elif issubclass(kind, torch.cuda.CUDAGraph):
                self.has_graphs |= _is_captured(held)
        while self._unvisited:
            self._visit(self._unvisited.pop())

    def _add(self, tensor: Tensor) -> None:
        if id(tensor) not in self.tensors:
            self.tensors[id(tensor)] = tensor
            self._unvisited.append(tensor)

    def _refer(self, tensor: Tensor | None) -> None:
        if tensor is not None:
            self.references[id(tensor)] += 1
            self._add(tensor)

    def _visit(self, tensor: Tensor) -> None:
        with contextlib.suppress(Exception):  # a tensor that cannot be looked into is left where it is
            self._refer(tensor._base)
            if tensor.is_leaf or tensor.retains_grad:
                self._refer(tensor.grad)
            is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
            if tensor.requires_grad and is_plain and not tensor.is_inference():
                # A leaf's node is made if need be, so that it counts the same whether or not it existed.
                self._walk(tensor.grad_fn or torch.autograd.graph.get_gradient_edge(tensor).node)

    def _walk(self, root: Any) -> None:
        for node in graphs.walk([root], self._nodes):
            if node.name() == "torch::autograd::AccumulateGrad":
                self._refer(node.variable)
            for saved in _saved_by(node):
                self._refer(saved)


def _storage_of(tensor: Tensor) -> UntypedStorage | None:
    try:
        is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and (
            tensor.is_cuda or tensor.is_cpu
        )
        storage = tensor.untyped_storage() if is_plain else None
        return storage if storage is not None and storage.data_ptr() else None
    except RuntimeError:  # sparse, or some transform's wrapper
        return None


def take(heap: Heap) -> Census:
    live = {block.address: block.size for block in heap.blocks() if block.needs}
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
        search = _Search()
        on_storage: dict[UntypedStorage, list[Tensor]] = {}
        for storage in search.storages:
            with contextlib.suppress(RuntimeError):
                if storage.device.type in ("cuda", "cpu") and storage.data_ptr() in live:
                    on_storage[storage] = []
        for tensor in search.tensors.values():
            if (owner := _storage_of(tensor)) is not None and owner.data_ptr() in live:
                on_storage.setdefault(owner, []).append(tensor)
        verdicts: dict[int, str | UntypedStorage] = {}
        for storage, tensors in on_storage.items():
            is_traced = allocator.holders(storage) == len(tensors) and all(
                allocator.references(tensor) == 1 + search.references[id(tensor)] for tensor in tensors
            )
            verdict = (
                pinning.reasons.get(storage)
                or (
                    not allocator.is_plainly_owned(storage)
                    and "shared with NumPy, another library or another process"
                )
                or (not is_traced and _HELD_ELSEWHERE)
                or (search.has_graphs and _CAPTURED)
                or storage
            )
            if not isinstance(verdicts.get(storage.data_ptr()), str):
                verdicts[storage.data_ptr()] = verdict
    census = Census({}, collections.Counter())
    for segment in heap.segments:
        for block in (block for block in segment.blocks if block.needs):
            found = (
                "in a private pool"
                if segment.pool.is_private
                else verdicts.get(block.address, _HELD_ELSEWHERE)
            )
            if isinstance(found, str):
                census.fixed[found] += block.size
            else:
                census.movable[block.address] = found
    return census
