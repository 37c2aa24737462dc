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
    """Some of a tensor's rows, at any stride, or a run of its elements in row-major order."""

    span: range
    by_rows: bool = False

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return (len(self.span), *(whole[1:] if self.by_rows else ()))

    def cut(self, whole: Tensor) -> Tensor:
        """These values of the whole tensor, as a view where its layout allows."""
        return (whole if self.by_rows else whole.reshape(-1))[
            self.span.start : self.span.stop : self.span.step
        ]

    def as_elements(self, whole: Sequence[int]) -> range | None:
        """None if it has gaps."""
        if not self.by_rows:
            return self.span
        width, span = math.prod(whole[1:]), self.span
        return range(span.start * width, (span.start + len(span)) * width) if span.step == 1 else None


def everything(shape: Sequence[int]) -> Region:
    return Region(range(shape[0]), True) if shape else Region(range(1))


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
        for piece in self.pieces if out.numel() else ():
            self._copy(piece, region or everything(self.shape), as_bytes(out))
        return out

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
