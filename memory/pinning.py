"""Storages whose address is held where torch cannot see it."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from torchdist.memory import patches
from torchdist.memory.patches import Change

T = TypeVar("T", bound=Tensor)

reasons: "weakref.WeakKeyDictionary[UntypedStorage, str]" = weakref.WeakKeyDictionary()


def pin(tensor: T) -> T:
    """Never move this tensor, or any that shares its memory."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise TypeError(
            f"pin takes a dense tensor, not {type(tensor).__name__}. Pin each of a model's in turn."
        )
    reasons[tensor.untyped_storage()] = "pinned"
    return tensor


def _note_export(export: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """CuPy and Numba take an address this way, which leaves no trace on the tensor."""
    interface = export(tensor)
    reasons.setdefault(tensor.untyped_storage(), "exported through __cuda_array_interface__")
    return interface


if torch.backends.cuda.is_built():
    patches.wrap(Change.EXPORTS, Tensor, "__cuda_array_interface__", _note_export)
