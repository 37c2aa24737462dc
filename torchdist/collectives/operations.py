"""The collective operations on tensors, whatever the transport.

Small tensors on the CPU travel inside the message that announces the call, so they need no transfer.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from torchdist.collectives.buffers import fresh
from torchdist.collectives.calls import Operation
from torchdist.collectives.matching import Payload
from torchdist.collectives.transports.backend import reduces_natively
from torchdist.collectives.transports.base import combine
from torchdist.collectives.transports.gloo import Gloo
from torchdist.collectives.transports.nccl import Nccl
from torchdist.collectives.transports.selection import Transports
from torchdist.raw import as_bytes, dense, dtype_name

REDUCE_OPS = ("sum", "mean", "min", "max", "prod")
INLINE_BYTES = 32 << 10  # for all members together

FEW_MEMBERS = 8  # up to which an all-to-all's sizes go to all with the call, which saves a transfer

_COUNTS = struct.Struct("<qq")
_NUMBER = struct.Struct("<d??")  # a number, whether it is in a tensor instead, and a flag


@functools.lru_cache(maxsize=1024)
def _describe(dtype: torch.dtype, shape: torch.Size, device: torch.device, any_rows: bool) -> str:
    sizes = [str(size) for size in shape]
    if any_rows and sizes:
        sizes[0] = "*"
    return f"{dtype_name(dtype)}[{', '.join(sizes)}]{'' if device.type == 'cpu' else ' on ' + device.type}"


def describe(tensor: Tensor, any_rows: bool = False) -> str:
    return _describe(tensor.dtype, tensor.shape, tensor.device, any_rows)


def _inline(tensor: Tensor, size: int) -> bytes:
    small = tensor.is_cpu and 0 < tensor.nbytes * size <= INLINE_BYTES
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if small else b""


@functools.cache
def _check_op(dtype: torch.dtype, op: str) -> None:
    if op not in REDUCE_OPS:
        raise ValueError(f"Unknown op {op!r}. Use one of: {', '.join(REDUCE_OPS)}.")
    if op == "mean" and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"op='mean' cannot give {dtype}. Convert the tensor to float, or use 'sum'.")
    storage_only = dtype in (torch.uint16, torch.uint32, torch.uint64) or (
        dtype.is_floating_point and dtype.itemsize == 1
    )
    if storage_only or (op in ("min", "max") and dtype.is_complex):
        raise TypeError(f"torch has no {op!r} for {dtype}. Convert the tensor to another dtype first.")


def _can_fill(out: Tensor, source: Tensor) -> bool:
    apart = out.untyped_storage().data_ptr() != source.untyped_storage().data_ptr()
    return apart and out.is_contiguous() and not (out.is_conj() or out.is_neg() or out.requires_grad)


def all_reduce(
    tensor: Tensor, op: str, size: int, out: Tensor | None = None, name: str = "all_reduce"
) -> Operation:
    """`out` is used only where a failure cannot harm the input or leave a write pending."""
    _check_op(tensor.dtype, op)
    source, combining = dense(tensor), "sum" if op == "mean" else op

    def run(payloads: list[Payload], transports: Transports) -> Tensor:
        if payloads[0]:
            result = combine(
                [torch.frombuffer(payload, dtype=source.dtype) for payload in payloads], combining
            )
            result = result if source.dim() == 1 else result.view(source.shape)
        else:
            transport = transports.to(source.device) if source.numel() else None
            is_plain = source.is_cpu and reduces_natively(source, combining)
            gloo = transport if is_plain and isinstance(transport, Gloo) else None
            is_safe = gloo is not None or transports.is_direct(source.device)
            result = (
                out if out is not None and is_safe and _can_fill(out, tensor) else fresh(source, source.shape)
            )
            if gloo is not None:
                gloo.all_reduce_copy(source.view(-1), result.view(-1), combining, result is out)
            elif transport is not None:
                transport.all_reduce(source.view(-1), result.view(-1), combining)
        return result.div_(size) if op == "mean" else result

    return Operation(f"{name}({describe(source)}, op={op})", _inline(source, size), run)


def _collect(source: Tensor, rows: list[int], inlined: list[Payload], transports: Transports) -> Tensor:
    """Every member's rows, end to end. `source` is this member's, if it has any."""
    result = fresh(source, (sum(rows), *source.shape[1:]))
    row_bytes = math.prod(source.shape[1:]) * source.element_size()
    if all(data or not count * row_bytes for data, count in zip(inlined, rows, strict=True)):
        if result.numel():
            ctypes.memmove(result.data_ptr(), b"".join(inlined), result.nbytes)
        return result
    pieces = list(as_bytes(result).split([count * row_bytes for count in rows]))
    if rows[transports.rank]:
        pieces[transports.rank].copy_(as_bytes(source))
    transports.to(source.device).all_gather(pieces)
    return result


def all_gather(tensor: Tensor, size: int, name: str = "all_gather", note: int | None = None) -> Operation:
    """Its result is the concatenation, and each member's `note`, or else its number of rows."""
    source = dense(tensor) if tensor.dim() else dense(tensor).view(1)

    def run(payloads: list[Payload], transports: Transports) -> tuple[Tensor, list[int]]:
        rows, notes = map(list, zip(*map(_COUNTS.unpack_from, payloads), strict=True))
        return (_collect(source, rows, [payload[_COUNTS.size :] for payload in payloads], transports), notes)

    payload = _COUNTS.pack(len(source), len(source) if note is None else note) + _inline(source, size)
    return Operation(f"{name}({describe(tensor, any_rows=True)})", payload, run)


