"""Whether a TPU was asked for, and whether torch_xla is there to drive it. Nothing here imports it."""

import contextlib
import glob
import os
import sys
from importlib import metadata
from pathlib import Path

import torch

from torchdist.arguments import variable
from torchdist.cluster import ancestry

_SIGNS_OF_LOCAL = ("TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", "TPU_ACCELERATOR_TYPE", "MEGASCALE_NUM_SLICES")
_INSTALL = "pip install 'torch==2.9.*' 'torch_xla[tpu]==2.9.*'"
# The PCI ids by which torch_xla 2.9 counts a host's chips.
_VENDOR, _CHIPS = "0x1ae0", {"0x0027", "0x005e", "0x0063", "0x006f", "0x0056", "0x0062", "0x0076"}
_WAS_CHOSEN_FIRST = "PJRT_DEVICE" in os.environ and "torch_xla" not in sys.modules


def is_device_chosen() -> bool:
    """Whether PJRT_DEVICE means anything. Importing torch_xla sets it to CPU on a host that has no TPU."""
    if variable("PJRT_DEVICE") != "CPU" or "torch_xla" not in sys.modules:
        return bool(variable("PJRT_DEVICE"))
    return (
        _WAS_CHOSEN_FIRST or bool(variable("CPU_NUM_DEVICES")) or ancestry.started_with("self", "PJRT_DEVICE")
    )


def has_chips() -> bool:
    """A plain Cloud TPU VM sets no variable."""
    for vendor in map(Path, glob.glob("/sys/bus/pci/devices/*/vendor")):
        with contextlib.suppress(OSError):
            if (
                vendor.read_text().strip() == _VENDOR
                and vendor.with_name("device").read_text().strip() in _CHIPS
            ):
                return True
    return False


def address(setting: str | None, by_chips: bool = True) -> str | None:
    is_local = is_device_chosen() or any(map(variable, _SIGNS_OF_LOCAL)) or (by_chips and has_chips())
    return setting or variable("TPU_NAME") or ("local" if is_local else None)


def require_address(setting: str | None) -> str:
    if (found := address(setting)) is None:
        raise ValueError(
            "The tpu strategy needs to know which TPU. On a TPU VM, pass --tpu=local or tpu='local', or set "
            "TORCHDIST_TPU or TPU_NAME."
        )
    return found


def require_torch_xla() -> None:
    """Before importing it, since one built for another torch fails on a missing symbol."""
    try:
        version = metadata.version("torch_xla")
    except metadata.PackageNotFoundError:
        raise ImportError(
            f"The tpu strategy needs torch_xla, which is not installed. Run: {_INSTALL}"
        ) from None
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise ImportError(
            f"torch_xla {version} does not work with torch {torch.__version__}. Run: {_INSTALL}"
        )
