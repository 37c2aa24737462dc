"""Global gradient norms and clipping, for dense and sparse gradients and for sharded tables."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from torchdist.embedding import gradients
from torchdist.embedding.shards import partial_shard_of


def gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Plain dense tensors that hold each gradient's values once, and change it if they are written."""
    values = []
    for parameter in parameters:
        gradient = parameter.grad
        if isinstance(gradient, gradients.RowGradient):
            values.append(gradient.summed().vectors)
        elif gradient is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            values.append(parameter.grad.values())
            gradients.guard(parameter)
        elif gradient is not None:
            values.append(gradient.detach())
    return [value for value in values if value.numel()]


def local_norm(parameters: Iterable[Tensor], norm_type: float = 2.0) -> Tensor:
    norm: Tensor = torch.nn.utils.get_total_norm(gradient_values(parameters), norm_type)
    return norm


def global_norm(parameters: Iterable[Tensor], norm_type: float = 2.0) -> Tensor:
    """With a sharded table among the parameters, every rank must make this call."""
    shards = {parameter: partial_shard_of(parameter) for parameter in parameters}
    norm = local_norm([parameter for parameter, shard in shards.items() if shard is None], norm_type)
    store = next((shard.store for shard in shards.values() if shard is not None), None)
    if store is None:
        return norm
    tables = [parameter for parameter, shard in shards.items() if shard is not None]
    mine = local_norm(tables, norm_type).to(store.device, torch.float64)
    if norm_type == math.inf:
        total = store.all_reduce(mine, "max", "the gradients' norm").maximum(norm)
    else:
        total = (
            store.all_reduce(mine**norm_type, "sum", "the gradients' norm") + norm.double() ** norm_type
        ) ** (1 / norm_type)
    return total.to(torch.promote_types(norm.dtype, tables[0].dtype))


@torch.no_grad()
def multiply_gradients(parameters: Iterable[Tensor], factor: Tensor) -> None:
    if values := gradient_values(parameters):
        torch._foreach_mul_(values, factor)  # as torch's own clipping does


@torch.no_grad()
def clip_by_global_norm(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    norm = global_norm(parameters, float(norm_type))
    multiply_gradients(parameters, (float(max_norm) / (norm + 1e-6)).clamp(max=1.0))
    return norm
