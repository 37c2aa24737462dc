"""Skips an update whose gradients overflowed, if it can without making the host wait for a GPU's verdict."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from torchdist import gpu
from torchdist.optim.base import step_function
from torchdist.parameters import parameters_of

_FUSABLE = (optim.SGD, optim.Adam, optim.AdamW)


def _is_laid_out_alike(parameter: Tensor, optimizer: Optimizer) -> bool:
    others = [parameter.grad, *optimizer.state.get(parameter, {}).values()]
    return parameter.is_floating_point() and all(
        not each.is_sparse and each.stride() == parameter.stride()
        for each in others
        if isinstance(each, Tensor) and each.dim()
    )


def _leaves_it_to_torch(optimizer: Optimizer) -> bool:
    """Whether it has a fused kernel, and the user has asked for no other."""
    return step_function(type(optimizer)) in map(step_function, _FUSABLE) and all(
        group["fused"] is None
        and group["foreach"] is None
        and not group["differentiable"]
        and all(each.grad is None or _is_laid_out_alike(each, optimizer) for each in group["params"])
        for group in optimizer.param_groups
    )


def _has_all_its_state(optimizer: Optimizer) -> bool:
    """A fused kernel that skips would leave new state unwritten, and take it for good at the next step."""
    return all(
        each.grad is None or optimizer.state.get(each)
        for group in optimizer.param_groups
        if group.get("momentum") or not isinstance(optimizer, optim.SGD)
        for each in group["params"]
    )


@contextlib.contextmanager
def _fused(optimizer: Optimizer) -> Iterator[None]:
    for group in optimizer.param_groups:
        group["fused"] = True
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if "step" in state and state["step"].is_cpu:
                state["step"] = gpu.to_device(state["step"].float(), parameter.device)
    try:
        yield
    finally:
        for group in optimizer.param_groups:
            group["fused"] = None


def step_unless(overflow: Tensor, optimizer: Optimizer, step: Callable[[], Any]) -> None:
    takes_flag = getattr(optimizer, "_step_supports_amp_scaling", False)
    if overflow.is_cuda and (takes_flag or _leaves_it_to_torch(optimizer)) and _has_all_its_state(optimizer):
        vars(optimizer).update(found_inf=overflow.float(), grad_scale=None)  # GradScaler's protocol
        try:
            with contextlib.nullcontext() if takes_flag else _fused(optimizer):
                step()
        finally:
            del vars(optimizer)["found_inf"], vars(optimizer)["grad_scale"]
        return
    # It still steps, without gradients, so that its hooks run and schedulers see the call.
    hidden = {parameter: parameter.grad for parameter in parameters_of(optimizer)} if overflow else {}
    try:
        for parameter in hidden:
            parameter.grad = None
        step()
    finally:
        for parameter, gradient in hidden.items():
            parameter.grad = gradient
