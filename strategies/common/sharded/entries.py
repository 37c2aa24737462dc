"""Every way into a unit: its module, a submodule that is called by itself, and a method such as `encode`."""

import functools
import inspect
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import nn

from torchdist import trees
from torchdist.eager import eager
from torchdist.raw import is_dtensor
from torchdist.strategies.common.sharded.choosing import is_callable
from torchdist.strategies.common.sharded.unit import Unit


def refuse_copy(*_: object) -> NoReturn:
    raise TypeError(
        "A model with sharded weights cannot be copied or pickled, since this rank holds only a part. "
        "Build a second one and prepare it too, or take strategy.state_dict(model) on every rank."
    )


class _Entry:
    """One module's hooks. A part's do nothing while its unit is running, which is nearly always."""

    def __init__(self, unit: Unit, is_part: bool) -> None:
        self._unit, self._is_part, self._has_opened = unit, is_part, False

    def before(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        unit = self._unit
        if unit.opener is not None or (self._is_part and unit.is_in_backward):
            return None
        return self._open(args, kwargs)

    @eager
    def _open(self, args: Any, kwargs: Any) -> Any:
        arguments = self._unit.open(self, args, kwargs)
        self._has_opened = True
        return arguments

    def after(self, _: nn.Module, __: Any, output: Any) -> Any:
        return self._close(output) if self._has_opened else None

    @eager
    def _close(self, output: Any) -> Any:
        self._has_opened = False
        return self._unit.close(output) if self._unit.opener is self else None

    __reduce_ex__ = __deepcopy__ = refuse_copy


def _computes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A method that is given data. A dict beside a path or a model, as in `save_pretrained`, is a state."""
    given = [*args, *kwargs.values()]
    if any(isinstance(each, str | os.PathLike | nn.Module) for each in given):
        given = [each for each in given if trees.fields(each) is None]
    return any(not (isinstance(each, nn.Parameter) or is_dtensor(each)) for each in trees.tensors(given))


def _as_forward(unit: Unit, method: Callable[..., Any], is_alone: Callable[[], bool]) -> Callable[..., Any]:
    @functools.wraps(getattr(method, "__func__", method))
    def wrapper(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if unit.opener is not None or unit.is_in_backward or is_alone() or not _computes(args, kwargs):
            return method(*args, **kwargs)
        args, kwargs = unit.open(method, args, kwargs)
        try:
            output = method(*args, **kwargs)
        except BaseException:
            if unit.opener is method:
                unit.close(None)
            raise
        return unit.close(output) if unit.opener is method else output  # it may have run the backward pass

    return wrapper


def _on_shards(unit: Unit, method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        unit.show(is_whole=False)
        try:
            return method(*args, **kwargs)
        finally:
            unit.show(is_whole=unit.opener is not None)

    return wrapper


def _own_methods(module: nn.Module) -> Iterator[str]:
    kinds = [kind for kind in type(module).__mro__ if not kind.__module__.startswith(("torch.", "builtins"))]
    for name in {name for kind in kinds for name in vars(kind)} | {"forward"}:
        is_method = inspect.isfunction(inspect.getattr_static(type(module), name, None))
        if is_method and name[0] != "_" and (name == "forward" or not hasattr(nn.Module, name)):
            yield name


def install(unit: Unit, modules: tuple[nn.Module, ...], is_alone: Callable[[], bool]) -> None:
    """They stay after the strategy has closed, when they raise: the model cannot run without the others."""
    holders = {holder for slot in unit.slots for holder in slot.holders}
    parts = {
        part for module in modules for part in module.modules() if not holders.isdisjoint(part.modules())
    }
    for module in filter(is_callable, {*modules, *parts}):
        entry = _Entry(unit, is_part=module not in modules)
        module.register_forward_pre_hook(entry.before, prepend=True, with_kwargs=True)
        # torch 2.9's compiler reads hooks in the order of their insertion, and so would confuse them.
        for key in list(hooks := module._forward_pre_hooks):
            hooks[key] = hooks.pop(key)
        module.register_forward_hook(entry.after, always_call=True)
    for module in modules:
        for name in _own_methods(module) if unit.slots else ():
            vars(module)[name] = types.MethodType(_as_forward(unit, getattr(module, name), is_alone), module)
        vars(module)["zero_grad"] = types.MethodType(_on_shards(unit, module.zero_grad), module)
        vars(module).update(__deepcopy__=refuse_copy, __reduce_ex__=refuse_copy)
