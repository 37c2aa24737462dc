"""Every change that memory recovery makes to torch, with its reason. A strategy's `close()` undoes them."""

import enum
import functools
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


class Change(enum.Enum):
    """What is changed, and why. No other change may be made."""

    # From the first `run` on a GPU
    NEW_MODULES = "hooks and __setstate__ note each module, so that its buffers can be put back"
    BACKWARD = "autograd.backward first has the gradients copied that it will add to"
    UNSCALE = "GradScaler.unscale_ is forgotten when its step is undone"
    UPDATES = "hooks on all optimizers mark the point after which a step cannot be undone"
    # These only watch. They stay, since what they missed could not be found out later, and would be moved.
    POOLS = "from import on, MemPool notes whether it was given an allocator of its own"
    EXPORTS = "from import on, __cuda_array_interface__ pins the tensor whose address it gives away"
    FAILURES = "from the first recovery on, an observer that torch cannot detach notes each failed request"


_LASTING = (Change.POOLS, Change.EXPORTS, Change.FAILURES)
_made: list[tuple[Change, Callable[[], object]]] = []


def note(change: Change, undo: Callable[[], object] = lambda: None) -> None:
    _made.append((change, undo))


def is_made(change: Change) -> bool:
    return any(made is change for made, _ in _made)


def hook(change: Change, handle: RemovableHandle) -> None:
    note(change, handle.remove)


def wrap(change: Change, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Have `around(plain, *args, **kwargs)` run in place of that function, method or property."""
    plain = vars(owner)[name]
    function = plain.fget if isinstance(plain, property) else plain

    @functools.wraps(function)  # type: ignore[arg-type]
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs)

    setattr(owner, name, property(wrapper) if isinstance(plain, property) else wrapper)
    note(change, lambda: setattr(owner, name, plain) if vars(owner)[name] is wrapper else None)


def remove() -> None:
    for made in [each for each in reversed(_made) if each[0] not in _LASTING]:
        _made.remove(made)
        made[1]()
