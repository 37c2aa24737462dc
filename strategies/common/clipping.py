"""Global gradient norms and clipping, for dense and sparse gradients and for sharded tables."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from torchdist.collectives.communicator import Communicator
from torchdist.embedding import gradients
from torchdist.raw import local
from torchdist.sharding import by_owners


def gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Plain dense tensors that hold each gradient's values once, and change it if they are written."""
    values = []
    for parameter in parameters:
        gradient = parameter.grad
        if isinstance(gradient, gradients.RowGradient):
            values.append(gradient.summed()[1])
        elif gradient is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            values.append(parameter.grad.values())
            gradients.guard(parameter)
        elif gradient is not None:
            values.append(local(gradient).detach())
    return [value for value in values if value.numel()]


def local_norm(parameters: Iterable[Tensor], norm_type: float = 2.0) -> Tensor:
    norm: Tensor = torch.nn.utils.get_total_norm(gradient_values(parameters), norm_type)
    return norm


def global_norm(parameters: Iterable[Tensor], norm_type: float = 2.0) -> Tensor:
    """With a sharded parameter among them, every rank that shares it must make this call."""
    groups = by_owners(parameters)  # one that is listed twice counts twice, as in torch
    if norm_type <= 0 and any(ranks is not None for ranks in groups):
        raise ValueError(f"norm_type={norm_type} cannot be taken of sharded gradients. Use one above 0.")
    norm = local_norm(groups.get(None, ()), norm_type)
    for ranks, sharded in groups.items():
        if ranks is not None:
            dtype = torch.promote_types(norm.dtype, sharded[0].dtype)
            mine = local_norm(sharded, norm_type).to(sharded[0].device, torch.float64)
            if norm_type == math.inf:
                total = _combine(ranks, mine, "max").maximum(norm)
            else:
                total = (_combine(ranks, mine**norm_type, "sum") + norm.double() ** norm_type) ** (
                    1 / norm_type
                )
            norm = total.to(dtype)
    return norm


def _combine(ranks: Communicator, mine: Tensor, op: str) -> Tensor:
    return mine if ranks.size == 1 else ranks.all_reduce(mine, op, "the gradients' norm")


@torch.no_grad()
def multiply_gradients(parameters: Iterable[Tensor], factor: Tensor) -> None:
    if values := gradient_values(parameters):
        torch._foreach_mul_(values, factor)  # as torch's own clipping does


@torch.no_grad()
def clip_by_global_norm(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    norm = global_norm(parameters, float(norm_type))
    multiply_gradients(parameters, (float(max_norm) / (norm + 1e-6)).clamp(max=1.0))
    return norm
