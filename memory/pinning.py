"""Storages whose address is held where torch cannot see it."""

import functools
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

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


def _note_exports() -> None:
    """CuPy and Numba take an address this way, which leaves no trace on the tensor."""
    plain: Any = vars(Tensor)["__cuda_array_interface__"].fget

    @functools.wraps(plain)
    def export(tensor: Tensor) -> Any:
        interface = plain(tensor)
        reasons.setdefault(tensor.untyped_storage(), "exported through __cuda_array_interface__")
        return interface

    Tensor.__cuda_array_interface__ = property(export)  # type: ignore[assignment,method-assign]


if torch.backends.cuda.is_built():
    _note_exports()
