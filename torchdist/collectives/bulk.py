"""Transfers of a whole model's tensors, in place, inside one call.

Large tensors travel as they are. Small ones are packed, since each transfer has a fixed cost.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchdist.collectives.operations import as_bytes, split_into
from torchdist.collectives.transports.selection import Transports

_LARGE_BYTES = 256 << 10
_PACK_BYTES = 4 << 20


def _packs(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Indices of the tensors that travel together; the same on every member."""
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        size = tensor.nbytes
        if size >= _LARGE_BYTES:
            yield [index]
        elif size:
            kind = tensor.dtype, tensor.device
            pack, filled = filling.pop(kind, ([], 0))
            pack.append(index)
            if filled + size >= _PACK_BYTES:
                yield pack
            else:
                filling[kind] = pack, filled + size
    for pack, _ in filling.values():
        yield pack


def sum_in_place(tensors: Sequence[Tensor], transports: Transports) -> None:
    if transports.size == 1:
        return
    for pack in _packs(tensors):
        members = [
            tensors[index].detach() if tensors[index].requires_grad else tensors[index] for index in pack
        ]
        parts = [tensor.ravel() for tensor in members]  # views, where the layout allows
        flat = parts[0] if len(parts) == 1 else torch.cat(parts)
        transports.to(flat.device).all_reduce(flat, flat, "sum")
        if len(parts) > 1:
            split_into(flat, parts)
        for tensor, part in zip(members, parts, strict=True):
            if not tensor.is_contiguous():
                tensor.copy_(part.view_as(tensor))


def share_in_place(
    tensors: Sequence[Tensor], shares: Sequence[Sequence[int]], transports: Transports
) -> None:
    """Complete each tensor, of which member `r` holds the next `shares[i][r]` elements in logical order."""
    if transports.size == 1:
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
            transports.to(wholes[0].device).all_gather(pieces)
            for member, parts in enumerate(by_member):
                if len(parts) > 1 and member != transports.rank:
                    split_into(pieces[member], parts)
            for index, whole in zip(pack, wholes, strict=True):
                if whole is not tensors[index]:
                    tensors[index].copy_(whole)
