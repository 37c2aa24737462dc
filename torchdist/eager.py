"""Keeps torch.compile out of code that talks to other processes."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def eager(function: F) -> F:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not disabled:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **kwargs)
            # Every such function shares this code, which would be compiled anew for each.
            torch._dynamo.eval_frame.skip_code(cast(F, wrapper).__code__)
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return cast(F, wrapper)
