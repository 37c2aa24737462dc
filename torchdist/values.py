"""Python values as strict JSON, with their tensors set aside by name, for checkpoints and messages."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdist.raw import is_dtensor
from torchdist.regions import Stored

SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAX_DEPTH = 100
_PLAIN = {type(None), bool, int, str}
_CONTAINERS = {list, dict}


class Encoder:
    """Turns values into JSON for `holder`. Tensors, and instances of `marked`, are collected in `tensors`."""

    def __init__(self, holder: str = "a checkpoint", marked: type = Tensor) -> None:
        self._holder, self._marked = holder, marked
        self.tensors: dict[str, Any] = {}
        self._names: dict[int, str] = {}  # so that tied weights are stored once

    def _set_aside(self, leaf: Any, path: str) -> str:
        if id(leaf) not in self._names:
            while path in self.tensors:
                path += "'"
            self._names[id(leaf)], self.tensors[path] = path, leaf
        return self._names[id(leaf)]

    def _bytes(self, data: bytes, path: str) -> str:
        return self._set_aside(torch.from_numpy(np.frombuffer(data, np.uint8).copy()), path)

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        """Anything that JSON lacks becomes an object with one key, which starts with "$"."""

        def inner(item: Any, key: Any) -> Any:
            if type(item) in _PLAIN or (type(item) is float and math.isfinite(item)):
                return item
            return self.encode(item, f"{path}/{key}", depth + 1)

        if depth > _MAX_DEPTH:
            raise TypeError(f"{path:.80} holds itself, or is nested more than {_MAX_DEPTH} deep.")
        if type(value) is list:
            if _PLAIN.issuperset(map(type, value)):
                return list(value)
            return [inner(item, index) for index, item in enumerate(value)]
        if type(value) is dict and all(type(key) is str and key[:1] != "$" for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"$array": [value.dtype.str, shape, self._bytes(value.tobytes(), path)]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Tensor) and value.is_sparse:
            parts = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
            return {"$sparse": inner(parts, "sparse")}  # as it is: coalescing would round differently
        is_tensor = isinstance(value, Tensor)
        if (
            (value.layout == torch.strided and not value.is_quantized)
            if is_tensor
            else isinstance(value, self._marked)
        ):
            return {"$tensor": self._set_aside(value, path)}
        if isinstance(value, bytes):
            return {"$bytes": self._bytes(value, path)}
        if isinstance(value, torch.dtype | torch.device):
            return {f"${type(value).__name__}": str(value).removeprefix("torch.")}
        if isinstance(value, list):
            return self.encode(list(value), path, depth)
        for name, kind in SEQUENCES.items():
            if isinstance(value, kind):
                return {f"${name}": inner(list(value), name)}
        if isinstance(value, Mapping):
            counter = isinstance(value, collections.Counter)
            if not counter and all(type(key) is str and key[:1] != "$" for key in value):
                return self.encode(dict(value), path, depth)
            pairs = [[inner(key, "key"), inner(item, key)] for key, item in value.items()]
            return {"$counter" if counter else "$dict": pairs}
        raise TypeError(
            f"{self.refusal(value, path)}. Use tensors, arrays, numbers, strings, and lists, tuples, sets or "
            "dicts of them."
        )

    def refusal(self, value: Any, path: str) -> str:
        return f"{path} is a {type(value).__name__}, which {self._holder} cannot hold"


def decode(tree: Any, find: Callable[[str], Stored | Tensor], tags: Mapping[str, Any] = SEQUENCES) -> Any:
    """The value that an `Encoder` made this tree of. `find` gives its tensors, and `tags` its containers."""
    if type(tree) is list:
        if _CONTAINERS.isdisjoint(map(type, tree)):
            return list(tree)
        return [decode(item, find, tags) if type(item) in _CONTAINERS else item for item in tree]
    if type(tree) is not dict:
        return tree
    if len(tree) != 1 or next(iter(tree))[:1] != "$":
        return {
            key: decode(item, find, tags) if type(item) in _CONTAINERS else item for key, item in tree.items()
        }
    ((tag, parts),) = tree.items()
    match tag[1:]:
        case "tensor":
            return find(parts)
        case "float":
            return float(parts)
        case "bytes":
            return read_all(find(parts)).numpy().tobytes()
        case "array":
            array = read_all(find(parts[2])).numpy().view(parts[0])
            return array[0] if parts[1] is None else array.reshape(parts[1])
        case "sparse":
            indices, values, shape, coalesced = read_all(decode(parts, find, tags))
            return torch.sparse_coo_tensor(
                indices, values, shape, check_invariants=True, is_coalesced=coalesced
            )
        case "dtype":
            if not isinstance(dtype := vars(torch).get(parts), torch.dtype):
                raise ValueError(f"{parts!r:.40} is not a dtype")
            return dtype
        case "device":
            return torch.device(parts)
        case "dict":
            return dict(decode(parts, find, tags))
        case "counter":
            return collections.Counter(dict(decode(parts, find, tags)))
    return tags[tag[1:]](decode(parts, find, tags))


def read_all(state: Any, like: Any = None) -> Any:
    """With every `Stored` read, and put on the device of its counterpart in `like`."""
    if isinstance(state, Stored) and is_dtensor(like):
        mesh, placements = like.device_mesh, like.placements
        return torch.distributed.tensor.distribute_tensor(state.read(), mesh, placements, src_data_rank=None)
    if isinstance(state, Stored):
        return state.read().to(like.device) if isinstance(like, Tensor) else state.read()
    if type(state) is dict:
        return {
            key: read_all(item, like.get(key) if isinstance(like, Mapping) else None)
            for key, item in state.items()
        }
    if type(state) in (list, tuple):
        alike = isinstance(like, list | tuple) and len(like) == len(state)
        return type(state)(read_all(item, like[index] if alike else None) for index, item in enumerate(state))
    return state
