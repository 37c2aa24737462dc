"""Every change that a strategy makes to torch or to a user's object, with its reason. `close()` undoes them.

Memory recovery works without a strategy, so `memory/patches.py` lists its own. What `prepare` is asked to do
stays done: a model stays on its device, with the chief's weights, and a sharded one keeps the hooks without
which it would run or save on a part of them. Changes that last for one call, or that are made in a loader's
worker, are explained where they are made.
"""

import enum
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class Change(enum.Enum):
    """What is changed, and why. No other change may be made."""

    # To a prepared model
    AUTOCAST = "forward runs under autocast, for precision="
    BATCH_NORM = "a norm layer's forward takes the global batch's statistics, or on XLA torch's own"
    XLA_LAUNCHES = "forward starts the traced program, which an evaluation would never do"
    XLA_PLACEMENT = "a hook shards the weights again after load_state_dict"
    XLA_IDS = "an embedding checks its ids and has dense gradients, since XLA lacks both checks and sparsity"
    PLAIN_COPIES = "__getstate__ leaves our forward out, so that a copy is a plain model"
    GRADIENT_HOOKS = "hooks see each gradient arrive, also in a bare loss.backward()"
    # To a prepared model or optimizer. These stay on one whose values a GPU's fault has spoilt.
    SOUND_STATE = "hooks keep state_dict from giving what a GPU has not finished"
    # To an optimizer. These stay on one whose state is sharded or remote, so that it raises if it is used.
    STEP = "step goes through the strategy, since a hook can neither skip an update nor clean up after one"
    SHARDED_STATE = "hooks cut the state that is loaded, and refuse to give a part for the whole"
    # To torch
    ANY_STEP = (
        "hooks on all optimizers have an unprepared one keep replicas together, and skip fp16 overflows"
    )
    NEW_PARAMETERS = "hooks on all modules notice a parameter that is added after prepare"
    DTENSORS = "DTensor's .data, .item(), slices and random fills act on the whole tensor"
    BUILDING = "inside building(), hooks move each new parameter to a file"
    GRAPH_CUTS = "torch.compile cuts its graphs at the buckets, as it does for DDP"
    XLA_INPUTS = "torch_xla's compiler finds a graph's inputs by their buffers, or it would freeze some"
    XLA_TORCH = "torch.xla gets the generator that checkpointing needs, and nn.GRU is torch's own again"


_ABSENT = object()
_wrappers: "weakref.WeakKeyDictionary[Any, list[bool]]" = weakref.WeakKeyDictionary()  # empty once undone


def _beneath(method: Any, only_undone: bool) -> Any:
    """What an object had of its own before our outermost wrappers, or None if it had its class's method."""
    while (top := getattr(method, "__func__", None)) in _wrappers and not (only_undone and _wrappers[top]):
        method = vars(top)["replaces"]
    return method


class Patches:
    """The changes that one strategy has made. It keeps none of the user's objects alive."""

    def __init__(self) -> None:
        self._undoers: weakref.WeakKeyDictionary[Any, list[tuple[Change, Callable[[Any], None]]]]
        self._undoers = weakref.WeakKeyDictionary()

    def note(self, change: Change, undo: Callable[[Any], None], target: object = None) -> None:
        """Record a change to `target`, or else to torch. `undo` is given the target, and must not hold it."""
        self._undoers.setdefault(self if target is None else target, []).append((change, undo))

    def has(self, change: Change, target: object) -> bool:
        return any(made is change for made, _ in self._undoers.get(target, ()))

    def hook(self, change: Change, target: object, *handles: RemovableHandle) -> None:
        for handle in handles:
            self.note(change, functools.partial(lambda handle, _: handle.remove(), handle), target)

    def set(self, change: Change, owner: object, name: str, value: Any) -> None:
        """Replace an attribute, unless someone else replaces it again."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def undo(target: object) -> None:
            if vars(target).get(name) is value:
                delattr(target, name) if before is _ABSENT else setattr(target, name, before)

        self.note(change, undo, owner)

    def wrap(self, change: Change, target: Any, name: str, around: Callable[..., Any]) -> None:
        """Have `around(method, target, *args, **kwargs)` run in place of this one object's method."""
        plain, original, is_active = getattr(target, name), weakref.ref(target), [True]
        function: Any = getattr(plain, "__func__", None)
        if getattr(plain, "__self__", None) is not target or function is None:
            function = lambda _, *args, **kwargs: plain(*args, **kwargs)  # noqa: E731
            # A scheduler looks for the mark that it left on `step`.
            vars(function).update(
                (key, each) for key, each in getattr(plain, "__dict__", {}).items() if key[:2] != "__"
            )

        @functools.wraps(function)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self is original() and is_active:  # else a class's own __deepcopy__ has copied it
                return around(function, self, *args, **kwargs)
            return function(self, *args, **kwargs)

        _wrappers[wrapper] = is_active
        vars(wrapper)["replaces"] = vars(target).get(name)
        vars(target)[name] = types.MethodType(wrapper, target)

        def undo(target: object) -> None:
            is_active.clear()  # it only passes calls on, where something has wrapped it in turn
            if (below := _beneath(vars(target).pop(name, None), only_undone=True)) is not None:
                vars(target)[name] = below

        self.note(change, undo, target)

    def wrap_forward(self, change: Change, module: nn.Module, around: Callable[..., Any]) -> None:
        """`wrap` its `forward`, in a way that a deep copy or a pickle does not inherit."""
        if not self.has(Change.PLAIN_COPIES, module):
            own = _beneath(vars(module).get("forward"), only_undone=False)
            self.wrap(Change.PLAIN_COPIES, module, "__getstate__", _plain_state(own))
        self.wrap(change, module, "forward", around)

    def keep(self, target: object) -> None:
        """Leave the changes to it in place for good."""
        self._undoers.pop(target, None)

    def undo(self) -> None:
        while self._undoers:
            target, undoers = self._undoers.popitem()
            for _, undo in reversed(undoers):
                undo(target)


def _plain_state(own_forward: Any) -> Callable[..., dict[str, Any]]:
    def around(get_state: Callable[[nn.Module], dict[str, Any]], module: nn.Module) -> dict[str, Any]:
        state = {
            key: value for key, value in get_state(module).items() if key not in ("forward", "__getstate__")
        }
        return state if own_forward is None else state | {"forward": own_forward}

    return around
