"""Which servers hold which rows of each parameter."""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from torchdist.collectives.numbering import numbers_in
from torchdist.collectives.operations import share_sizes
from torchdist.regions import Region
from torchdist.strategies.common.sharded_updater import is_elementwise

_WORTH_CUTTING = 512 << 10  # bytes
_PIECE_BYTES = 4 << 20  # one frame's. It also bounds an optimizer's scratch tensors


class Need(enum.IntEnum):
    """What an optimizer must have on one server."""

    ANY = 0
    WHOLE_TENSORS = 1
    ALL_TENSORS = 2  # a class that we do not know may take a norm across them


def need_of(optimizer: Optimizer) -> Need:
    if is_elementwise(optimizer):
        return Need.ANY
    return Need.WHOLE_TENSORS if type(optimizer).__module__.startswith("torch.optim") else Need.ALL_TENSORS


class Piece(NamedTuple):
    """Some rows of a tensor, on one server."""

    key: str
    server: int
    rows: range | None  # None for the whole tensor

    def of(self, whole: Tensor) -> Tensor:
        if self.rows is None:
            return whole
        if whole.is_sparse:
            return whole.narrow_copy(0, self.rows.start, len(self.rows))
        return Region(self.rows, True).cut(whole)

    def block(self, part: int, parts: int) -> range:
        """The rows in that part of this piece."""
        assert self.rows is not None
        return self.rows[block(len(self.rows), part, parts)]

    def chunks(self, shape: Sequence[int]) -> Iterator[tuple[int, range]]:
        """Its rows, a bounded number at a time, each with where it starts in the piece."""
        assert self.rows is not None
        step = max(1, _PIECE_BYTES // max(1, math.prod(shape[1:])))
        return ((start, self.rows[start : start + step]) for start in range(0, len(self.rows), step))


def block(rows: int, part: int, parts: int) -> slice:
    return slice(rows * part // parts, rows * (part + 1) // parts)


class Planner:
    """Spreads tensors evenly over the servers. Every worker comes to the same plan by itself."""

    def __init__(self, servers: int, term: int = 0) -> None:
        self._loads = [0] * servers  # bytes
        self._numbers = numbers_in(term)

    def lightest(self) -> int:
        return self._loads.index(min(self._loads))

    def whole(self, tensor: Tensor, server: int | None = None) -> list[Piece]:
        server = self.lightest() if server is None else server
        self._loads[server] += tensor.nbytes
        return [Piece(str(next(self._numbers)), server, None)]

    def spread(self, tensor: Tensor) -> list[Piece]:
        servers = len(self._loads)
        if tensor.nbytes < _WORTH_CUTTING:
            return self.whole(tensor)
        most_rows = max(1, _PIECE_BYTES // (tensor.nbytes // len(tensor)))
        if (count := min(servers * -(-len(tensor) // (servers * most_rows)), len(tensor))) == 1:
            return self.whole(tensor)
        order, pieces, start = sorted(range(servers), key=self._loads.__getitem__), [], 0
        for server, rows in zip(itertools.cycle(order), share_sizes(len(tensor), count)):
            pieces.append(Piece(str(next(self._numbers)), server, range(start, start + rows)))
            self._loads[server] += tensor.nbytes // len(tensor) * rows
            start += rows
        return pieces
