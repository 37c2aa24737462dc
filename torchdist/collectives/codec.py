"""A value as the bytes that go to other ranks: its JSON, and then its tensors. Nothing is unpickled."""

import dataclasses
import functools
import json
import struct
from collections.abc import Mapping
from typing import Any

import torch

from torchdist import trees, values
from torchdist.collectives.matching import Payload
from torchdist.raw import dense, dtype_name, memory_of

_LENGTH = struct.Struct("<Q")


class _Encoder(values.Encoder):
    """An encoder that keeps containers' classes, since a batch may be a named tuple or a dataclass."""

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor) and value.is_sparse:
            value = value.detach().coalesce()
        if kind in (list, tuple, dict) or (contents := trees.fields(value)) is None:
            return super().encode(value, path, depth)
        return {"$container": [trees.class_name(kind), super().encode(contents, path, depth)]}

    def refusal(self, value: Any, path: str) -> str:
        return f"A {type(value).__name__} cannot be sent to other ranks"


def encode(value: Any) -> bytes:
    """Raises TypeError for what cannot be sent."""
    encoder = _Encoder()
    tree = encoder.encode(value, "The value")
    tensors = {name: dense(tensor.cpu()) for name, tensor in encoder.tensors.items()}
    text = json.dumps(
        [tree, [[name, dtype_name(each.dtype), each.shape] for name, each in tensors.items()]]
    ).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *map(memory_of, tensors.values())])


@functools.cache
def _container_class(name: str) -> type[Any]:
    kind = trees.find_subclass(object, name)
    if kind is None or not (issubclass(kind, list | tuple | Mapping) or dataclasses.is_dataclass(kind)):
        raise TypeError(
            f"Another rank sent a {name}, which this rank has not defined. Import it on every rank."
        )
    return kind


_TAGS = {**values.SEQUENCES, "container": lambda parts: trees.build(_container_class(parts[0]), parts[1])}


def decode(data: Payload | memoryview) -> Any:
    view = memoryview(data)
    position = _LENGTH.size + _LENGTH.unpack_from(view)[0]
    tree, forms = json.loads(bytes(view[_LENGTH.size : position]))
    tensors = {}
    for name, dtype, shape in forms:
        tensors[name] = tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        memory_of(tensor)[:] = view[position : (position := position + tensor.nbytes)]
    return values.decode(tree, tensors.__getitem__, _TAGS)