def all_gather_number(number: float | Tensor, flag: bool, device: torch.device, name: str) -> Operation:
    """The device is involved only if some member's number is a tensor."""

    def run(payloads: list[Payload], transports: Transports) -> tuple[list[float] | Tensor, list[bool]]:
        on_host, are_tensors, flags = map(list, zip(*map(_NUMBER.unpack, payloads), strict=True))
        if not any(are_tensors):
            return on_host, flags
        everyones = torch.empty(transports.size, dtype=torch.float64, device=device)
        own = everyones[transports.rank]
        _ = own.copy_(number) if isinstance(number, Tensor) else own.fill_(number)
        transports.to(device).all_gather(list(as_bytes(everyones).view(transports.size, -1)))
        return everyones, flags

    is_tensor = isinstance(number, Tensor)
    return Operation(name, _NUMBER.pack(0 if is_tensor else number, is_tensor, flag), run)


def broadcast(tensor: Tensor, src: int, rank: int, size: int, name: str = "broadcast") -> Operation:
    if isinstance(src, bool) or not isinstance(src, int) or not 0 <= src < size:
        raise ValueError(f"src must be a rank of the group, from 0 to {size - 1}, not {src!r}.")
    source = (dense(tensor) if rank == src else tensor.detach()).unsqueeze(0)

    def run(payloads: list[Payload], transports: Transports) -> Tensor:
        return _collect(source, [int(member == src) for member in range(size)], payloads, transports)[0]

    payload = _inline(source, size) if rank == src else b""
    return Operation(f"{name}({describe(tensor)}, src={src})", payload, run)


Exchanged = tuple[Tensor, list[int]]  # the rows that came, end to end, and how many from each member


def _room(source: Tensor, rows: int, into: Tensor | None) -> Tensor:
    return fresh(source, (rows, *source.shape[1:])) if into is None else into[:rows]


def exchange(
    source: Tensor, rows: list[list[int]], transports: Transports, into: Tensor | None = None
) -> Exchanged:
    """Member `a` sends the next `rows[a][b]` rows of its source to member `b`."""
    incoming = [row[transports.rank] for row in rows]
    result = _room(source, sum(incoming), into)
    row_bytes = math.prod(source.shape[1:]) * source.element_size()
    if row_bytes and any(map(any, rows)):
        sizes = [[count * row_bytes for count in row] for row in rows]
        assert result.nbytes == sum(incoming) * row_bytes
        transports.to(source.device).all_to_all(as_bytes(source), as_bytes(result), sizes)
    return result, incoming


