"""Safetensors files, written from a buffer that is reused.

The library cannot do that, and a save must neither hold the GIL nor allocate its share twice.
"""

import contextlib
import json
import mmap
import struct
from typing import Any

import torch
import xxhash
from torch import Tensor

from torchdist.checkpoint.storage.base import Contents

LENGTH = struct.Struct("<Q")  # of the header, with which a file starts
CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8", torch.bool: "BOOL",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip

_HINTS = ("MADV_HUGEPAGE", "MADV_DONTFORK")  # Linux's. Forked workers need not share the buffer
_BLOCKS = 512  # in a file, unless their size would leave the bounds below
_LEAST_BLOCK, _MOST_BLOCK = 1 << 16, 1 << 22


class Stage:
    """A copy of some tensors, laid out as their file, so that training can go on while it is written."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None

    def fill(self, tensors: dict[str, Tensor]) -> Contents:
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
        if self._memory is None or len(self._memory) < size:
            self._memory = None
            self._memory = mmap.mmap(-1, size + (1 << 20), flags=mmap.MAP_PRIVATE)
            for hint in _HINTS:
                with contextlib.suppress(AttributeError, OSError):
                    self._memory.madvise(getattr(mmap, hint))
        buffer = torch.frombuffer(self._memory, dtype=torch.uint8)
        for name, tensor in tensors.items():
            if tensor.numel():
                buffer[slice(*header[name]["data_offsets"])].view(tensor.dtype).view(tensor.shape).copy_(
                    tensor
                )
        return Contents([LENGTH.pack(len(text)) + text, memoryview(self._memory)[:size]])


def checksum(*parts: memoryview) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def describe(contents: Contents) -> dict[str, Any]:
    """The file's entry in the manifest. Each block has a checksum, so that a part can be checked alone."""
    block = min(max(1 << (len(contents) // _BLOCKS).bit_length(), _LEAST_BLOCK), _MOST_BLOCK)
    sums = [checksum(*contents.views(start, start + block)) for start in range(0, len(contents), block)]
    return {"bytes": len(contents), "block_bytes": block, "blocks": sums}
