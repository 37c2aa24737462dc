"""A message as bytes: JSON, and then each tensor's memory. Nothing is unpickled.

It travels in frames of at most 4 MiB, which are read straight into the tensors, or even become them.
"""

import json
import math
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from torchdist import values
from torchdist.checkpoint import tensorfile
from torchdist.errors import quote
from torchdist.raw import dense, dtype_name, memory_of

VERSION = 1
FRAME_BYTES = 4 << 20
MAX_TEXT_BYTES = 64 << 20
MAX_TENSOR_BYTES = 1 << 37  # of one message

_MAGIC = b"tdps"
_GREETING = struct.Struct("<4sH")  # the same in every version
PREFIX = struct.Struct("<4sHQQQI")  # then the message's number, its JSON's size, the frame's offset and size
_ADOPTED = "/gradients/"  # these are soon dropped, so it does not matter how their memory was allocated
_PACKED_BYTES = 32 << 10  # smaller parts share a frame
_DTYPES = {dtype_name(dtype): dtype for dtype in (*tensorfile.CODES, torch.complex64, torch.complex128)}


class ProtocolError(ValueError):
    """These bytes are not a message of this version."""


def encoder() -> values.Encoder:
    return values.Encoder("a message to or from a parameter server")


def serialise(message: Any) -> list[memoryview]:
    """The JSON, and then the memory of the tensors, which must not change until it has been sent."""
    found = encoder()
    tree = found.encode(message, "")
    tensors = {path: dense(leaf).cpu() for path, leaf in found.tensors.items() if isinstance(leaf, Tensor)}
    # Small ones first, so that they all share the JSON's frame.
    tensors = dict(sorted(tensors.items(), key=lambda item: item[1].nbytes >= _PACKED_BYTES))
    forms = [[path, dtype_name(tensor.dtype), tensor.shape] for path, tensor in tensors.items()]
    text = json.dumps([tree, forms], separators=(",", ":")).encode()
    if len(text) > MAX_TEXT_BYTES:
        raise ValueError(
            f"A message may hold {MAX_TEXT_BYTES >> 20} MB besides its tensors, not {len(text) >> 20} MB. "
            "Send large values as tensors."
        )
    return [memoryview(text), *(memory_of(tensor) for tensor in tensors.values() if tensor.numel())]


def _payloads(parts: list[memoryview]) -> Iterator[bytes | memoryview]:
    pack: list[memoryview] = []
    packed = 0
    for part in parts:
        if pack and (len(part) >= _PACKED_BYTES or packed + len(part) > FRAME_BYTES):
            yield b"".join(pack)
            pack, packed = [], 0
        if len(part) >= _PACKED_BYTES:
            yield from (part[start : start + FRAME_BYTES] for start in range(0, len(part), FRAME_BYTES))
        else:
            pack.append(part)
            packed += len(part)
    if pack:
        yield b"".join(pack)


def frames(number: int, parts: list[memoryview]) -> Iterator[tuple[bytes, bytes | memoryview]]:
    """Each frame's prefix and payload."""
    offset = 0
    for payload in _payloads(parts):
        yield PREFIX.pack(_MAGIC, VERSION, number, len(parts[0]), offset, len(payload)), payload
        offset += len(payload)


