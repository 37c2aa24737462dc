"""Repeats a single tensor operation that ran out of memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # private, but torch's manual says to use it

from torchdist.errors import ResourceExhaustedError
from torchdist.memory import allocator, compaction
from torchdist.memory.recovery import Recovery, is_out_of_memory

# These update running statistics without saying so in their schemas.
_BATCH_NORMS = (
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "_batch_norm_impl_index",
    "batch_norm_update_stats",
)


def generator_states(*others: Any) -> Callable[[], None]:
    """Returns how to put torch's generators back."""
    generators = [torch.default_generator, *torch.cuda.default_generators, *filter(None, others)]
    states = [generator.get_state() for generator in generators]

    def restore() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return restore


class RetryingOperations(TorchDispatchMode):
    """A mode in which an operation that runs out of memory is repeated after recovery."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would stop compiling

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        recovery: Recovery | None = None
        undo: Callable[[], None] | None = None
        while True:
            try:
                undo = undo or self._undo_point(func, args, kwargs)
                result = func(*args, **kwargs)
            except torch.OutOfMemoryError as error:
                if compaction.is_under_way() or isinstance(error, ResourceExhaustedError):
                    raise
                recovery, failure = recovery or Recovery(), allocator.failure_behind(error)
                if not hasattr(func, "_schema") or func._schema.is_mutable:
                    allocator.remember(failure)
                    raise
                if not recovery.advance(failure):
                    exhausted = recovery.give_up(error, failure)
                    allocator.remember(failure)
                    raise exhausted from None
                if undo is not None:
                    undo()
            else:
                if recovery is not None:
                    recovery.log(f"repeated {func}")
                return result

    def _undo_point(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], None] | None:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and not allocator.is_capturing():
            return generator_states(
                *(each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
            )
        if getattr(func, "_opname", None) in _BATCH_NORMS:
            pairs = [(each, each.clone()) for each in args[1:5] if isinstance(each, torch.Tensor)]

            def restore() -> None:
                for tensor, before in pairs:
                    tensor.data.copy_(before)

            return restore
        return None


@contextlib.contextmanager
def auto_defrag() -> Iterator[None]:
    """Inside, an operation that runs out of memory is repeated after recovery, if it writes to no input."""
    if allocator.is_present():
        allocator.watch()
    try:
        with RetryingOperations() if allocator.is_present() else contextlib.nullcontext():
            yield
    except Exception as error:
        if not is_out_of_memory(error) or isinstance(error, ResourceExhaustedError):
            raise
        why = "That was not an operation that can be repeated by itself. memory.run repeats a whole step."
        raise Recovery().give_up(error, allocator.failure_behind(error), why) from error
