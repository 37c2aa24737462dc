"""A tensor's memory as plain bytes, and back."""

import ctypes
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def is_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor"  # importing the class takes a second


def local(tensor: Tensor) -> Tensor:
    """The plain tensor in which this rank keeps a DTensor's values. `to_local` would go through autograd."""
    held: Any = tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
    found: Tensor = held.wait() if type(held).__name__ == "AsyncCollectiveTensor" else held
    return found


def dense(tensor: Tensor) -> Tensor:
    """The tensor with its memory holding exactly its values, in order."""
    if type(tensor) is not Tensor:
        if is_dtensor(tensor):
            raise TypeError("A DTensor is one rank's part of a tensor. Pass its full_tensor() or to_local().")
        tensor = local(tensor)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


def as_bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element or none may have any stride, which a view refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def as_one(pieces: Sequence[Tensor]) -> Tensor | None:
    """A view of these bytes, if they lie end to end."""
    if all(
        before.untyped_storage() is after.untyped_storage()
        and before.data_ptr() + len(before) == after.data_ptr()
        for before, after in pairwise(pieces)
    ):
        return pieces[0].as_strided((sum(map(len, pieces)),), (1,))
    return None


def memory_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, which it keeps alive. `numpy()` would pin its size for good."""
    if not tensor.numel():
        return memoryview(bytearray())
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")


def from_bytes(data: bytes | bytearray | memoryview) -> Tensor:
    """A copy, as uint8."""
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def split_into(source: Tensor, outs: Sequence[Tensor]) -> None:
    """Copy its rows to these tensors in turn, in one kernel."""
    # On CUDA, torch divides by each one's size.
    if filled := [out for out in outs if out.numel()]:
        torch.split_with_sizes_copy(source, [len(out) for out in filled], out=filled)


def is_writable(tensor: Tensor) -> bool:
    """Sparse buffers and expanded views are constants that cannot be written in place."""
    return tensor.layout == torch.strided and (0 not in tensor.stride() or tensor.numel() <= 1)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
