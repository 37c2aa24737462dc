"""The user's line behind a call, for messages."""

import contextlib
import functools
import os
import sys
import warnings
from types import FrameType

from torchdist.errors import TorchdistWarning
from torchdist.status.protocol import printable

_LIBRARIES = ("torchdist.", "torch.", contextlib.__name__)


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(2), 2
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


@functools.lru_cache(maxsize=256)
def _file_name(path: str) -> str:
    return printable(os.path.basename(path))


def user_line() -> str:
    """In this thread."""
    frame, _ = _user_frame()
    return f"{_file_name(frame.f_code.co_filename)}:{frame.f_lineno}"


def own_line(frame: FrameType) -> str:
    """In another thread's stack, which may end inside Python's own library, as in a wait for a worker."""
    while frame.f_back is not None and (
        (module := frame.f_globals.get("__name__", "")).startswith(_LIBRARIES)
        or module.partition(".")[0] in sys.stdlib_module_names
    ):
        frame = frame.f_back
    return f"{_file_name(frame.f_code.co_filename)}:{frame.f_lineno}"


def warn(message: str) -> None:
    warnings.warn(message, TorchdistWarning, stacklevel=_user_frame()[1])
