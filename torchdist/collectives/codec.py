"""Values as bytes: JSON for the structure, with tensors and arrays beside it. Nothing is unpickled."""

import ctypes
import dataclasses
import functools
import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdist import trees
from torchdist.collectives.matching import Payload
from torchdist.raw import dense

_LENGTH = struct.Struct("<Q")
_PLAIN = {type(None), bool, int, float, str}
_BUILT_IN = {"list": list, "tuple": tuple, "dict": dict}


def encode(value: Any) -> bytes:
    """Raises TypeError for what cannot be sent."""
    blobs: list[Any] = []
    keep_alive: list[Tensor] = []

    def blob(data: Any) -> int:
        blobs.append(data)
        return len(data)

    def describe(item: Any) -> Any:
        kind = type(item)
        if kind in _PLAIN or (kind is list and _PLAIN.issuperset(map(type, item))):
            return item
        if isinstance(item, Tensor) and item.layout == torch.sparse_coo:
            item = item.detach().coalesce()
            return {"sparse": [describe(item.indices()), describe(item.values()), list(item.shape)]}
        if isinstance(item, Tensor) and item.layout == torch.strided:
            item = dense(item.cpu())
            keep_alive.append(item)
            memory = (ctypes.c_char * item.nbytes).from_address(item.data_ptr()) if item.numel() else b""
            return {"tensor": [str(item.dtype)[6:], list(item.shape), blob(memory)]}
        if isinstance(item, np.ndarray | np.generic) and item.dtype.kind not in "OV":
            shape = list(item.shape) if isinstance(item, np.ndarray) else None
            return {"array": [item.dtype.str, shape, blob(item.tobytes())]}
        if isinstance(item, bytes):
            return {"bytes": [blob(item)]}
        if isinstance(item, int | float | str):
            return item
        contents = trees.fields(item)
        if contents is None:
            raise TypeError(
                f"A {kind.__name__} cannot be sent to other ranks. Use tensors, arrays, numbers, strings, "
                "and lists, tuples, dicts or dataclasses of them."
            )
        name = kind.__name__ if kind in _BUILT_IN.values() else f"{kind.__module__}:{kind.__qualname__}"
        return {"container": [name, [[describe(key), describe(part)] for key, part in contents.items()]]}

    text = json.dumps(describe(value)).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *blobs])


@functools.cache
def _container_class(name: str) -> type[Any]:
    """Only a container class that this process has already defined: nothing is imported on a peer's word."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    seen: set[type] = set()
    classes: list[type] = [object]
    while classes:
        subclasses: list[type] = type.__subclasses__(classes.pop())
        for kind in reversed(subclasses):
            if kind in seen:
                continue
            seen.add(kind)
            classes.append(kind)
            if f"{getattr(kind, '__module__', '')}:{kind.__qualname__}" == name and (
                issubclass(kind, list | tuple | Mapping) or dataclasses.is_dataclass(kind)
            ):
                return kind
    raise TypeError(f"Another rank sent a {name}, which this rank has not defined. Import it on every rank.")


def decode(data: Payload | memoryview) -> Any:
    view = memoryview(data)
    position = _LENGTH.size + _LENGTH.unpack_from(view)[0]
    structure = json.loads(bytes(view[_LENGTH.size : position]))

    def blob(size: int) -> memoryview:
        nonlocal position
        position += size
        return view[position - size : position]

    def restore(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        ((tag, parts),) = item.items()
        if tag == "container":
            return trees.build(
                _container_class(parts[0]), {restore(key): restore(part) for key, part in parts[1]}
            )
        if tag == "sparse":
            return torch.sparse_coo_tensor(
                restore(parts[0]), restore(parts[1]), parts[2], check_invariants=True
            )
        if tag == "bytes":
            return bytes(blob(parts[0]))
        dtype, shape, size = parts
        if tag == "array":
            array = np.frombuffer(blob(size), dtype).copy() if size else np.zeros(shape or 1, dtype)
            return array[0] if shape is None else array.reshape(shape)
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        if tensor.numel():
            memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")[:] = blob(
                size
            )
        return tensor

    return restore(structure)
