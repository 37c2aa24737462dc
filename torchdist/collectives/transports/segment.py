"""A group's shared memory on one host. It never has a name, so nothing outlives its last user."""

import ctypes
import mmap
import os
import platform
import tempfile
import threading

DIRECTORY = "/dev/shm"
LOG_BYTES = 1 << 20
_LINE = 64  # one cache line for each counter, so that writers do not disturb each other

_libc = ctypes.PyDLL(None)  # keeps the GIL: none of these calls blocks
_private = threading.Semaphore(0)


def _no_fence() -> None:
    """x86 keeps stores in order, and loads too."""


def _lock_fence() -> None:
    """A release and then an acquire, which nothing may cross on Arm."""
    _private.release()
    _private.acquire()


fence = _no_fence if platform.machine() in ("x86_64", "AMD64") else _lock_fence


def _slot_bytes(members: int) -> int:
    # Small enough to stay in the cache between one member's write and another's read.
    return max(64 << 10, min(2 << 20, (8 << 20) // members // 4096 * 4096))


def _header_bytes(members: int) -> int:
    return -(-(2 + 2 * members) * _LINE // 4096) * 4096


def bytes_needed(members: int) -> int:
    return _header_bytes(members) + LOG_BYTES + 2 * members * _slot_bytes(members)


class Segment:
    """A lock, the log of calls with its cursors, a counter for each member, and two slots for each."""

    def __init__(self, descriptor: int, members: int) -> None:
        self.members = members
        self.slot_bytes = _slot_bytes(members)
        self.memory = mmap.mmap(descriptor, bytes_needed(members))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        header = _header_bytes(members)
        view = memoryview(self.memory)
        lines = view[:header].cast("Q")[:: _LINE // 8]
        self.log_head = lines[1:2]
        self.log_tails = lines[2 : 2 + members]
        self.arrivals = lines[2 + members : 2 + 2 * members]
        self.log = view[header : header + LOG_BYTES]
        self.slots_offset = header + LOG_BYTES
        self._lock = ctypes.c_void_p(self.address)

    def try_lock(self) -> bool:
        return bool(_libc.sem_trywait(self._lock) == 0)

    def unlock(self) -> None:
        _libc.sem_post(self._lock)


def create(members: int) -> tuple[Segment, int]:
    """The segment, and a descriptor to keep open until the others have attached."""
    with tempfile.TemporaryFile(dir=DIRECTORY) as file:
        # Reserved now: touching a page that a full tmpfs cannot supply is a SIGBUS.
        os.posix_fallocate(file.fileno(), 0, bytes_needed(members))
        segment = Segment(file.fileno(), members)
        if _libc.sem_init(segment._lock, 1, 1) != 0:
            raise OSError("semaphores cannot be shared between processes here")
        return segment, os.dup(file.fileno())


def attach(pid: int, descriptor: int, inode: int, members: int) -> Segment:
    with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise OSError(f"pid {pid} no longer holds the group's memory")
        return Segment(file.fileno(), members)
