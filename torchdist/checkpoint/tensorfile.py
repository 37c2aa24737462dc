"""One safetensors file: staged in a buffer that is reused, and read a byte range at a time.

The library can do neither, and a save must neither hold the GIL nor allocate its share twice.
"""

import contextlib
import json
import mmap
import os
import struct
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from torchdist.raw import memory_of

_LENGTH = struct.Struct("<Q")
_CHUNK = 4 << 20
CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8", torch.bool: "BOOL",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip


class Stage:
    """A copy of this rank's share, laid out as its file, so that training can go on while it is written."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._header, self._size = b"", 0

    def fill(self, tensors: dict[str, Tensor]) -> None:
        header: dict[str, Any] = {}
        size = 0
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # aligns them
            code = CODES.get(tensor.dtype)  # what safetensors has no name for is stored as bytes
            shape = list(tensor.shape) if code else [tensor.nbytes]
            header[name] = {
                "dtype": code or "U8",
                "shape": shape,
                "data_offsets": [size, size + tensor.nbytes],
            }
            size += tensor.nbytes
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._header, self._size = _LENGTH.pack(len(text)) + text, size
        if self._memory is None or len(self._memory) < size:
            self._memory = None
            self._memory = mmap.mmap(-1, size + (1 << 20), flags=mmap.MAP_PRIVATE)
            for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):  # forked workers must not share it
                with contextlib.suppress(OSError):
                    self._memory.madvise(advice)
        buffer = torch.frombuffer(self._memory, dtype=torch.uint8)
        for name, tensor in tensors.items():
            if tensor.numel():
                buffer[slice(*header[name]["data_offsets"])].view(tensor.dtype).view(tensor.shape).copy_(
                    tensor
                )

    def write(self, path: Path) -> dict[str, Any]:
        """Returns the file's entry in the manifest, once it is on the disk."""
        assert self._memory is not None
        digest, data = xxhash.xxh3_128(self._header), memoryview(self._memory)[: self._size]
        with path.open("wb") as file:
            file.write(self._header)
            for start in range(0, self._size, _CHUNK):
                digest.update(data[start : start + _CHUNK])
                file.write(data[start : start + _CHUNK])
            file.flush()
            os.fsync(file.fileno())
        return {"bytes": len(self._header) + self._size, "xxh3_128": digest.hexdigest()}


def checksum(path: Path) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


class TensorFile:
    """Reads byte ranges of one file's tensors."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[str, int] | None = None

    def fill(self, name: str, out: Tensor, offset: int) -> None:
        with self._path.open("rb", buffering=0) as file:
            if self._offsets is None:
                (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                entries = json.loads(file.read(length))
                self._offsets = {
                    key: _LENGTH.size + length + each["data_offsets"][0] for key, each in entries.items()
                }
            file.seek(self._offsets[name] + offset)
            rest = memory_of(out)
            while rest:
                if not (count := file.readinto(rest)):
                    raise OSError(f"{self._path} ends in the middle of {name}")
                rest = rest[count:]
