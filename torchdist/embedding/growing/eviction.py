"""Finds which keys a full table keeps, from sums over its shards, so that their number plays no part."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchdist.embedding.growing.keys import DIGIT_BITS

# Both act on every shard. They take `is_waiting` and the arguments of `KeySet.census` or `KeyedRows.evict`.
Census = Callable[..., Tensor]
Evict = Callable[..., Any]


def _select(
    count: Callable[[int, int], Tensor], keep: int, low: int, bits: int, is_last: bool
) -> tuple[int, int]:
    """The least of the `keep` largest values, a digit at a time; and how many of that value are kept."""
    while bits:
        shift = max(bits - DIGIT_BITS, 0)
        counts = count(low, shift)[: 1 << bits - shift]
        from_top = counts.flip(0).cumsum(0)
        digit = max(int((from_top >= keep).sum()) - 1, 0)
        keep, low, bits = keep - int(counts[digit + 1 :].sum()), low + (digit << shift), shift
        if is_last and counts[digit] <= keep:
            break
    return low, keep


def rows_left(max_rows: int | None, size: int) -> int:
    """A full table goes down to 90% of its limit, because an eviction reads every key and so must be rare."""
    return size if max_rows is None or size <= max_rows else max(max_rows * 9 // 10, 1)


def evict_if_full(
    max_rows: int | None, sizes: Sequence[int], clock: int, census: Census, evict: Evict
) -> None:
    """`sizes` counts the admitted keys and the waiting ones, which have the same limit."""

    def trim(is_waiting: bool, size: int, keep: int) -> None:
        def count(stamp: int | None, low: int, shift: int) -> Tensor:
            return census(is_waiting=is_waiting, stamp=stamp, low=low, shift=shift)

        stamp, tied = _select(lambda *digit: count(None, *digit), keep, 0, clock.bit_length(), False)
        least, _ = _select(lambda *digit: count(stamp, *digit), tied, -(1 << 63), 64, True)
        evict(is_waiting=is_waiting, stamp=stamp, least=least, total=size - keep, most=max_rows)

    for is_waiting, size in zip((False, True), sizes, strict=True):
        if (keep := rows_left(max_rows, size)) < size:
            trim(is_waiting, size, keep)
