"""Memory for tables: huge pages, and tensors that grow in place, in address space reserved for them."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import re
import resource
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PAGE = 2 << 20  # a huge page, and the unit in which CUDA maps memory
_ADDRESS_SPACE = 64 << 40  # for all of a process's tables, which is half of what it has
_MOST_ROWS = 1 << 32
_MOST_AHEAD = 64 << 20  # bytes that are taken before they are needed
_CUDA_OUT_OF_MEMORY = 2

_libc = ctypes.CDLL(None)
_libc.mmap.restype = c_void_p


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Call it before the first write. With small pages, nearly every row of a lookup misses the TLB."""
    if tensor.is_cpu and tensor.nbytes >= 2 * _PAGE:
        start = _whole_pages(tensor.data_ptr())
        _advise(start, (tensor.data_ptr() + tensor.nbytes - start) // _PAGE * _PAGE)
    return tensor


def _advise(start: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _libc.madvise(c_void_p(start), c_size_t(size), mmap.MADV_HUGEPAGE)


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def spare_host_memory() -> float:
    """What can be taken, with a margin, before Linux kills a process without a word."""
    found = [math.inf]
    with contextlib.suppress(OSError):
        available = re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
        found += [int(each) * 1024 - _host_memory() // 32 for each in available]
        for path in re.findall(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
            for group in (Path("/sys/fs/cgroup", each) for each in (Path(path), *Path(path).parents)):
                with contextlib.suppress(OSError, ValueError):  # it has no limit
                    limit = int((group / "memory.max").read_text())
                    used = re.findall(
                        r"^(?:anon|shmem) (\d+)", (group / "memory.stat").read_text(), re.MULTILINE
                    )
                    found.append(limit - limit // 32 - sum(map(int, used)))
    return min(found)


class _Reservation:
    """Address space, of which the first `committed` bytes have memory. Its tensors keep it alive."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device, self.committed = size, device, 0
        self.start = self._reserve()

    def _reserve(self) -> int:
        self._whole = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        return self._whole.data_ptr()

    def _commit(self, start: int, size: int) -> None:
        """This base class has it all from the start."""

    def _wrap(self, size: int) -> Tensor:
        vars(self._whole.untyped_storage())["reservation"] = self
        return self._whole[:size]

    def _interface(self, size: int) -> dict[str, Any]:
        return {"shape": (size,), "typestr": "|u1", "data": (self.start, False), "version": 2}

    def first(self, size: int) -> Tensor:
        """That many bytes, as a tensor whose storage is no larger, so that it can be saved or copied."""
        if size > self.committed:
            goal = min(_whole_pages(size + min(size // 16, _MOST_AHEAD)), self.size)
            self._commit(self.start + self.committed, goal - self.committed)
            self.committed = goal
        return self._wrap(size)


class _OnHost(_Reservation):
    """Pages that cannot be touched cost nothing, even where Linux does not overcommit."""

    def _reserve(self) -> int:
        size, flags = c_size_t(self.size + _PAGE), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address = _libc.mmap(None, size, 0, flags, -1, c_size_t(0))
        if address == c_void_p(-1).value:
            raise MemoryError("the process has no address space left")
        weakref.finalize(self, _libc.munmap, c_void_p(address), size).atexit = False
        _advise(_whole_pages(address) + _PAGE, self.size - _PAGE)  # a small tensor keeps to small pages
        return _whole_pages(address)

    def _commit(self, start: int, size: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if size > spare_host_memory() or _libc.mprotect(c_void_p(start), c_size_t(size), access):
            raise MemoryError(f"the host cannot spare another {size >> 20:,} MB")

    def _wrap(self, size: int) -> Tensor:
        return torch.from_numpy(
            np.asarray(SimpleNamespace(__array_interface__=self._interface(size), of=self))
        )


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if (status := getattr(_driver(), name)(*arguments)) == _CUDA_OUT_OF_MEMORY:
        raise MemoryError("the GPU is full")
    if status:
        raise RuntimeError(f"CUDA's {name} failed with error {status}.")


def _release(pid: int, device: torch.device, start: int, size: int, blocks: list[tuple[Any, ...]]) -> None:
    if os.getpid() == pid:
        torch.cuda.synchronize(device)
        for address, length, handle in blocks:
            _call("cuMemUnmap", address, length)
            _call("cuMemRelease", handle)
        _call("cuMemAddressFree", c_uint64(start), c_size_t(size))


class _OnGpu(_Reservation):
    """By CUDA's virtual memory calls, as torch's expandable segments are. torch has no API for them."""

    def _reserve(self) -> int:
        start, self._blocks = c_uint64(), list[tuple[Any, ...]]()
        _call("cuMemAddressReserve", byref(start), c_size_t(self.size), c_size_t(0), c_uint64(0), c_uint64(0))
        weakref.finalize(
            self, _release, os.getpid(), self.device, start.value, self.size, self._blocks
        ).atexit = False
        return start.value

    def _commit(self, start: int, size: int) -> None:
        address, length, handle, zero = c_uint64(start), c_size_t(size), c_uint64(), c_uint64(0)
        properties = (c_int * 8)(1, 0, 1, self.device.index)  # pinned, not shared, on that device
        with torch.cuda.device(self.device):
            try:
                _call("cuMemCreate", byref(handle), length, properties, zero)
            except MemoryError:
                torch.cuda.empty_cache()
                _call("cuMemCreate", byref(handle), length, properties, zero)
            _call("cuMemMap", address, length, c_size_t(0), handle, zero)
            self._blocks.append((address, length, handle))
            _call("cuMemSetAccess", address, length, (c_int * 3)(1, self.device.index, 3), c_size_t(1))

    def _wrap(self, size: int) -> Tensor:
        holder = SimpleNamespace(__cuda_array_interface__=self._interface(size), of=self)
        return torch.as_tensor(holder, device=self.device)


_reservations = weakref.WeakValueDictionary[int, _Reservation]()  # by their starts


def _reserve(size: int, row_bytes: int, device: torch.device) -> _Reservation:
    """Room for all that the device could hold, unless address space is scarce."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    space = _ADDRESS_SPACE if limit == resource.RLIM_INFINITY else min(limit // 4, _ADDRESS_SPACE)
    share = min(
        (space - sum(each.size for each in list(_reservations.values()))) // 64, _MOST_ROWS * row_bytes
    )
    kind, room = _Reservation, 0
    if device.type == "cpu":
        kind, room = _OnHost, _host_memory()
    elif device.type == "cuda" and not torch.version.hip:
        kind, room = _OnGpu, torch.cuda.get_device_properties(device).total_memory
    reservation = kind(_whole_pages(max(2 * size, min(share, room))), device)
    _reservations[reservation.start] = reservation
    return reservation


def resized(tensor: Tensor, rows: int) -> Tensor:
    """Its first rows, and then unwritten ones. Only a tensor that did not come from here is copied.

    Raises MemoryError, or torch's OutOfMemoryError, if there is no room.
    """
    shape, row_bytes = tensor.shape[1:], math.prod(tensor.shape[1:]) * tensor.itemsize
    if not rows:
        return tensor.new_empty(0, *shape)
    reservation = _reservations.get(tensor.data_ptr())
    if reservation is not None and rows * row_bytes <= reservation.size:
        return reservation.first(rows * row_bytes).view(tensor.dtype).view(rows, *shape)
    memory = _reserve(rows * row_bytes, row_bytes, tensor.device).first(rows * row_bytes)
    result = memory.view(tensor.dtype).view(rows, *shape)
    result[: len(tensor)] = tensor.detach()[:rows]
    return result


def extended(tensor: Tensor, more: Tensor) -> Tensor:
    """With those rows after its own."""
    result = resized(tensor, len(tensor) + len(more))
    result[len(tensor) :] = more
    return result
