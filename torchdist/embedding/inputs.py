"""Checks the ids, offsets and weights of a lookup. The kernels rely on it.

Types and shapes are checked first. Values are checked by `route`, with no wait for a GPU, or by `settle`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdist import gpu
from torchdist.embedding.kernels import reference
from torchdist.embedding.kernels.forms import Cuts, Feature
from torchdist.embedding.shards import Query

_INTEGERS = (
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
)


def remember_host_copy(tensor: Tensor, copy: Tensor) -> None:
    """Checking ids on the host then costs no wait for the device."""
    vars(tensor)["_torchdist_host"] = copy, tensor._version


def host_copy(tensor: Tensor) -> Tensor | None:
    copy, version = vars(tensor).get("_torchdist_host", (None, None))
    return copy if copy is not None and version == tensor._version else None


def integers(value: Any, role: str) -> Tensor:
    """As int64 or int32. A uint64 keeps its bits."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{role} must be a tensor of integers, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{role} must be a dense tensor")
    ids: Tensor = value if value.is_cpu or (copy := host_copy(value)) is None else copy
    if not (ids.is_cpu or ids.is_cuda):  # on XLA each operation on them would be another program
        ids = ids.cpu()
    if ids.dtype == torch.int64 or ids.dtype == torch.int32:
        return ids
    if ids.dtype not in _INTEGERS and ids.numel():  # torch.tensor([]) is float
        flat = ids.reshape(-1)
        fractions = flat[flat != flat.round()] if flat.is_floating_point() else flat[:0]
        example = (fractions if len(fractions) else flat)[0].item()
        raise TypeError(f"{role} must be integers, but got {example!r} ({ids.dtype})")
    return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.long()


def check_range(ids: Tensor, rows: int, is_unsigned: bool = False) -> None:
    if ids.numel():
        low, high = map(int, torch.aminmax(ids))
        if low < 0 or high >= rows:
            odd = high if low >= 0 else low % (1 << 64) if is_unsigned else low
            raise IndexError(f"id {odd} is out of range. It has {rows} rows, so ids go from 0 to {rows - 1}")


def cuts_of(
    ids: Tensor, offsets: Any, lengths: Any, has_last_offset: bool
) -> tuple[Cuts, Tensor | None, int]:
    """How these ids are cut into bags, and into how many."""
    if offsets is not None and lengths is not None:
        raise ValueError("it takes offsets or lengths, not both")
    given, role = (offsets, "offsets") if lengths is None else (lengths, "lengths")
    if ids.dim() == 2:
        if given is not None:
            raise ValueError(f"{role} must be None for 2-D ids, whose rows are the bags")
        return Cuts.EVEN, None, ids.shape[0]
    if ids.dim() != 1 or given is None:
        raise ValueError(
            f"ids of shape {list(ids.shape)} make no bags. Pass 2-D ids, or 1-D ids with offsets"
        )
    cuts = integers(given, role)
    if cuts.dim() != 1:
        raise ValueError(f"{role} must be 1-D, not of shape {list(cuts.shape)}")
    if (bags := cuts.shape[0] - (has_last_offset and lengths is None)) < 0:
        raise ValueError("with include_last_offset, offsets must end with the number of ids, but it is empty")
    if not bags and ids.shape[0]:
        raise ValueError(f"{role} makes no bags, so the {ids.shape[0]} ids are in none")
    return Cuts.OFFSETS if lengths is None else Cuts.LENGTHS, cuts, bags


def _lengths(feature: Feature) -> Tensor:
    count, bags = len(feature.ids), feature.bags
    if feature.cuts is None or not bags:
        return feature.ids.new_full((bags,), count // max(bags, 1), dtype=torch.int64)
    cuts = feature.cuts.long()
    shown = f"{cuts[:8].tolist()}{' ...' * (len(cuts) > 8)}"
    if feature.kind == Cuts.LENGTHS:
        if cuts.min() < 0 or cuts.max() > count or cuts.sum() != count:
            raise ValueError(
                f"lengths must be 0 or more, and add up to the number of ids, {count}. They are {shown}, and "
                f"add up to {int(cuts.sum())}"
            )
        return cuts
    lengths = cuts.diff(append=cuts.new_full((1,), count))
    if cuts[0] != 0 or lengths.min() < 0 or cuts.min() < 0:
        raise ValueError(
            f"offsets must start at 0, never fall, and not pass the number of ids, {count}. They are "
            f"{shown}, up to {int(cuts.max())}"
        )
    if len(cuts) > bags and cuts[-1] != count:
        raise ValueError(
            f"with include_last_offset, offsets must end with the number of ids, {count}, not {int(cuts[-1])}"
        )
    return lengths[:bags]


def check_scales(scales: Any, ids: Tensor, pooling: str, weight: Tensor) -> Tensor:
    if pooling != "sum":
        raise ValueError("per_sample_weights need pooling='sum'")
    if not isinstance(scales, Tensor) or not scales.is_floating_point() or scales.shape != ids.shape:
        found = (
            f"{scales.dtype} of shape {list(scales.shape)}"
            if isinstance(scales, Tensor)
            else type(scales).__name__
        )
        raise ValueError(
            f"per_sample_weights must be floats of the ids' shape, {list(ids.shape)}, not {found}"
        )
    return scales.to(weight.device, weight.dtype).ravel()


def complaint(label: str, error: Exception) -> Exception:
    return type(error)(f"{label}: {error}.")


class Settled(NamedTuple):
    """A query whose values are checked, with its ids and lengths on the host. Bags hold no padding."""

    ids: Tensor
    lengths: Tensor | None  # of the bags, which are summed; None for one vector for each id
    scales: Tensor | None


def settle(query: Query) -> Settled:
    feature, scales = query.feature, query.scales
    ids = feature.ids.cpu().long()
    feature = feature._replace(ids=ids, cuts=None if feature.cuts is None else feature.cuts.cpu())
    try:
        if feature.rows:
            check_range(ids, feature.rows, query.is_unsigned)
        lengths = None if feature.kind == Cuts.NONE else _lengths(feature)
    except (IndexError, ValueError) as error:
        raise complaint(query.label(), error) from None
    if lengths is None or feature.dropped is None:
        return Settled(ids, lengths, scales)
    kept = (ids != feature.dropped).nonzero()[:, 0]
    lengths = reference.bag_numbers(lengths, len(ids))[kept].bincount(minlength=len(lengths))
    return Settled(ids[kept], lengths, None if scales is None else scales[gpu.to_device(kept, scales.device)])


def settle_all(queries: Sequence[Query]) -> list[Settled]:
    """With one wait for a GPU."""
    downloads, arriving = gpu.Downloads(), []
    for query in queries:
        ids, cuts = query.feature.ids, query.feature.cuts
        feature = query.feature._replace(
            ids=downloads.start(ids), cuts=None if cuts is None else downloads.start(cuts)
        )
        arriving.append(query._replace(feature=feature))
    downloads.wait()
    return list(map(settle, arriving))


def averaged(query: Query, settled: Settled, sums: Tensor) -> Tensor:
    """For a store that sums each table's bags by itself."""
    if not query.averages or settled.lengths is None:
        return sums
    return sums / gpu.to_device(settled.lengths.clamp(min=1)[:, None], sums.device)
