"""A worker's sign of life. Without it, a worker that is still connected is paused or cut off."""

import contextlib
import threading
from collections.abc import Callable

import zmq

from torchdist.strategies.parameter_server.rpc.reaching import Address

BEAT = b"!"
LOST_SECONDS = 2.0
_BEAT_SECONDS = 0.5


class Pulse:
    """A thread with a connection of its own to each server, which carries nothing else."""

    def __init__(self, connect: Callable[[Address], zmq.Socket[bytes]]) -> None:
        self.addresses: dict[int, Address] = {}  # by server. Any thread may change them
        self._connect, self._is_over = connect, threading.Event()
        self._thread = threading.Thread(target=self._beat, name="torchdist-pulse", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        sockets: dict[Address, zmq.Socket[bytes]] = {}
        while not self._is_over.wait(_BEAT_SECONDS):
            wanted = set(self.addresses.copy().values())
            for address in sockets.keys() - wanted:
                sockets.pop(address).close(linger=0)
            for address in wanted:
                socket = sockets[address] = sockets.get(address) or self._connect(address)
                with contextlib.suppress(zmq.Again):
                    socket.send(BEAT, zmq.DONTWAIT)
                    while True:  # the server's probes
                        socket.recv(zmq.DONTWAIT)
        for socket in sockets.values():
            socket.close(linger=0)

    def close(self) -> None:
        self._is_over.set()
        self._thread.join()
