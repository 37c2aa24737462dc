"""Parts of a tensor, and reading any part of one that was stored in other parts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchdist.raw import as_bytes

_CHUNK_BYTES = 8 << 20


class Region(NamedTuple):
    """Some rows of a tensor, at any stride and perhaps only in part, or a row-major run of its elements."""

    span: range
    by_rows: bool = False
    columns: range | None = None  # of those rows, along dimension 1. None for all

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        if self.columns is not None:
            return len(self.span), len(self.columns), *whole[2:]
        return (len(self.span), *(whole[1:] if self.by_rows else ()))

    def cut(self, whole: Tensor) -> Tensor:
        """These values of the whole tensor, as a view where its layout allows."""
        rows = (whole if self.by_rows else whole.reshape(-1))[
            self.span.start : self.span.stop : self.span.step
        ]
        return rows if self.columns is None else rows[:, self.columns.start : self.columns.stop]

    def as_elements(self, whole: Sequence[int]) -> range | None:
        """None if it has gaps."""
        if not self.by_rows:
            return self.span
        width, span = math.prod(whole[1:]), self.span
        return range(span.start * width, (span.start + len(span)) * width) if span.step == 1 else None


def everything(shape: Sequence[int]) -> Region:
    return Region(range(shape[0]), True) if shape else Region(range(1))


def chunk(span: range, index: int, count: int) -> range:
    """One of that many parts, as `torch.chunk` and so DTensor cut. The last ones may be short or empty."""
    length = -(-len(span) // count)
    return span[index * length : (index + 1) * length]


class StoredPiece(NamedTuple):
    """One region of a stored tensor, and how to read its bytes."""

    region: Region
    fill: Callable[[Tensor, int], None]  # bytes on the CPU, from that offset in the piece


@dataclass(eq=False)
class Stored:
    """A tensor in a checkpoint. Nothing is read until it is asked for."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: list[StoredPiece]

    def read(self, region: Region | None = None, into: Tensor | None = None) -> Tensor:
        """All of it, or that region. It is read straight into `into` if that has the right form."""
        shape = self.shape if region is None else region.shape(self.shape)
        fits = (
            into is not None
            and (into.shape, into.dtype, into.layout) == (shape, self.dtype, torch.strided)
            and into.is_cpu
            and into.is_contiguous()
        )
        out = (
            into.detach() if into is not None and fits else torch.empty(shape, dtype=self.dtype, device="cpu")
        )
        wanted = region or everything(self.shape)
        for piece in self.pieces if out.numel() else ():
            has_columns = piece.region != wanted and (piece.region.columns or wanted.columns) is not None
            (self._copy_columns if has_columns else self._copy)(piece, wanted, as_bytes(out))
        return out

    def _copy_columns(self, piece: StoredPiece, wanted: Region, out: Tensor) -> None:
        """By way of whole rows, a chunk at a time. A chunk starts as what `out` has, so that gaps stay."""
        every, width, size = range(self.shape[1]), math.prod(self.shape[1:]), self.dtype.itemsize
        held, asked = piece.region.columns or every, wanted.columns or every
        if max(held.start, asked.start) >= min(held.stop, asked.stop):
            return
        rows = (
            wanted.span
            if wanted.by_rows
            else range(wanted.span.start // width, -(-wanted.span.stop // width))
        )
        step = max(1, _CHUNK_BYTES // (width * size))
        for first in range(0, len(rows), step):
            chunk = rows[first : first + step]
            block = torch.empty(
                len(chunk), len(every), width // len(every) * size, dtype=torch.uint8, device="cpu"
            )
            if wanted.by_rows:
                part = block[:, asked.start : asked.stop]
                target = out.view(len(rows), *part.shape[1:])[first : first + step]
            else:
                start = max(chunk.start * width, wanted.span.start)
                stop = min(chunk.stop * width, wanted.span.stop)
                part = block.view(-1)[
                    (start - chunk.start * width) * size : (stop - chunk.start * width) * size
                ]
                target = out[(start - wanted.span.start) * size :][: len(part)]
            part.copy_(target)
            narrow = block[:, held.start : held.stop].contiguous()
            shape = torch.Size([self.shape[0], len(held), *self.shape[2:]])
            whole_rows = StoredPiece(Region(*piece.region[:2]), piece.fill)
            Stored(shape, self.dtype, [])._copy(whole_rows, Region(chunk, True), narrow.view(-1))
            block[:, held.start : held.stop] = narrow
            target.copy_(part)

    def _copy(self, piece: StoredPiece, wanted: Region, out: Tensor) -> None:
        size = self.dtype.itemsize
        held, asked = piece.region.as_elements(self.shape), wanted.as_elements(self.shape)
        if piece.region == wanted:
            piece.fill(out, 0)
        elif held is not None and asked is not None:
            start, stop = max(held.start, asked.start), min(held.stop, asked.stop)
            if start < stop:
                piece.fill(
                    out[(start - asked.start) * size : (stop - asked.start) * size],
                    (start - held.start) * size,
                )
        else:
            self._scatter(piece, wanted, out)

    def _scatter(self, piece: StoredPiece, wanted: Region, out: Tensor) -> None:
        """Goes by rows if both sides do, and else by elements, a chunk at a time."""
        width, held, asked = math.prod(self.shape[1:]), piece.region.span, wanted.span
        unit = width if piece.region.by_rows and wanted.by_rows else 1
        held_width, asked_width = (width // unit if each.by_rows else 1 for each in (piece.region, wanted))
        unit_bytes = unit * self.dtype.itemsize
        units, step = len(held) * held_width, max(1, _CHUNK_BYTES // max(unit_bytes, 32))
        buffer = torch.empty(min(step, units), unit_bytes, dtype=torch.uint8, device="cpu")
        for first in range(0, units, step):
            local = torch.arange(first, min(first + step, units), device="cpu")
            places = (held.start + local // held_width * held.step) * held_width + local % held_width
            items = places // asked_width - asked.start
            kept = ((items >= 0) & (items % asked.step == 0) & (items // asked.step < len(asked))).nonzero()[
                :, 0
            ]
            if len(kept):
                piece.fill(buffer[: len(local)].view(-1), first * unit_bytes)
                targets = items[kept] // asked.step * asked_width + places[kept] % asked_width
                out.view(-1, unit_bytes).index_copy_(0, targets, buffer[kept])
