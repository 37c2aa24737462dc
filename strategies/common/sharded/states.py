"""A module of DTensors never passes one rank's part off as its state, and loads whole tensors."""

from typing import Any

from torch import Tensor, nn

from torchdist.raw import is_dtensor, local
from torchdist.sharding import sharding_of, state_dict_extent


def _refuse_part(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars and state_dict_extent() is None:  # with keep_vars it is the parameters that are wanted
        raise RuntimeError(
            f"This rank holds only a part of {prefix[:-1] or 'the model'}'s weights. Call "
            "strategy.state_dict(model) on every rank; for save_pretrained, pass that as state_dict=."
        )


def _take_own_part(
    module: nn.Module, state: dict[str, Any], prefix: str, facts: dict[str, Any], *_: object
) -> None:
    facts["assign_to_params_buffers"] = False  # or the optimizer would be left with other objects
    for name, parameter in module.named_parameters(recurse=False):
        whole = state.get(prefix + name)
        if (
            is_dtensor(parameter)
            and isinstance(whole, Tensor)
            and not is_dtensor(whole)
            and whole.shape == parameter.shape
        ):
            own, region = local(parameter).detach(), sharding_of(parameter).region
            assert region is not None
            own.copy_(region.cut(whole.detach()).reshape(own.shape))
            state[prefix + name] = parameter


def guard(model: nn.Module) -> None:
    """For good, since the parameters stay DTensors."""
    for module in model.modules():
        is_spread = any(map(is_dtensor, module.parameters(recurse=False)))
        if is_spread and _refuse_part not in module._state_dict_pre_hooks.values():
            module.register_state_dict_pre_hook(_refuse_part)
            module.register_load_state_dict_pre_hook(_take_own_part)


def whole(model: nn.Module, keeps: bool) -> dict[str, Any]:
    """Its `state_dict`, gathered one tensor at a time. A rank that `keeps` nothing never holds more."""
    state, gathered = model.state_dict(keep_vars=True), dict[Tensor, Tensor | None]()
    for key, value in state.items():
        if is_dtensor(value):
            if value not in gathered:
                full = sharding_of(value).full(value)
                gathered[value] = full if keeps else None
            state[key] = gathered[value]
        elif isinstance(value, Tensor):
            state[key] = value.detach().cpu()
    return state
