"""Has everyday edits and reads of a sharded weight or gradient mean what they do in one process.

Left alone, DTensor ignores `.data = x` and writes to a slice, gives one rank's part of a sum for `.item()`,
and fills every shard with the same random numbers. None of that raises.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchdist.patches import Change, Patches
from torchdist.raw import is_dtensor, local

_READS = ("item", "tolist", "__float__", "__int__", "__bool__")
_DRAWS = ("normal_", "uniform_", "bernoulli_", "exponential_", "log_normal_", "cauchy_", "random_")
_ARITHMETIC = ("add_", "sub_", "mul_", "div_", "clamp_", "lerp_")
_EDITS = (*_DRAWS, *_ARITHMETIC, "zero_", "fill_", "copy_", "masked_fill_")
_ORIGIN = "_torchdist_origin"
_PLAIN_DATA: Any = Tensor.data


def _whole(value: Any) -> Any:
    return value.full_tensor() if is_dtensor(value) else value


def _is_recorded(tensor: Tensor) -> bool:
    """By autograd, as a split layer's activations are. Those are left to DTensor."""
    return torch.is_grad_enabled() and tensor.requires_grad


def _fill(tensor: Any, value: Any) -> Any:
    """Give it those values, of which each rank keeps its own part."""
    mesh, placements = tensor.device_mesh, tensor.placements
    with torch.no_grad():
        if is_dtensor(value):
            value = value.detach().redistribute(mesh, placements)
        else:
            value = value.detach().to(tensor.device).expand(tensor.shape)
            value = torch.distributed.tensor.distribute_tensor(value, mesh, placements, src_data_rank=None)
        local(tensor).copy_(local(value))
    return tensor


def _get_data(tensor: Tensor) -> Tensor:
    data: Tensor = _PLAIN_DATA.__get__(tensor)
    return _writing_through(data, *vars(tensor)[_ORIGIN]) if _ORIGIN in vars(tensor) else data


def _set_data(tensor: Tensor, value: Tensor) -> None:
    if (value.shape, value.dtype) == (tensor.shape, tensor.dtype):
        _fill(tensor, value)
    else:
        _PLAIN_DATA.__set__(tensor, value)


def _read(plain: Callable[..., Any], tensor: Any) -> Any:
    is_whole = all(each.is_replicate() for each in tensor.placements)
    return plain(tensor if is_whole else tensor.full_tensor())


def _draw(plain: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_recorded(tensor):
        return plain(tensor, *args, **kwargs)
    return _fill(
        tensor, plain(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)
    )


def _copy(plain: Callable[..., Any], tensor: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    is_mixed = isinstance(source, Tensor) and not is_dtensor(source) and not _is_recorded(tensor)
    return _fill(tensor, source) if is_mixed else plain(tensor, source, *args, **kwargs)


def _set_item(plain: Callable[..., Any], tensor: Any, index: Any, value: Any) -> None:
    if _is_recorded(tensor):
        plain(tensor, index, value)
        return
    whole = tensor.detach().full_tensor().clone()
    whole[tuple(map(_whole, index)) if isinstance(index, tuple) else _whole(index)] = _whole(value)
    _fill(tensor, whole)


def _writing_through(part: Tensor, tensor: Any, index: Any) -> Tensor:
    """Its in-place methods then reach the tensor that it was copied from."""
    reference = weakref.ref(part)

    def edit(name: str, *args: Any, **kwargs: Any) -> Any:
        whole = tensor.detach().full_tensor().clone()
        result = getattr(whole[index], name)(*map(_whole, args), **kwargs)
        _fill(tensor, whole)
        return result if (held := reference()) is None else _fill(held, result)

    vars(part).update({name: functools.partial(edit, name) for name in _EDITS}, **{_ORIGIN: (tensor, index)})
    return part


def _get_item(plain: Callable[..., Any], tensor: Any, index: Any) -> Any:
    part = plain(tensor, index)
    steps = index if isinstance(index, tuple) else (index,)
    should_be_view = all(type(each) in (int, slice) or each is None or each is ... for each in steps)
    if not should_be_view or _is_recorded(tensor) or torch.compiler.is_compiling() or not is_dtensor(part):
        return part
    return part if _is_view(part, tensor) else _writing_through(part, tensor, index)


def _is_view(part: Any, tensor: Any) -> bool:
    """By the placements, which all ranks see alike: cutting a sharded dimension gathers it first."""
    return bool(
        sum(each.is_replicate() for each in part.placements)
        == sum(each.is_replicate() for each in tensor.placements)
    )


def mend(patches: Patches) -> None:
    from torch.distributed.tensor import DTensor

    if patches.has(Change.DTENSORS, DTensor):
        return
    patches.set(Change.DTENSORS, DTensor, "data", property(_get_data, _set_data))
    arounds: dict[str, Callable[..., Any]] = {
        "copy_": _copy,
        "__getitem__": _get_item,
        "__setitem__": _set_item,
    }
    for name, around in (arounds | dict.fromkeys(_READS, _read) | dict.fromkeys(_DRAWS, _draw)).items():
        patches.set(
            Change.DTENSORS, DTensor, name, functools.partialmethod(_call, around, getattr(Tensor, name))
        )


def _call(
    tensor: Tensor, around: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return around(plain, tensor, *args, **kwargs)
