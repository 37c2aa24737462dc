"""Sockets at which a process answers on other threads, so that it does while it is busy or stuck."""

import contextlib
import errno
import os
import socket
import threading
import time
from collections.abc import Callable


def listening_socket(loopback: bool) -> socket.socket:
    """On a free port."""
    if not loopback and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("127.0.0.1" if loopback else "", 0), backlog=4096)


class Listener:
    """Attends to each caller on a thread of its own. Unlike `socketserver`, it stops with no polling."""

    def __init__(self, listening: socket.socket, attend: Callable[[socket.socket], None], name: str) -> None:
        self._socket, self._attend, self._pid = listening, attend, os.getpid()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()
        _open.add(self)

    def _serve(self) -> None:
        while True:
            try:
                caller = self._socket.accept()[0]
            except OSError as error:
                if error.errno in (errno.EINVAL, errno.EBADF):  # it has been shut down
                    return
                time.sleep(0.01)  # the caller hung up, or descriptors have run out for now
            else:
                threading.Thread(target=self._attend_to, args=(caller,), name="caller", daemon=True).start()

    def _attend_to(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError, ValueError):
            self._attend(caller)

    def close(self) -> None:
        was_open = self in _open
        _open.discard(self)
        if was_open and os.getpid() == self._pid:
            self._socket.shutdown(socket.SHUT_RDWR)  # which wakes `accept`
            self._thread.join()
        self._socket.close()


_open: set[Listener] = set()


def _close_all() -> None:
    for listener in list(_open):
        listener.close()


os.register_at_fork(after_in_child=_close_all)  # or a loader's worker would hide its parent's death
