"""Checks the ids, offsets and weights of a lookup. The kernels rely on it."""

from typing import Any

import torch
from torch import Tensor

from torchdist.embedding import kernels

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)


def remember_host_copy(tensor: Tensor, copy: Tensor) -> None:
    """Checking ids on the host then costs no wait for the device."""
    vars(tensor)["_torchdist_host"] = copy, tensor._version


def host_copy(tensor: Tensor) -> Tensor | None:
    copy, version = vars(tensor).get("_torchdist_host", (None, None))
    return copy if copy is not None and version == tensor._version else None


def _integers(value: Any, role: str, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{role} must be a tensor of integers, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{role} must be a dense tensor")
    if device.type == "cpu" and (copy := host_copy(value)) is not None:
        value = copy
    if value.dtype not in _INTEGERS and value.numel():  # torch.tensor([]) is float
        flat = value.reshape(-1)
        fractions = flat[flat != flat.round()] if flat.is_floating_point() else flat[:0]
        example = (fractions if len(fractions) else flat)[0].item()
        raise TypeError(f"{role} must be integers, but got {example!r} ({value.dtype})")
    ids: Tensor = (
        value if value.dtype == torch.int64 and value.device == device else value.to(device, torch.int64)
    )
    return ids


def check_ids(ids: Any, rows: int, device: torch.device) -> Tensor:
    flat = _integers(ids, "ids", device).ravel()
    if flat.shape[0]:
        low, high = map(int, torch.aminmax(flat))
        if low < 0 or high >= rows:
            raise IndexError(
                f"id {low if low < 0 else high} is out of range. It has {rows} rows, so ids go from 0 to "
                f"{rows - 1}"
            )
    return flat


def bag_lengths(ids: Tensor, offsets: Any, device: torch.device) -> Tensor:
    if ids.dim() == 2:
        if offsets is not None:
            raise ValueError("offsets must be None for 2-D ids, whose rows are the bags")
        return torch.full((ids.shape[0],), ids.shape[1], device=device)
    if ids.dim() != 1 or offsets is None:
        raise ValueError(
            f"ids of shape {list(ids.shape)} make no bags. Pass 2-D ids, or 1-D ids with offsets"
        )
    return _lengths(_integers(offsets, "offsets", device), ids.shape[0])


def _lengths(offsets: Tensor, count: int) -> Tensor:
    if offsets.dim() != 1:
        raise ValueError(f"offsets must be 1-D, not of shape {list(offsets.shape)}")
    if not offsets.shape[0]:
        if count:
            raise ValueError(f"offsets is empty, so the {count} ids are in no bag")
        return offsets
    lengths = offsets.diff(append=offsets.new_full((1,), count))
    if int(offsets[0]) != 0 or int(lengths.min()) < 0 or int(offsets.min()) < 0:
        raise ValueError(
            f"offsets must start at 0, never fall, and not pass the number of ids, {count}. They are "
            f"{offsets[:8].tolist()}{' ...' * (len(offsets) > 8)}, up to {int(offsets.max())}"
        )
    return lengths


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


def drop_padding(
    ids: Tensor, lengths: Tensor, scales: Tensor | None, padding: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    kept = ids != padding
    bags = kernels.for_tensor(lengths).bag_numbers(lengths, len(ids))[kept]
    return ids[kept], torch.bincount(bags, minlength=len(lengths)), None if scales is None else scales[kept]
