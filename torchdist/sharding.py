"""Where a tensor's values are. Saving, loading, `state_dict`, clipping and `prepare` all ask here."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from torchdist import context
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.mesh import Mesh
from torchdist.raw import is_dtensor, local
from torchdist.regions import Region, Stored, chunk, everything

Pieces = list[tuple[Region, Tensor]]
Extent = Literal["own", "full"]

_MARK = "_torchdist_shard"  # pickled tables hold this name
_extent: ContextVar[Extent | None] = ContextVar("torchdist_state_extent", default=None)


class Sharding:
    """How a tensor is spread over processes. In this base class every rank has all of it.

    The methods take what this rank holds: the parameter itself, or state that is cut as it is.
    """

    @property
    def is_keyed(self) -> bool:
        """Whether its rows have no fixed places. An optimizer's state for it then has their "keys"."""
        return False

    def own_rows(self, entries: dict[str, Any]) -> dict[str, Any]:
        """This rank's part of a keyed parameter's whole or stored state in an optimizer."""
        return entries

    def blocks(self, tensor: Tensor) -> list[Tensor]:
        """What this rank saves of a keyed tensor. It is stored as all ranks' blocks, end to end."""
        return [tensor]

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


class Block(Sharding):
    """A DTensor's: each rank of `across` owns some rows, or columns of them. Others may have copies."""

    def __init__(self, tensor: Any, mesh: Mesh) -> None:
        self._shape, self._placements, grid = tensor.shape, tensor.placements, tensor.device_mesh
        self._sizes, self._place = grid.shape, grid.get_coordinate()
        cuts = [getattr(each, "dim", None) for each in self._placements]
        if (
            self._place is None
            or any(each.is_partial() for each in self._placements)
            or max(each or 0 for each in cuts) > 1
        ):
            raise ValueError(
                f"A DTensor with the placements {self._placements} cannot be trained or saved. Shard it "
                "along dimension 0 or 1, on a mesh that has this rank."
            )
        self._axes = [axis for axis, dim in enumerate(cuts) if dim is not None]
        ranks = grid.mesh[
            tuple(slice(None) if axis in self._axes else at for axis, at in enumerate(self._place))
        ]
        self._places = dict(
            zip(ranks.flatten().tolist(), itertools.product(*map(range, ranks.shape)), strict=True)
        )
        self._calls = mesh.among(sorted(self._places))
        self._region = self._region_of(mesh.step.rank)
        if self._shape and local(tensor).shape != self._region.shape(self._shape):
            raise ValueError(f"A DTensor of shape {list(self._shape)} is not cut as its placements say.")

    def _region_of(self, rank: int) -> Region:
        if not self._shape:
            return everything(self._shape)
        spans = list(map(range, self._shape[:2]))
        cuts = list(zip(self._axes, self._places[rank], strict=True))
        # FSDP2 cuts again what tensor parallelism has cut, though its axis is first. It is marked strided.
        for axis, index in sorted(cuts, key=lambda cut: hasattr(self._placements[cut[0]], "split_factor")):
            dim = self._placements[axis].dim
            spans[dim] = chunk(spans[dim], index, self._sizes[axis])
        has_columns = len(spans) > 1 and len(spans[1]) != self._shape[1]
        return Region(spans[0], True, spans[1] if has_columns else None)

    def __str__(self) -> str:
        return f"placed as {self._placements}"

    @property
    def across(self) -> Communicator:
        return self._calls.comm

    @property
    def region(self) -> Region:
        return self._region

    def global_shape(self, tensor: Tensor) -> torch.Size:
        shape: torch.Size = self._shape
        return shape

    def pieces(self, tensor: Tensor) -> Pieces:
        return [(self._region, local(tensor))]

    def load(self, tensor: Tensor, source: Stored) -> Tensor:
        own = local(tensor).detach()
        if own.is_meta:  # a joiner's, until it is admitted
            return tensor
        if (found := source.read(self._region, into=own)).data_ptr() != own.data_ptr():
            own.copy_(found.view_as(own))
        return tensor

    def full(self, tensor: Tensor) -> Tensor:
        """On the CPU, since all of a model may not fit on the device."""
        own, regions = local(tensor).detach(), list(map(self._region_of, self.across.members))
        shapes = [torch.Size(region.shape(self._shape)) for region in regions]
        everyones = own.new_empty(len(shapes), max(map(torch.Size.numel, shapes)))
        everyones[self.across.rank, : own.numel()] = own.reshape(-1)
        self._calls.all_gather(everyones, everyones[self.across.rank], "strategy.state_dict()")
        whole = torch.empty(self._shape, dtype=own.dtype, device="cpu")
        for region, shape, part in zip(regions, shapes, everyones.cpu(), strict=True):
            region.cut(whole).copy_(part[: shape.numel()].view(shape))
        return whole


class Keyed(Sharding):
    """One of the tensors of a table that grows, whose blocks are fetched only if it is saved."""

    is_keyed = is_partial = True

    def __init__(self, fetch: Callable[[], list[Tensor]]) -> None:
        self._fetch = fetch

    def blocks(self, tensor: Tensor) -> list[Tensor]:
        return self._fetch()

    def full(self, tensor: Tensor) -> Tensor:
        """For a rank that fetches them all."""
        return torch.cat(self._fetch())


@dataclass(eq=False)
class Placed:
    """What this rank holds of one tensor in a state dict, with where the rest is."""

    tensor: Tensor
    sharding: Sharding = REPLICATED


def sharding_of(parameter: Tensor) -> Sharding:
    sharding: Sharding = vars(parameter).get(_MARK, REPLICATED)
    if sharding is REPLICATED and is_dtensor(parameter):
        if (mesh := context.find(Mesh)) is None:
            raise RuntimeError("A DTensor needs an open strategy here. Call td.get_strategy() first.")
        mark(parameter, sharding := Block(parameter, mesh))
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
