"""Messages on a socket: a JSON object and, beside it, raw bytes. Nothing is unpickled."""

import contextlib
import hmac
import json
import socket
import struct
import threading
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from torchdist import clock

# "type" names the message. "blob", if present, holds bytes.
Message = dict[str, Any]

Blob = TypeVar("Blob", bytes, bytearray)

MAX_FRAME_BYTES = 256 << 20
MAX_GREETING_BYTES = 4096
_HEADER = struct.Struct("<II")


def encode(message: Message) -> bytes:
    blob: bytes = message.get("blob", b"")
    text = json.dumps({**message, "blob": None}).encode()
    return _HEADER.pack(len(text), len(blob)) + text + blob


def split(blob: Blob, sizes: list[int]) -> list[Blob]:
    return [blob[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def is_token(given: object, token: str) -> bool:
    """`given` may come from a stranger."""
    return isinstance(given, str) and given.isascii() and hmac.compare_digest(given, token)


class Connection:
    """A socket whose `send` never blocks, so that a frozen peer cannot freeze its sender."""

    def __init__(self, sock: socket.socket, frame_limit: int = MAX_FRAME_BYTES) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.frame_limit = frame_limit
        self.opened = self.last_heard = clock.now()
        self.unsent = bytearray()
        self._unread = bytearray()
        self._sending = threading.RLock()

    def send(self, message: Message) -> None:
        self.send_frame(encode(message))

    def send_frame(self, frame: bytes) -> None:
        with self._sending:
            self.unsent += frame
            self.flush()

    def hold(self, message: Message) -> None:
        """It leaves with the next `send` or `flush`."""
        with self._sending:
            self.unsent += encode(message)

    def flush(self) -> None:
        with self._sending:
            try:
                while self.unsent:
                    del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                pass
            except OSError:
                self.unsent.clear()  # the reader sees the same fault, and reports it

    def receive(self) -> list[Message]:
        """The messages that have arrived. Raises OSError once the peer is gone or talks nonsense."""
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionResetError("the connection was closed")
        self.last_heard = clock.now()
        self._unread += data
        messages = []
        while len(self._unread) >= _HEADER.size:
            text_size, blob_size = _HEADER.unpack_from(self._unread)
            if text_size + blob_size > self.frame_limit:
                raise ConnectionError("the frame is too large")
            middle = _HEADER.size + text_size
            if len(self._unread) < middle + blob_size:
                break
            try:
                message = json.loads(self._unread[_HEADER.size : middle])
                message["blob"] = self._unread[middle : middle + blob_size]
            except (ValueError, TypeError, RecursionError) as error:
                raise ConnectionError("the frame is malformed") from error
            del self._unread[: middle + blob_size]
            messages.append(message)
        return messages

    def close(self) -> None:
        self.flush()
        # Closing with input unread sends a reset, which can cost the peer our last words.
        with contextlib.suppress(OSError):
            while self.socket.recv(1 << 16):
                pass
        self.socket.close()
