"""The sockets between the monitor and the other ranks, and the heartbeats on them."""

import hmac
import ipaddress
import selectors
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.monitor import KILLED, Monitor, silence
from torchdist.collectives.control.wire import MAX_FRAME_BYTES, MAX_GREETING_BYTES, Connection, Message

DEFAULT_SILENCE_LIMIT = 45.0
_TICK_SECONDS = 0.1
_GREETING_SECONDS = 60.0


class Link(ABC):
    """A thread that serves connections, apart from the training thread."""

    def __init__(self, silence_limit: float) -> None:
        self._silence_limit = silence_limit
        self._beat_seconds = min(2.0, silence_limit / 8)
        self._selector = selectors.DefaultSelector()
        self._connections: set[Connection] = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="torchdist-link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._thread.join()
        for connection in self._connections:
            connection.close()
        self.drop_sockets()

    def drop_sockets(self) -> None:
        """Also for a forked child, whose copies would hide its parent's death from the peers."""
        for key in list(self._selector.get_map().values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()

    def _watch(self, connection: Connection) -> None:
        self._connections.add(connection)
        self._selector.register(connection.socket, selectors.EVENT_READ, lambda: self._read(connection))

    def _drop(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self._selector.unregister(connection.socket)
        connection.close()
        self._closed(connection)

    def _read(self, connection: Connection) -> None:
        try:
            for message in connection.receive():
                self._received(connection, message)
        except OSError:
            self._drop(connection)

    def _serve(self) -> None:
        last_tick = last_beat = awake_since = time.monotonic()
        while not self._stopping:
            for key, _ in self._selector.select(_TICK_SECONDS / 2):
                key.data()
            now = time.monotonic()
            if now - last_tick < _TICK_SECONDS / 2:
                continue
            if now - last_tick > self._silence_limit / 2:
                awake_since = now  # this process was the frozen one, which says nothing about the others
            last_tick = now
            beat = now - last_beat > self._beat_seconds
            last_beat = now if beat else last_beat
            for connection in list(self._connections):
                connection.flush()
                silent = now - max(connection.last_heard, awake_since) > self._silence_limit
                if beat and not connection.unsent:
                    connection.send({"type": "beat"})
                self._check(connection, silent)
            self._tick()

    @abstractmethod
    def _received(self, connection: Connection, message: Message) -> None: ...

    @abstractmethod
    def _closed(self, connection: Connection) -> None: ...

    @abstractmethod
    def _check(self, connection: Connection, silent: bool) -> None: ...

    @abstractmethod
    def _tick(self) -> None: ...


class MonitorLink(Link):
    """Rank 0's end: one connection from each other rank."""

    def __init__(self, monitor: Monitor, listener: socket.socket, token: str, silence_limit: float) -> None:
        super().__init__(silence_limit)
        self._monitor, self._listener, self._token = monitor, listener, token
        self._ranks: dict[Connection, int] = {}
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, self._accept)

    def _accept(self) -> None:
        try:
            self._watch(Connection(self._listener.accept()[0], MAX_GREETING_BYTES))
        except OSError:
            time.sleep(0.01)  # the caller hung up, or descriptors ran out; a real rank tries again

    def _greet(self, connection: Connection, message: Message) -> None:
        try:
            genuine = hmac.compare_digest(message["token"], self._token)
            process = Process(**message["process"])
            genuine = genuine and 0 < process.rank < self._monitor.world_size
        except (KeyError, TypeError):
            genuine = False
        if not genuine or self._monitor.knows(process.rank):
            raise ConnectionRefusedError("not a new rank of this job")
        address = connection.socket.getsockname()[0].removeprefix("::ffff:")
        if not ipaddress.ip_address(address).is_loopback:
            self._monitor.outward_address = address
        connection.frame_limit = MAX_FRAME_BYTES
        self._ranks[connection] = process.rank
        connection.send({"type": "welcome"})
        self._monitor.admit(process, connection.send)

    def _received(self, connection: Connection, message: Message) -> None:
        rank = self._ranks.get(connection)
        if rank is None:
            self._greet(connection, message)
            return
        if rank in self._monitor.silent:
            self._monitor.set_silent(rank, None)
        if message["type"] != "beat":
            self._monitor.handle(rank, message)

    def _closed(self, connection: Connection) -> None:
        if (rank := self._ranks.pop(connection, None)) is not None:
            self._monitor.lose(rank)

    def _check(self, connection: Connection, silent: bool) -> None:
        rank = self._ranks.get(connection)
        if rank is None:
            if time.monotonic() - connection.opened > _GREETING_SECONDS:
                self._drop(connection)
        elif silent and rank not in self._monitor.silent:
            self._monitor.set_silent(rank, silence(self._silence_limit))

    def _tick(self) -> None:
        self._monitor.tick()


class RankLink(Link):
    """Any other rank's end: one connection to the monitor."""

    def __init__(
        self, connection: Connection, chief: Process, deliver: Callable[[Message], None], silence_limit: float
    ) -> None:
        super().__init__(silence_limit)
        self._chief, self._deliver = chief, deliver
        self._how_it_left = KILLED
        self._silent = False
        self._watch(connection)

    def _received(self, connection: Connection, message: Message) -> None:
        if message["type"] == "farewell":
            self._how_it_left = message["how"]
        elif message["type"] != "beat":
            self._deliver(message)

    def _closed(self, connection: Connection) -> None:
        self._deliver({"type": "silent", "process": vars(self._chief), "how": self._how_it_left})

    def _check(self, connection: Connection, silent: bool) -> None:
        if silent != self._silent:
            self._silent = silent
            how = silence(self._silence_limit) if silent else None
            self._deliver({"type": "silent", "process": vars(self._chief), "how": how})

    def _tick(self) -> None:
        """Nothing here runs on a clock."""
