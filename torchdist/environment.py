"""Environment variables that are set for a while, in a process whose other threads may be reading them."""

import contextlib
import ctypes
import itertools
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

_lock = threading.Lock()
_libc = ctypes.PyDLL(None)  # whose calls keep the GIL
_libc.strdup.restype, _libc.malloc.restype = ctypes.c_void_p, ctypes.c_void_p


def _add(variables: Mapping[str, str]) -> None:
    """Append them to C's `environ`, by pointing it at a longer copy.

    Before glibc 2.41, setenv frees the array to make room, which crashes a thread that is inside getenv.
    torch and NCCL call that often, without the GIL. Changing or removing a variable frees nothing.
    """
    environ = ctypes.c_void_p.in_dll(_libc, "environ")
    added = [_libc.strdup(os.fsencode(f"{name}={value}")) for name, value in variables.items()]
    present: Any = ctypes.cast(environ, ctypes.POINTER(ctypes.c_void_p))
    entries: list[Any] = [*itertools.takewhile(bool, present), *added, None]
    # C's memory, and never freed: it is still read after Python has released its own at exit.
    kind = ctypes.c_void_p * len(entries)
    copy = kind.from_address(_libc.malloc(ctypes.sizeof(kind)))
    copy[:] = entries
    environ.value = ctypes.addressof(copy)


def unchosen(variables: Mapping[str, str]) -> dict[str, str]:
    """Those of the variables that the user has not set."""
    return {name: value for name, value in variables.items() if name not in os.environ}


@contextlib.contextmanager
def setting(variables: Mapping[str, str]) -> Iterator[None]:
    """Set them inside the block, and put back what was there afterwards."""
    with _lock:
        before = {name: os.environ.get(name) for name in variables}
        if new := unchosen(variables):
            _add(new)
        os.environ.update(variables)
    try:
        yield
    finally:
        with _lock:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