def exchange_unannounced(
    source: Tensor,
    outgoing: list[int],
    transports: Transports,
    incoming: list[int] | None = None,
    into: Tensor | None = None,
    are_messages: bool = False,
) -> Exchanged:
    """`exchange`, where each member learns only the numbers of rows that it is sent, or knows them.

    Rows that `are_messages` are on the CPU, and few enough to pass through one member of each host.
    """
    own, size = torch.tensor(outgoing, device="cpu"), transports.size
    if not transports.is_networked:
        rows = own.repeat(size, 1)
        transports.to(own.device).all_gather(list(as_bytes(rows).view(size, -1)))
        return exchange(source, rows.tolist(), transports, into)
    if incoming is None:
        counts, widths = torch.empty_like(own), [own.element_size()] * size
        transports.for_messages().swap(as_bytes(own), as_bytes(counts), widths, widths)
        incoming = counts.tolist()
    result, row_bytes = (
        _room(source, sum(incoming), into),
        math.prod(source.shape[1:]) * source.element_size(),
    )
    if row_bytes:
        sizes = ([count * row_bytes for count in each] for each in (outgoing, incoming))
        carrier = transports.for_messages() if are_messages else transports.backend("all", source.device)
        carrier.swap(as_bytes(source), as_bytes(result), *sizes)
    return result, incoming


def share_sizes(total: int, parts: int) -> list[int]:
    """As even as can be, the first parts taking the remainder."""
    least, remainder = divmod(total, parts)
    return [least + 1] * remainder + [least] * (parts - remainder)


def reduce_scatter(tensor: Tensor, op: str, size: int) -> Operation:
    _check_op(tensor.dtype, op)
    if not tensor.dim():
        raise ValueError("reduce_scatter cuts along dimension 0, which a scalar lacks. Use all_reduce.")
    source = dense(tensor)

    def run(payloads: list[Payload], transports: Transports) -> Tensor:
        rows, combining = share_sizes(len(source), size), "sum" if op == "mean" else op
        transport = transports.to(source.device) if source.numel() else None
        if isinstance(transport, Nccl) and reduces_natively(source, combining):
            result = transport.reduce_scatter(source, rows, combining)
        else:
            parts = list(torch.split(*exchange(source, [rows] * size, transports)))
            result = combine(parts, combining, fresh(source, parts[0].shape))
        return result.div_(size) if op == "mean" else result

    return Operation(f"reduce_scatter({describe(source)}, op={op})", b"", run)


def all_to_all(
    tensors: Sequence[Tensor], size: int, name: str = "all_to_all", are_messages: bool = False
) -> Operation:
    kinds = {describe(tensor, any_rows=True) for tensor in tensors}
    if len(tensors) != size or len(kinds) != 1:
        raise ValueError(
            f"all_to_all takes one tensor for each of the {size} members, alike but for dimension 0. "
            f"It got {len(tensors)}: {', '.join(describe(tensor) for tensor in tensors[:8])}."
        )
    scalars = not tensors[0].dim()
    parts = [dense(tensor).view(1) if scalars else dense(tensor) for tensor in tensors]
    counts = struct.Struct(f"<{size}q")

    def run(payloads: list[Payload], transports: Transports) -> list[Tensor]:
        source = torch.cat(parts, out=fresh(parts[0], (sum(map(len, parts)), *parts[0].shape[1:])))
        if size > FEW_MEMBERS:
            received = exchange_unannounced(
                source, list(map(len, parts)), transports, are_messages=are_messages
            )
        else:
            received = exchange(source, [list(counts.unpack(payload)) for payload in payloads], transports)
        results = list(torch.split(*received))
        return [result[0] for result in results] if scalars else results

    payload = b"" if size > FEW_MEMBERS else counts.pack(*map(len, parts))
    return Operation(f"{name}({kinds.pop()})", payload, run)