class Incoming:
    """One message, filled in order: write to `space()`, and say how much with `advance`."""

    def __init__(self, text_bytes: int, into: Mapping[str, Tensor] | None = None) -> None:
        if not 0 < text_bytes <= MAX_TEXT_BYTES:
            raise ProtocolError(f"a message claims {text_bytes} bytes of JSON, past the limit")
        self.offset = 0
        self._into = into or {}
        self._text: bytearray | None = bytearray(text_bytes)
        self._spaces = deque([memoryview(self._text)])
        self._tensors: dict[str, Tensor] = {}
        self._tree: Any = None
        self._paths: dict[int, str] = {}  # of the tensors, by the offsets at which they start

    @property
    def is_whole(self) -> bool:
        return not self._spaces

    def space(self) -> memoryview:
        if not self._spaces:
            raise ProtocolError("a message has more bytes than it declared")
        return self._spaces[0]

    def advance(self, count: int) -> None:
        self.offset += count
        if rest := self._spaces.popleft()[count:]:
            self._spaces.appendleft(rest)
        elif self._text is not None:
            text, self._text = self._text, None
            try:
                self._make_room(text)
            except Exception as error:
                raise ProtocolError(f"a message's header is not valid ({quote(error):.200})") from None

    def _make_room(self, text: bytearray) -> None:
        self._tree, forms = json.loads(text)
        total = 0
        for path, name, shape in forms:
            dtype = _DTYPES[name]
            if len(shape) > 64 or not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError("a shape must be a short list of sizes")
            if (total := total + math.prod(shape) * dtype.itemsize) > MAX_TENSOR_BYTES:
                raise ValueError(f"its tensors pass the limit of {MAX_TENSOR_BYTES >> 30} GB")
            tensor = self._into.get(path)
            if not (
                tensor is not None
                and (tensor.dtype, list(tensor.shape)) == (dtype, shape)
                and tensor.is_cpu
                and tensor.is_contiguous()
            ):
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
            self._tensors[path] = tensor
            if tensor.numel():
                self._spaces.append(memory_of(tensor))
                self._paths[len(text) + total - tensor.nbytes] = path

    def could_adopt(self, size: int, among: str) -> bool:
        """Whether the next bytes are just one tensor, whose path has those words."""
        return among in self._paths.get(self.offset, "") and len(self.space()) == size >= _PACKED_BYTES

    def adopt(self, buffer: memoryview) -> None:
        """Have that tensor use this memory, which saves a copy."""
        path = self._paths[self.offset]
        like, found = self._tensors[path], torch.frombuffer(buffer, dtype=torch.uint8)
        if found.data_ptr() % like.element_size():
            found = found.clone()
        self._tensors[path] = found.view(like.dtype).view(like.shape)
        self.advance(len(buffer))

    def value(self) -> Any:
        try:
            return values.decode(self._tree, self._tensors.__getitem__)
        except Exception as error:
            raise ProtocolError(f"a message's contents are not valid ({quote(error):.200})") from None


class Payload(Protocol):
    """A frame's bytes, to be had in one of two ways."""

    def read_into(self, space: memoryview) -> int:
        """Returns its true size."""

    def take(self) -> memoryview: ...


def _fill(incoming: Incoming, size: int, payload: Payload) -> None:
    adopts, direct = incoming.could_adopt(size, _ADOPTED), size <= len(incoming.space())
    if adopts or not direct:
        found = len(buffer := payload.take())
    else:
        found = payload.read_into(buffer := incoming.space()[:size])
    if found != size:
        raise ProtocolError(f"a frame claims {size} bytes, but has {found}")
    if adopts:
        incoming.adopt(buffer)
    elif direct:
        incoming.advance(size)
    while buffer and not direct:
        count = min(len(buffer), len(incoming.space()))
        incoming.space()[:count] = buffer[:count]
        incoming.advance(count)
        buffer = buffer[count:]


class Assembler:
    """Joins one sender's frames. It raises nothing but ProtocolError, and goes on with the next message."""

    def __init__(self, wanted: int | None = None, into: Mapping[str, Tensor] | None = None) -> None:
        self.number = 0  # of the latest frame's message
        self._wanted, self._into = wanted, into
        self._incoming: Incoming | None = None

    def feed(self, prefix: bytes, payload: Payload) -> list[Any]:
        """The message, if this frame ends one."""
        incoming, self._incoming = self._incoming, None
        previous, self.number = self.number, 0
        if len(prefix) < _GREETING.size or prefix[:4] != _MAGIC:
            raise ProtocolError("a frame is not torchdist's")
        if (version := _GREETING.unpack_from(prefix)[1]) != VERSION:
            raise ProtocolError(
                f"protocol version {version} has met version {VERSION}. Install the same torchdist on every "
                "host"
            )
        if len(prefix) != PREFIX.size:
            raise ProtocolError("a frame's prefix has the wrong length")
        _, _, self.number, text_bytes, offset, size = PREFIX.unpack(prefix)
        if self._wanted not in (None, self.number):
            return []  # the answer to a call that was given up
        if not 0 < size <= FRAME_BYTES:
            raise ProtocolError(f"a frame claims {size} bytes, where the limit is {FRAME_BYTES}")
        if offset == 0:
            incoming = Incoming(text_bytes, self._into)
        elif incoming is None or (previous, incoming.offset) != (self.number, offset):
            return []  # the rest of a message whose start was refused, or lost with its connection
        _fill(incoming, size, payload)
        if incoming.is_whole:
            return [incoming.value()]
        self._incoming = incoming
        return []
