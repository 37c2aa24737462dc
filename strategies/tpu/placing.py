"""Puts models on the devices. What is cut is padded, since XLA replicates what does not divide."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchdist import trees
from torchdist.embedding import inputs
from torchdist.embedding.shards import shard_of
from torchdist.patches import Change, Patches
from torchdist.strategies.tpu.runtime import Runtime, plain_class

_CUT = "_torchdist_cut"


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


def cut_of(parameter: Tensor) -> int | None:
    """The dimension along which a weight is sharded, if it is."""
    return 0 if shard_of(parameter) else vars(parameter).get(_CUT)


def shard_weights(model: nn.Module, devices: int) -> None:
    """Mark each along its first dimension that divides. The others stay whole, as their shape must stay."""
    for parameter in model.parameters():
        even = [dim for dim, size in enumerate(parameter.shape) if size and size % devices == 0]
        if even and parameter.device.type != "xla" and not shard_of(parameter):
            vars(parameter)[_CUT] = even[0]


def hold_in_place(parameter: Tensor, runtime: Runtime) -> None:
    """Or XLA would leave it however its update happened to be cut."""
    runtime.shard(parameter, cut_of(parameter))


def _let_go_of_parameters(module: nn.Module) -> None:
    """Whatever else refers to a parameter would keep it from being swapped."""
    if isinstance(module, nn.RNNBase):
        module.__class__, module._flat_weight_refs = plain_class(type(module)), []
    for name, value in vars(module).items():
        if isinstance(value, Tensor) and not value.is_leaf:  # as the older weight_norm keeps
            vars(module)[name] = value.detach()


def _move_parameter(name: str, parameter: nn.Parameter, runtime: Runtime) -> None:
    value, dim = parameter.detach().cpu().contiguous(), cut_of(parameter)
    (sent,) = runtime.send([value if dim is None else padded(value, dim, runtime.devices)], dim)
    moved = nn.Parameter(sent, parameter.requires_grad)
    moved.__class__ = type(parameter)
    vars(moved).update(vars(parameter))
    hooks = {kind: getattr(parameter, kind) for kind in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    try:
        torch.utils.swap_tensors(parameter, moved)
    except RuntimeError as error:
        raise RuntimeError(
            f"{name} cannot move to the TPU while something else holds on to it, such as an earlier "
            f"result's graph. Call prepare before using the model. ({error})"
        ) from None
    for kind, registered in hooks.items():
        if registered:
            setattr(parameter, kind, registered)  # which ties them to the new tensor


def _check_ids(table: nn.Module, arguments: tuple[Any, ...]) -> None:
    """XLA would not. Only where the host has a copy, so that it costs no wait."""
    if torch.compiler.is_compiling():
        return
    if arguments and isinstance(arguments[0], Tensor) and (ids := inputs.host_copy(arguments[0])) is not None:
        inputs.check_range(inputs.integers(ids, "ids"), table.num_embeddings)  # type: ignore[arg-type]


def move(model: nn.Module, runtime: Runtime, patches: Patches) -> None:
    """`model.to` would untie weights, and leave optimizers with the old tensors."""
    model.apply(_let_go_of_parameters)
    for name, parameter in model.named_parameters():
        if parameter.device.type != "xla":
            _move_parameter(name, parameter, runtime)
        hold_in_place(parameter, runtime)
    buffers: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            patches.set(Change.XLA_IDS, module, "sparse", False)  # a dense gradient has the same values
            if _check_ids not in module._forward_pre_hooks.values():
                patches.hook(Change.XLA_IDS, module, module.register_forward_pre_hook(_check_ids))
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.device.type != "xla":
                if id(buffer) not in buffers:
                    buffers[id(buffer)] = buffer, runtime.send([buffer.cpu().contiguous()])[0]
                setattr(module, name, buffers[id(buffer)][1])
