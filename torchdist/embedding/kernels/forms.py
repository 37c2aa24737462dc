"""What the kernels take. One call serves many tables, so their ids lie end to end, and spans say where."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdist.embedding.hashing import Draw

Array = np.ndarray[Any, Any]

# The columns of an array of spans. A span is a run of bags whose ids pick rows of one matrix.
MATRIX, FIRST_ID, IDS, FIRST_BAG, BAGS = range(5)
OUT, PLACE = 5, 6  # which flat buffer has a vector for each of its bags, and from which element on
ORIGIN = 7  # the id of the matrix's row 0


class Cuts(enum.IntEnum):
    """How a feature's ids are cut into bags."""

    NONE = 0  # each id gets a vector
    EVEN = 1
    OFFSETS = 2
    LENGTHS = 3


class Feature(NamedTuple):
    """One table's input, and what routing must know of the table. Its values are not yet checked."""

    ids: Tensor  # flat
    kind: Cuts
    cuts: Tensor | None  # the offsets or lengths
    bags: int
    rows: int  # 0 for a table that grows
    width: int
    target: int  # the rank with all the rows, or -1
    dropped: int | None  # an id that is left out

    def copied(self) -> "Feature":
        return self._replace(ids=self.ids.clone(), cuts=None if self.cuts is None else self.cuts.clone())

    def numbers(self) -> tuple[int, ...]:
        cuts = 0 if self.cuts is None else self.cuts.shape[0]
        drops = self.dropped is not None
        return self.ids.shape[0], self.kind, cuts, *self[3:7], drops, self.dropped or 0


class Bags(NamedTuple):
    """Ids, cut into bags."""

    ids: Tensor
    lengths: Tensor
    scales: Tensor | None = None  # a weight for each id


class Routed(NamedTuple):
    """A lookup's features, sorted by owner and then by feature. The tensors may have spare room at the end.

    A request is a bag that one owner sums: a whole bag, that owner's part of one, or one distinct id.
    Bags are numbered through all features. The replies lie as `own_first` says.
    """

    counts: Tensor  # of ids, requests and links for each owner and feature; then 1 if any value is bad
    requests: Bags
    order: Tensor  # where each of the requests' ids was among the features'
    by_request: Bags  # the links: the bags that each request is a part of
    by_bag: Bags  # the same links: where each bag's replies start
    sizes: Tensor  # of the bags, without the dropped ids


class Absent(NamedTuple):
    """For `pool`: a negative id stands for the first values of the key in the same place."""

    keys: Tensor
    draws: Sequence[Draw | None]  # for each matrix


class Index(NamedTuple):
    """A hash table with linear probing. A slot holds a key's place in `keys`, plus 1, so 0 is empty."""

    slots: Tensor  # int32, a power of two of them, at most half full
    keys: Tensor


class Terms(NamedTuple):
    """Some of a table's gradient, not yet summed: each id in the spans gets its bag's vector."""

    bags: Bags
    vectors: Tensor  # flat
    spans: Array
    probe: Any = None  # in a table that grows, what the lookup found out about these ids

    @classmethod
    def of(cls, ids: Tensor, vectors: Tensor) -> "Terms":
        """From a matrix with a vector for each id, which it shares."""
        return cls(Bags(ids, torch.ones_like(ids)), vectors.view(-1), one_span(len(ids), len(ids)))


class Rule(enum.IntEnum):
    """An optimizer's formula for one row."""

    SGD = 0
    MOMENTUM = 1
    NESTEROV = 2
    ADAGRAD = 3
    ROWWISE_ADAGRAD = 4
    ADAM = 5


class UpdateArgs(NamedTuple):
    """The numbers of one update. The gradient is `factor * sum + decay * weight`."""

    rate: float
    factor: float = 1.0
    decay: float = 0.0
    shrink: float = 1.0  # decoupled weight decay
    eps: float = 0.0
    first: float = 0.0  # momentum, or 1 - beta1
    second: float = 0.0  # 1 - beta2


class Update(NamedTuple):
    """One table's update. Negative ids and the padding row are left alone."""

    rule: Rule
    step: UpdateArgs
    terms: Sequence[Terms]
    weight: Tensor
    states: Sequence[Tensor]
    padding: int = -1
    uses: Tensor | None = None  # int32: each row's count of updates, and the stamp of its last
    stamp: int = 0


def starts(sizes: Array) -> Array:
    """Where each begins if they lie end to end, in row-major order."""
    found: Array = sizes.cumsum().reshape(sizes.shape) - sizes
    return found


def own_first(sizes: Array, rank: int) -> Array:
    """`starts` for a row of sizes from each rank, where this rank's, which never travel, come first."""
    places = starts(sizes)
    before = places[rank, 0]
    places[:rank] += sizes[rank].sum()
    places[rank] -= before
    return places


def spans_of(ids: Array, bags: Array) -> Array:
    """From the counts of spans that lie end to end. Their last dimension goes through the matrices."""
    spans = np.zeros((*ids.shape, 8), np.int64)
    spans[..., MATRIX] = np.arange(ids.shape[-1])
    spans[..., FIRST_ID], spans[..., IDS] = starts(ids), ids
    spans[..., FIRST_BAG], spans[..., BAGS] = starts(bags), bags
    return spans


def one_span(ids: int, bags: int) -> Array:
    return np.array([[0, 0, ids, 0, bags, 0, 0, 0]], np.int64)
