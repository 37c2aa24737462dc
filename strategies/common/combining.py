"""`gather` and `reduce`: the replicas' results as one process would have them."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdist import gpu, trees
from torchdist.checkpoint.elasticity import Elasticity
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.mesh import Mesh
from torchdist.data import Slice
from torchdist.strategies.common.soundness import Soundness
from torchdist.strategies.common.weighting import Count, Weight, is_stand_in, share

_OPS = ("mean", "sum", "min", "max")
_ON_NUMBERS: dict[str, Callable[[list[Any]], Any]] = {"sum": sum, "min": min, "max": max}


class Sum(torch.autograd.Function):
    """The sum over replicas, which is its own derivative, to any order."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, comm: Communicator, name: str) -> Tensor:
        ctx.comm, ctx.name = comm, name
        return comm.all_reduce(tensor, "sum", name).clone()  # a Function's output must not be a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Sum.apply(gradient, ctx.comm, f"backward through {ctx.name}"), None, None


class _Gather(torch.autograd.Function):
    """An all-gather that carries gradients."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, comm: Communicator) -> Tensor:
        whole, counts = comm.all_gather(rows, "gather")
        ctx.comm, ctx.start, ctx.count = comm, sum(counts[: comm.rank]), len(rows)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Each replica's loss has its own weight, so the sum is the global loss's gradient.
        return Sum.apply(gradient, ctx.comm, "backward through gather").narrow(0, ctx.start, ctx.count), None


def _padded(value: Any, pad: float, part: Slice | None, comm: Communicator) -> Any:
    """Filled at the end of every dimension but 0, to the largest that any replica has."""
    shapes = comm.gather_values(None if is_stand_in(part) else list(value.shape[1:]), "gather(pad=)")
    if len({len(shape) for shape in shapes if shape is not None}) != 1:
        raise ValueError(f"gather cannot pad rows with different numbers of dimensions: {shapes[:8]}.")
    sizes = [max(each) for each in zip(*filter(None, shapes), strict=True)]
    value = value[(slice(None), *map(slice, sizes))]  # a stand-in may be larger
    widths = [(0, size - has) for size, has in zip(sizes, value.shape[1:], strict=True)]
    if isinstance(value, np.ndarray):
        return np.pad(value, [(0, 0), *widths], constant_values=pad)
    return torch.nn.functional.pad(value, [side for pair in reversed(widths) for side in pair], value=pad)


def _refuse_listed_rows(value: list[Any], part: Slice | None) -> None:
    """Such as a detector's dict for each image, which would be merged with other replicas' images."""
    if part is None or len(value) != max(part.rows, 1):
        return
    tensors = [each for each in trees.tensors(value) if each.dim()]
    are_records = all(isinstance(item, Mapping) and item.keys() == value[0].keys() for item in value)
    are_alike = len(value) == len(tensors) > 3 and len({(each.dim(), each.dtype) for each in tensors}) == 1
    if (are_records or are_alike) and any(len(each) != len(value) for each in tensors):
        raise ValueError(
            "gather was given a list that seems to have one item for each row. Pass rows=True to get the "
            "whole batch's list. If its items are separate results, pass them as a tuple."
        )


def gather_rows(value: Any, part: Slice | None, comm: Communicator, device: torch.device) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(
            f"gather(rows=True) takes a list with one item for each row, not {type(value).__name__}."
        )
    mine = [] if is_stand_in(part) else list(value)
    on_cpu = [tensor.is_cpu for tensor in trees.tensors(mine)]
    everyones = comm.gather_values((mine, on_cpu), "gather(rows=True)")
    places = (is_cpu for _, flags in everyones for is_cpu in flags)
    rows = [row for theirs, _ in everyones for row in theirs]
    placed: list[Any] = trees.map_tensors(
        lambda each: each.detach() if next(places) else gpu.to_device(each.detach(), device), rows
    )
    return placed


def gather(value: Any, part: Slice | None, comm: Communicator, pad: float | None = None) -> Any:
    kept = slice(0) if is_stand_in(part) else slice(None)
    if pad is not None and isinstance(value, Tensor | np.ndarray) and value.ndim > 1:
        value = _padded(value, pad, part, comm)
    if isinstance(value, Tensor):
        return _Gather.apply((value if value.dim() else value[None])[kept], comm)
    if isinstance(value, np.ndarray):
        parts = comm.gather_values(np.atleast_1d(value)[kept], "gather(array)")
        if len({each.shape[1:] for each in parts}) > 1:
            raise ValueError("Only dimension 0 may differ in gather. To fill the others, pass pad=0.")
        return np.concatenate(parts)
    contents = trees.fields(value)
    is_rows = type(value) in (list, tuple) and next(trees.tensors(value), None) is None
    if is_rows and isinstance(value, tuple) and any(isinstance(item, list | np.ndarray) for item in value):
        is_rows = False  # (names, labels) is two columns
    if contents is not None and not is_rows:
        if type(value) is list:
            _refuse_listed_rows(value, part)
        return trees.rebuild(value, {key: gather(item, part, comm, pad) for key, item in contents.items()})
    everyones = comm.gather_values(list(value if is_rows else [value])[kept], "gather(list)")
    rows = [row for each in everyones for row in each]
    return tuple(rows) if isinstance(value, tuple) else rows


def broadcast(value: Any, mesh: Mesh, device: torch.device, elasticity: Elasticity | None) -> Any:
    """A tensor from the chief's GPU goes to each rank's own, and one from its CPU stays on the CPU."""
    places = [str(tensor.device) for tensor in trees.tensors(value)]
    sent = mesh.world.broadcast_value((value, places), "broadcast()")
    result, places = sent if elasticity is None else elasticity.replay("broadcast()", sent)
    targets = map(torch.device, places)

    def place(tensor: Tensor) -> Tensor:
        target = next(targets)
        if (mesh.world.rank != 0 or mesh.guest) and target.type != "cpu":
            target = device if device.type == target.type else torch.device(target.type)
        return gpu.to_device(tensor, target)

    return trees.map_tensors(place, result)


def reduce(
    value: Any,
    op: str,
    count: Count,
    part: Slice | None,
    comm: Communicator,
    device: torch.device,
    soundness: Soundness,
) -> Any:
    if op not in _OPS:
        raise ValueError(f"Unknown op {op!r}. Use one of: {', '.join(_OPS)}.")
    weight = share(count, part, comm, device, soundness) if op == "mean" else float(not is_stand_in(part))
    return reduce_weighted(value, op, weight, comm)


def reduce_weighted(value: Any, op: str, weight: Weight, comm: Communicator) -> Any:
    if isinstance(value, Tensor):
        return comm.all_reduce(
            _contribution(value.detach(), op, weight), "sum" if op == "mean" else op, f"reduce by {op}"
        )
    if isinstance(value, np.ndarray):
        return reduce_weighted(torch.from_numpy(value.copy()), op, weight, comm).numpy()
    if isinstance(value, numbers.Real | np.bool_):
        mine = [value.item() if isinstance(value, np.generic) else value, float(weight)]
        pairs = [pair for pair in comm.gather_values(mine, f"reduce by {op}(number)") if pair[1]]
        if op == "mean":
            return sum(number * fraction for number, fraction in pairs)
        found = [number for number, _ in pairs]
        return math.nan if any(number != number for number in found) else _ON_NUMBERS[op](found)
    contents = trees.fields(value)
    if contents is None:
        raise TypeError(f"reduce takes tensors, numbers and containers of them, not {type(value).__name__}.")
    return trees.rebuild(
        value, {key: reduce_weighted(item, op, weight, comm) for key, item in contents.items()}
    )


def _contribution(tensor: Tensor, op: str, weight: Weight) -> Tensor:
    """A replica of no weight contributes what changes nothing, even if its own value is NaN."""
    whole_numbers = not (tensor.is_floating_point() or tensor.is_complex())
    if whole_numbers and op in ("mean", "sum"):
        tensor = tensor.to(torch.get_default_dtype() if op == "mean" else torch.int64)
    if isinstance(weight, Tensor):
        weight = weight.to(tensor.device)
        return torch.where(weight != 0, tensor * weight, 0).to(tensor.dtype)
    if weight:
        return tensor * weight if op == "mean" else tensor
    if op in ("mean", "sum") or tensor.dtype == torch.bool:
        return torch.full_like(tensor, op == "min")
    low, high = (
        (torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max)
        if whole_numbers
        else (-math.inf, math.inf)
    )
    return torch.full_like(tensor, high if op == "min" else low)
