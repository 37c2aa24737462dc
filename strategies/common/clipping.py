"""Gradient norms and clipping that also take sparse gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor


def gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Dense tensors that hold each gradient's values once, and change it if they are written."""
    values = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            values.append(parameter.grad.values())
        elif parameter.grad is not None:
            values.append(parameter.grad)
    return values


@torch.no_grad()
def clip_by_global_norm(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    values = gradient_values(parameters)
    norm: Tensor = torch.nn.utils.get_total_norm([value for value in values if value.numel()], norm_type)
    if values:
        torch._foreach_mul_(values, (float(max_norm) / (norm + 1e-6)).clamp(max=1.0))  # as torch's own does
    return norm
