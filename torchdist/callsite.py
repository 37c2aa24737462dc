"""The user's line behind a call, for messages."""

import contextlib
import os
import sys
import warnings
from types import FrameType

from torchdist.errors import TorchdistWarning

_LIBRARIES = ("torchdist.", "torch.", contextlib.__name__)


def _user_frame(start: FrameType | None = None) -> tuple[FrameType, int]:
    frame, depth = start or sys._getframe(2), 2
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line(start: FrameType | None = None) -> str:
    """In this thread, or in the stack that ends at that frame."""
    frame, _ = _user_frame(start)
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"


def warn(message: str) -> None:
    warnings.warn(message, TorchdistWarning, stacklevel=_user_frame()[1])
