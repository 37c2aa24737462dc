"""Transfers of a whole model's tensors, in place, inside one call.

Large tensors travel as they are. Small ones are packed, since each transfer has a fixed cost.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchdist.collectives.transports.backend import Backend, reduces_natively
from torchdist.collectives.transports.hierarchy import Hierarchy
from torchdist.collectives.transports.selection import Transports
from torchdist.raw import as_bytes, split_into

_LARGE_BYTES = 256 << 10
_PACK_BYTES = 4 << 20


def plan_buckets(
    tensors: Sequence[Tensor], order: Iterable[int], limit: int, first_limit: int | None = None
) -> list[list[int]]:
    """Groups these indices by dtype and device. A bucket is closed once it has `limit` bytes or more."""
    full: list[list[int]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
    for index in order:
        tensor = tensors[index]
        bucket, size = filling.pop(kind := (tensor.dtype, tensor.device), ([], 0))
        bucket.append(index)
        if size + tensor.nbytes >= (limit if full or first_limit is None else first_limit):
            full.append(bucket)
        else:
            filling[kind] = bucket, size + tensor.nbytes
    return full + [bucket for bucket, _ in filling.values()]


def _packs(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Indices of the tensors that travel together; the same on every member."""
    large, small = [], []
    for index, tensor in enumerate(tensors):
        if tensor.nbytes >= _LARGE_BYTES:
            large.append([index])
        elif tensor.nbytes:
            small.append(index)
    return large + plan_buckets(tensors, small, _PACK_BYTES)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _flatten(pack: list[Tensor]) -> Tensor:
    """A view, if it is one contiguous tensor."""
    return pack[0].ravel() if len(pack) == 1 else torch.cat([tensor.ravel() for tensor in pack])


def _unflatten(flat: Tensor, pack: list[Tensor]) -> None:
    if not all(tensor.is_contiguous() for tensor in pack):
        for tensor, part in zip(pack, flat.split([tensor.numel() for tensor in pack]), strict=True):
            tensor.copy_(part.view_as(tensor))
    elif len(pack) > 1:
        split_into(flat, [tensor.ravel() for tensor in pack])


class Transfers:
    """What the ranks may do inside `Communicator.transfer`. All must make the same transfers, in order."""

    def __init__(self, transports: Transports) -> None:
        self._transports, self.rank, self.size = transports, transports.rank, transports.size

    def channel(self, device: torch.device) -> Backend:
        """A second connection, whose transfers start outside any call and so overlap with computing."""
        return self._transports.backend("background", device)

    def has_channel(self, device: torch.device) -> bool:
        """False where shared memory carries this device's tensors, since the CPU itself then moves them."""
        return self._transports.is_backend(device)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sum each tensor over the ranks."""
        if self.size == 1:
            return
        packs = [[_plain(tensors[index]) for index in pack] for pack in _packs(tensors)]
        transport = self._transports.to(packs[0][0].device) if packs else None
        if isinstance(transport, Hierarchy) and all(
            pack[0].is_cpu and reduces_natively(pack[0], "sum") for pack in packs
        ):
            for pack, flat in zip(packs, transport.sum_each(map(_flatten, packs)), strict=True):
                _unflatten(flat, pack)
            return
        for pack in packs:
            flat = _flatten(pack)
            self._transports.to(flat.device).all_reduce(flat, flat, "sum")
            _unflatten(flat, pack)

    def all_gather(self, tensors: Sequence[Tensor], shares: Sequence[Sequence[int]]) -> None:
        """Complete each tensor, of which rank `r` holds the next `shares[i][r]` elements, row-major."""
        if self.size == 1:
            return
        with torch.no_grad():
            for pack in _packs(tensors):
                wholes = [tensors[index].contiguous() for index in pack]
                cut = [
                    as_bytes(whole).split([count * whole.element_size() for count in shares[index]])
                    for index, whole in zip(pack, wholes, strict=True)
                ]
                by_member = list(zip(*cut, strict=True))
                pieces = [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in by_member]
                self._transports.to(wholes[0].device).all_gather(pieces)
                for member, parts in enumerate(by_member):
                    if len(parts) > 1 and member != self.rank:
                        split_into(pieces[member], parts)
                for index, whole in zip(pack, wholes, strict=True):
                    if whole is not tensors[index]:
                        tensors[index].copy_(whole)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """From rank 0."""
        self.all_gather(tensors, [[tensor.numel()] + [0] * (self.size - 1) for tensor in tensors])
