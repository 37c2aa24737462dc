"""Moves tensors between the host and a CUDA GPU with few waits, since each leaves the GPU idle."""

import ctypes
import functools

import torch
from torch import Tensor

from torchdist.memory.allocator import is_capturing

_RELAXED_CAPTURE_MODE = 2


def ignore_other_threads_captures() -> None:
    """By default, any thread that asks about an event breaks a capture. torch has no Python call for this."""
    name = f"{'hip' if torch.version.hip else 'cuda'}ThreadExchangeStreamCaptureMode"
    if exchange := getattr(ctypes.CDLL(None), name, None):  # absent if torch has its runtime linked in
        exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))


def act_for(stream: torch.cuda.Stream) -> None:
    """Have one of our own threads queue its work where the thread that it serves would have."""
    ignore_other_threads_captures()
    torch.cuda.set_stream(stream)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _uploads(tensor: Tensor, device: torch.device) -> bool:
    return device.type == "cuda" and tensor.is_cpu and _is_plain(tensor) and not tensor.requires_grad


def pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=True)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)` that does not wait for a GPU. The caller may change the tensor at once."""
    if _uploads(tensor, device):
        return pinned_like(tensor).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def send_ahead(tensor: Tensor, device: torch.device, is_fresh: bool) -> Tensor:
    """Copy a batch's tensor to the device. On a GPU the copy overlaps the work that is already queued.

    Unless it `is_fresh`, its owner may refill it before the GPU has read it, so even pinned memory is copied.
    """
    if not _uploads(tensor, device) or is_capturing():
        return tensor.to(device, non_blocking=device.type != "cpu")
    if torch.cuda.get_allocator_backend() == "pluggable":  # it may ignore `record_stream`
        return to_device(tensor, device)
    copying, computing = _copying_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        sent = (
            tensor.to(device, non_blocking=True)
            if is_fresh and tensor.is_pinned()
            else to_device(tensor, device)
        )
    computing.wait_stream(copying)
    sent.record_stream(computing)
    return sent


class Downloads:
    """Copies of many tensors on the host, for one wait. Read none of them before `wait`."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()

    def start(self, tensor: Tensor) -> Tensor:
        if not (tensor.is_cuda and _is_plain(tensor)):
            return tensor.cpu()
        self._devices.add(tensor.device)
        return tensor.to("cpu", non_blocking=True, memory_format=torch.contiguous_format)

    def wait(self) -> None:
        while self._devices:
            torch.cuda.current_stream(self._devices.pop()).synchronize()


class Arrival:
    """A copy of a tensor on its way to the host. Reading it waits for nothing that was queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self.event = tensor, None
        if tensor.is_cuda:
            self._copy = tensor.to("cpu", non_blocking=True)
            self.event = torch.cuda.current_stream(tensor.device).record_event()

    def is_here(self) -> bool:
        return self.event is None or self.event.query()

    def read(self) -> Tensor:
        if self.event is not None:
            self.event.synchronize()
            self.event = None
        return self._copy.cpu()
