"""For libraries that must work with any strategy, or none."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from torchdist import context, variables
from torchdist.checkpoint import preemption
from torchdist.data.distributor import Distributor
from torchdist.parameters import uncompiled

__all__ = [
    "call_replica_local_fn",
    "global_batch_size_supported",
    "is_distributed_variable",
    "maybe_preemption_handler_scope",
]

T = TypeVar("T")


def global_batch_size_supported(strategy: object) -> bool:
    """Whether a loader's batch size is the global one under this strategy."""
    return strategy is None or context.find(Distributor, strategy) is not None


def call_replica_local_fn(fn: Callable[..., T], /, *args: Any, strategy: Any = None, **kwargs: Any) -> T:
    """Call `fn` in replica context, where it sees this replica's own variables."""
    strategy = strategy or context.current()
    home = context.find(variables.VariableHome, strategy)
    if home is not None and home.has_replica_context and context.in_cross_replica_context():
        result: T = strategy.run(fn, *args, **kwargs)
        return result
    return fn(*args, **kwargs)


def is_distributed_variable(v: object) -> bool:
    """Whether this is a `Variable` that was made under any strategy but `one_device`."""
    return variables.is_distributed(v)


def maybe_preemption_handler_scope(model: object) -> contextlib.AbstractContextManager[Any]:
    """The preemption scope of the model's checkpointer, or an empty context if it has none."""
    watch = (
        preemption.watchers.get(uncompiled(model), lambda: None)() if isinstance(model, nn.Module) else None
    )
    scope: contextlib.AbstractContextManager[Any] = contextlib.nullcontext() if watch is None else watch()
    return scope
