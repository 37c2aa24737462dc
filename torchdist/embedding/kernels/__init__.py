"""The loops over rows: compiled for CPUs, and in torch operations for everything else.

`reference` defines what each does. All index tensors are contiguous int64.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from torchdist.callsite import warn
from torchdist.embedding.kernels import reference


@functools.cache
def _compiled() -> Any:
    try:
        return importlib.import_module("torchdist.embedding.kernels.compiled")
    except (ImportError, RuntimeError) as error:
        warn(
            f"Tables will be several times slower, since Numba cannot be used ({error}). Reinstall it with "
            "pip."
        )
        return reference


def for_tensor(tensor: Tensor) -> Any:
    fits = (
        tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.float64, torch.int64)
        and tensor.is_contiguous()
    )
    return _compiled() if fits else reference
