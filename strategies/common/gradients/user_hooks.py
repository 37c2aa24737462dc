"""Notices a hook on a parameter that would act differently on the whole gradient than on its parts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchdist.memory.operations import generator_states
from torchdist.raw import is_dtensor
from torchdist.strategies.setup import Setup

_MAGNIFIED = 2.0**20  # so that a clamp shows, even if this gradient is within its limits


def _try(setup: Setup, hook: Callable[[Tensor], Any], gradient: Tensor | None) -> Any:
    if gradient is None or gradient.is_sparse or gradient.dtype == torch.float16:
        return hook(gradient)  # type: ignore[arg-type]
    before, version = gradient.detach().clone(), gradient._version
    result = hook(gradient)
    if (result is None or result is gradient) and gradient._version == version:
        return result  # it only looks

    def judge(is_linear: Tensor) -> None:
        if not is_linear:
            setup.tracker.warn_once(
                "hook",
                "A hook from parameter.register_hook changes the gradient in a way that depends on its "
                "size, as a clamp does, but it sees only this replica's part. Do that after "
                "strategy.backward instead, as with torch.nn.utils.clip_grad_value_ or "
                "strategy.clip_grad_norm_.",
            )

    restore_generators, large = generator_states(), before * _MAGNIFIED
    again = hook(large)
    restore_generators()
    expected = (gradient if result is None else result).detach() * _MAGNIFIED
    is_linear = (
        (large if again is None else again).isclose(expected, 1e-3, 0.0) | ~expected.isfinite()
    ).all()
    judge(is_linear) if is_linear.is_cpu else setup.soundness.check(is_linear, judge, spoils=False)
    return result


@contextlib.contextmanager
def trying_hooks(setup: Setup) -> Iterator[None]:
    """In a backward pass inside, a hook that changes a gradient is also called on a multiple of it."""
    tables = [
        hooks
        for parameter in setup.prepared.parameters()
        if not is_dtensor(parameter) and (hooks := parameter._backward_hooks)
    ]
    originals = [dict(hooks) for hooks in tables]
    for hooks in tables:
        hooks.update({key: functools.partial(_try, setup, hook) for key, hook in hooks.items()})
    try:
        yield
    finally:
        for hooks, original in zip(tables, originals, strict=True):
            hooks.update({key: hook for key, hook in original.items() if key in hooks})
