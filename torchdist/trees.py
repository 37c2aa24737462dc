"""Nested containers of tensors, as batches and model outputs come, and their classes by name."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def fields(value: Any) -> dict[Any, Any] | None:
    """A container's contents by key, or None for anything else."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def build(kind: type[Any], contents: dict[Any, Any]) -> Any:
    """A new container of that class."""
    if issubclass(kind, list | tuple):
        values = list(contents.values())
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    if issubclass(kind, Mapping):
        try:
            return kind(**contents) if dataclasses.is_dataclass(kind) else kind(contents)  # type: ignore[call-arg]
        except TypeError:
            return contents
    return _assign(object.__new__(kind), contents)


def _assign(instance: Any, contents: dict[Any, Any]) -> Any:
    for name, value in contents.items():
        object.__setattr__(instance, name, value)  # it may be frozen
    return instance


def rebuild(like: Any, contents: dict[Any, Any]) -> Any:
    """A container like this one, keeping whatever else it carries."""
    if isinstance(like, MutableMapping):
        # Without a __copy__, a wrapper around a dict would share that dict with its copy.
        if isinstance(like, dict) or hasattr(like, "__copy__"):
            twin = copy.copy(like)
            for key, value in contents.items():
                twin[key] = value
            return twin
    elif not isinstance(like, list | tuple | Mapping):
        return _assign(copy.copy(like), contents)
    return build(type(like), contents)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    contents = fields(value)
    if contents is None:
        return value
    mapped = {key: map_tensors(function, item) for key, item in contents.items()}
    return value if all(mapped[key] is item for key, item in contents.items()) else rebuild(value, mapped)


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    else:
        for item in (fields(value) or {}).values():
            yield from tensors(item)


def class_name(kind: type) -> str:
    return f"{getattr(kind, '__module__', '')}:{kind.__qualname__}"


def find_subclass(base: type[Any], name: str) -> type[Any] | None:
    """Among those that this process has defined, latest first: nothing is imported on a peer's word."""
    kinds, seen = [base], set[int]()
    for kind in kinds:
        if class_name(kind) == name:
            return kind
        kinds += [each for each in reversed(type.__subclasses__(kind)) if id(each) not in seen]
        seen.update(map(id, type.__subclasses__(kind)))
    return None
