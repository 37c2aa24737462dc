"""Puts models on the devices. What is cut is padded, since XLA replicates what does not divide."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchdist import trees
from torchdist.embedding.shards import shard_of
from torchdist.strategies.tpu.runtime import Runtime


def padded(tensor: Tensor, dim: int, devices: int) -> Tensor:
    if not (missing := -tensor.shape[dim] % devices):
        return tensor
    return F.pad(tensor, [0, 0] * (tensor.dim() - 1 - dim) + [0, missing])


def to_host(value: Any) -> Any:
    """Tensors that were the same stay the same."""
    copies: dict[int, Tensor] = {}

    def fetch(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().cpu()
        return copies[id(tensor)]

    return trees.map_tensors(fetch, value)


def _dim_of(parameter: Tensor) -> int | None:
    return 0 if shard_of(parameter) else None


def hold_in_place(parameter: Tensor, runtime: Runtime) -> None:
    """Or XLA would leave it however its update happened to be cut."""
    runtime.shard(parameter, _dim_of(parameter))


def move(model: nn.Module, runtime: Runtime) -> None:
    """`model.to` would untie weights, and leave optimizers with the old tensors."""
    for name, parameter in model.named_parameters():
        if parameter.device.type != "xla":
            value, dim = parameter.detach().cpu().contiguous(), _dim_of(parameter)
            (sent,) = runtime.send([value if dim is None else padded(value, dim, runtime.devices)], dim)
            moved = nn.Parameter(sent, parameter.requires_grad)
            moved.__class__ = type(parameter)
            vars(moved).update(vars(parameter))
            try:
                torch.utils.swap_tensors(parameter, moved)
            except RuntimeError as error:
                raise RuntimeError(
                    f"{name} cannot move to the TPU while something else holds on to it, such as an earlier "
                    f"result's graph. Call prepare before using the model. ({error})"
                ) from None
        hold_in_place(parameter, runtime)
    buffers: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # XLA has no sparse tensors, and a dense gradient has the same values
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.device.type != "xla":
                if id(buffer) not in buffers:
                    buffers[id(buffer)] = buffer, runtime.send([buffer.cpu().contiguous()])[0]
                setattr(module, name, buffers[id(buffer)][1])
