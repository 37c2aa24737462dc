"""Where a tensor's values are. Saving, loading, `state_dict`, clipping and `prepare` all ask here."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from torchdist.collectives.communicator import Communicator
from torchdist.regions import Region, Stored

Pieces = list[tuple[Region, Tensor]]
Extent = Literal["own", "full"]

_MARK = "_torchdist_shard"  # pickled tables hold this name
_extent: ContextVar[Extent | None] = ContextVar("torchdist_state_extent", default=None)


class Sharding:
    """How a tensor is spread over processes. In this base class every rank has all of it.

    The methods take what this rank holds: the parameter itself, or state that is cut as it is.
    """

    @property
    def across(self) -> Communicator | None:
        """The ranks that together own the tensor, each a part. Norms are combined over them."""
        return None

    @property
    def is_partial(self) -> bool:
        return self.across is not None

    @property
    def region(self) -> Region | None:
        """This rank's part, or None for everything."""
        return None

    def global_shape(self, tensor: Tensor) -> torch.Size:
        return tensor.shape

    def pieces(self, tensor: Tensor) -> Pieces:
        """What this rank saves of a partial tensor."""
        assert self.region is not None
        return [(self.region, tensor)]

    def load(self, tensor: Tensor, source: Stored) -> Tensor:
        """This rank's part of a stored parameter, read straight into `tensor` where that is possible."""
        return source.read(self.region, into=tensor)

    def full(self, tensor: Tensor) -> Tensor:
        """The whole tensor. If it is partial, every rank of `across` must make this call."""
        return tensor


REPLICATED = Sharding()


class FlatRange(Sharding):
    """Each rank owns one run of the elements, in row-major order, as of the state under `shard_update`."""

    def __init__(self, shape: torch.Size, span: range, ranks: Communicator) -> None:
        self._shape, self._span, self._ranks = shape, span, ranks

    @property
    def across(self) -> Communicator:
        return self._ranks

    @property
    def region(self) -> Region:
        return Region(self._span)

    def global_shape(self, tensor: Tensor) -> torch.Size:
        return self._shape

    def full(self, tensor: Tensor) -> Tensor:
        return self._ranks.all_gather(tensor, "state_dict")[0].view(self._shape)


@dataclass(eq=False)
class Placed:
    """What this rank holds of one tensor in a state dict, with where the rest is."""

    tensor: Tensor
    sharding: Sharding = REPLICATED


def sharding_of(parameter: Tensor) -> Sharding:
    sharding: Sharding = vars(parameter).get(_MARK, REPLICATED)
    return sharding


def mark(parameter: Tensor, sharding: Sharding) -> None:
    vars(parameter)[_MARK] = sharding


def global_shape(parameter: Tensor) -> torch.Size:
    return sharding_of(parameter).global_shape(parameter)


def is_partial(parameter: Tensor) -> bool:
    return sharding_of(parameter).is_partial


def by_owners(parameters: Iterable[Tensor]) -> dict[Communicator | None, list[Tensor]]:
    """Grouped by the ranks that they are spread across. The replicated ones are under None."""
    groups: dict[Communicator | None, list[Tensor]] = {}
    for parameter in parameters:
        groups.setdefault(sharding_of(parameter).across, []).append(parameter)
    return groups


@contextlib.contextmanager
def state_dicts_hold(extent: Extent) -> Iterator[None]:
    """Inside, a sharded module's state is this rank's own part, or the full tensors. Outside, it raises."""
    token = _extent.set(extent)
    try:
        yield
    finally:
        _extent.reset(token)


def state_dict_extent() -> Extent | None:
    return _extent.get()
