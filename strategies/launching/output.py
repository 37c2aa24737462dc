"""Passes the children's output on, a line at a time, each marked with whose it is."""

import contextlib
import os
import selectors
import time
from collections import deque
from pathlib import Path
from typing import IO

_LONGEST = 1 << 16
_PROMPT_SECONDS = 0.1  # for which the chief's unfinished line is held back


def _write(descriptor: int, text: bytes) -> None:
    with contextlib.suppress(OSError):  # the job does not depend on a reader, or on room for its log
        while text:
            text = text[os.write(descriptor, text) :]


class Stream:
    """One child's stdout or stderr, with its latest lines."""

    def __init__(
        self, pipe: IO[bytes], tag: bytes, target: int, log: IO[bytes] | None, prompts: bool
    ) -> None:
        self.pipe, self.tag, self.target, self.log, self.prompts = pipe, tag, target, log, prompts
        self.rest = b""  # of a line that has not ended
        self.heard_at, self.has_ended = 0.0, False
        self.tail: deque[tuple[float, str]] = deque(maxlen=200)  # each with the time at which it came
        os.set_blocking(pipe.fileno(), False)

    def read(self) -> bytes | None:
        """The lines that have been completed. None if nothing came."""
        try:
            data = os.read(self.pipe.fileno(), _LONGEST)
        except BlockingIOError:
            return None
        if self.log is not None:
            _write(self.log.fileno(), data)
        self.rest, self.heard_at = self.rest + data, time.monotonic()
        self.has_ended = not data
        if self.rest and (not data or len(self.rest) > 4 * _LONGEST):
            self.rest += b"\n"
        whole = self.rest[: max(self.rest.rfind(b"\n"), self.rest.rfind(b"\r", 0, -1)) + 1]
        self.rest = self.rest[len(whole) :]
        self.tail.extend((self.heard_at, line.decode(errors="replace")) for line in whole.splitlines()[-200:])
        return whole


class Relay:
    """Reads all the children's streams, without blocking on any."""

    def __init__(self, tags: bool, log_dir: Path | None) -> None:
        self._tags, self._log_dir = tags, log_dir
        self._selector = selectors.DefaultSelector()
        self._unfinished: Stream | None = None  # whose line the console is in

    def add(self, pipe: IO[bytes] | None, label: str, target: int, prompts: bool = False) -> Stream:
        """With `prompts`, an unfinished line is shown too, as a debugger's is."""
        assert pipe is not None
        name = f"{label.replace(' ', '-')}.log"
        log = None if self._log_dir is None else (self._log_dir / name).open("ab", buffering=0)
        stream = Stream(pipe, f"[{label}] ".encode() * self._tags, target, log, prompts)
        self._selector.register(pipe, selectors.EVENT_READ, stream)
        return stream

    def end_line(self) -> None:
        if self._unfinished is not None:
            _write(self._unfinished.target, b"\n")
            self._unfinished = None

    def _show(self, stream: Stream, text: bytes) -> None:
        if not text:
            return
        if self._unfinished is not stream:
            self.end_line()
        tagged = b"".join(stream.tag + line for line in text.splitlines(keepends=True))
        _write(stream.target, tagged[len(stream.tag) :] if self._unfinished else tagged)
        self._unfinished = None if text.endswith((b"\n", b"\r")) else stream

    def _pass_on(self, stream: Stream) -> bool:
        """Whether more may be waiting."""
        self._show(stream, (lines := stream.read()) or b"")
        return lines is not None and not stream.has_ended

    def pump(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            self._pass_on(key.data)
            if key.data.has_ended:
                self._close(key.data)
        for stream in (key.data for key in self._selector.get_map().values()):
            if stream.prompts and stream.rest and time.monotonic() > stream.heard_at + _PROMPT_SECONDS:
                self._show(stream, stream.rest)
                stream.rest = b""

    def drain(self, stream: Stream) -> None:
        """Of a child that has ended, though a stray grandchild may hold the pipe open."""
        if not stream.pipe.closed:
            for _ in range(64):
                if not self._pass_on(stream):
                    break
            self._close(stream)

    def _close(self, stream: Stream) -> None:
        if self._unfinished is stream:
            self.end_line()
        self._selector.unregister(stream.pipe)
        stream.pipe.close()
        if stream.log is not None:
            stream.log.close()
