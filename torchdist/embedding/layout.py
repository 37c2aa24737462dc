"""Which rank holds which row of a table."""

import re
from dataclasses import dataclass

from torch import Tensor

from torchdist.regions import Region

DISTRIBUTED = -1


@dataclass(frozen=True)
class Layout:
    """A table's rows, dealt round the shards or all on one."""

    rows: int
    shards: int
    target: int  # the rank that holds every row, or DISTRIBUTED

    def span(self, rank: int) -> range:
        """The rows that this rank holds, in the order of its shard."""
        if self.target == DISTRIBUTED and rank >= 0:
            return range(min(rank, self.rows), self.rows, self.shards)
        return range(self.rows if 0 <= rank == self.target else 0)

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        return Region(self.span(rank), True).cut(whole)

    def __str__(self) -> str:
        return "distributed" if self.target == DISTRIBUTED else f"localized:{self.target}"


def parse_mode(mode: object, rows: int, shards: int) -> Layout:
    """An "auto" table is distributed until a collection moves it."""
    if mode in ("distributed", "auto"):
        return Layout(rows, shards, DISTRIBUTED)
    if mode in ("sum", "mean", "max"):
        raise ValueError(f"mode says where the rows live. For nn.EmbeddingBag's mode, pass pooling={mode!r}.")
    if not isinstance(mode, str) or not mode.startswith("localized"):
        raise ValueError(f"Unknown mode {mode!r}. Use 'distributed', 'localized:K' for rank K, or 'auto'.")
    number = re.fullmatch(r"localized:([0-9]{1,9})", mode)
    if number is None:
        raise ValueError(f"mode={mode!r} must name a rank, 0 or more, as in 'localized:0'.")
    if int(number[1]) >= shards:
        raise ValueError(
            f"mode={mode!r} names a rank past the last: there "
            f"{'is 1 rank' if shards == 1 else f'are {shards} ranks'}. Use 0 to {shards - 1}, or start more."
        )
    return Layout(rows, shards, int(number[1]))
