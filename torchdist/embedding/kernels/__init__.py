"""The loops over ids and rows: Numba's for CPUs, Triton's for GPUs, and torch operations for the rest.

`reference` defines what each kernel does, and `forms` what it takes.
"""

import functools
import importlib
import logging
from typing import Any

import torch
from torch import Tensor

from torchdist import arguments
from torchdist.callsite import warn
from torchdist.embedding.kernels import reference
from torchdist.errors import quote

logger = logging.getLogger("torchdist")

_COMPILED_DTYPES = (torch.float32, torch.float64, torch.int64)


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


@functools.cache
def _for_gpu(device: torch.device) -> Any:
    if arguments.variable("TORCHDIST_TRITON").lower() in ("0", "false", "no", "off"):
        return reference
    try:
        launching = importlib.import_module("torchdist.embedding.kernels.launching")
        launching.check(device)
    except Exception as error:
        logger.warning("torchdist: tables will be slower, since Triton cannot be used (%s)", quote(error))
        return reference
    return launching


def for_tensor(tensor: Tensor) -> Any:
    """The module of kernels for a table, or for keys."""
    if tensor.is_cuda:
        return _for_gpu(tensor.device)
    fits = tensor.is_cpu and tensor.dtype in _COMPILED_DTYPES
    return _compiled() if fits else reference


def index_device(weight: Tensor) -> torch.device:
    """Where a growing table's index is kept. In torch operations, every probe would wait for a GPU."""
    return torch.device("cpu") if for_tensor(weight) is reference else weight.device
