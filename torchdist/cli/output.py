"""Passes the children's output on, a line at a time, each marked with whose it is."""

import contextlib
import os
import selectors
from collections import deque
from typing import IO

_LONGEST = 1 << 16


class Stream:
    """One child's stdout or stderr, with its latest lines."""

    def __init__(self, pipe: IO[bytes], label: str, target: int) -> None:
        self.pipe, self._prefix, self._target = pipe, f"[{label}] ".encode(), target
        self._rest = b""
        self.tail: deque[str] = deque(maxlen=200)
        os.set_blocking(pipe.fileno(), False)

    def pump(self) -> bool | None:
        """Whether anything came. None at the end."""
        try:
            data = os.read(self.pipe.fileno(), _LONGEST)
        except BlockingIOError:
            return False
        self._rest += data
        if self._rest and (not data or len(self._rest) > 4 * _LONGEST):
            self._rest += b"\n"
        whole = self._rest[: max(self._rest.rfind(b"\n"), self._rest.rfind(b"\r", 0, -1)) + 1]
        self._rest = self._rest[len(whole) :]
        lines = whole.splitlines(keepends=True)
        self.tail.extend(line.decode(errors="replace").rstrip() for line in lines[-200:])
        text = b"".join(self._prefix + line for line in lines)
        with contextlib.suppress(OSError):  # the job does not depend on a reader
            while text:
                text = text[os.write(self._target, text) :]
        return True if data else None


class Relay:
    """Reads all the children's streams, without blocking on any."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def add(self, pipe: IO[bytes] | None, label: str, target: int) -> Stream:
        assert pipe is not None
        stream = Stream(pipe, label, target)
        self._selector.register(pipe, selectors.EVENT_READ, stream)
        return stream

    def pump(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if key.data.pump() is None:
                self._close(key.data)

    def drain(self, stream: Stream) -> None:
        """Of a child that has ended, though a stray grandchild may hold the pipe open."""
        if not stream.pipe.closed:
            for _ in range(64):
                if not stream.pump():
                    break
            self._close(stream)

    def _close(self, stream: Stream) -> None:
        self._selector.unregister(stream.pipe)
        stream.pipe.close()
