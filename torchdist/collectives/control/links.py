"""What both ends of the monitor's connections share: a thread that serves sockets, and beats on them."""

import math
import selectors
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from torchdist import activity, clock
from torchdist.collectives.control import liveness
from torchdist.collectives.control.listeners import listening_socket
from torchdist.collectives.control.monitor import CUT_OFF, KILLED
from torchdist.collectives.control.wire import MAX_GREETING_BYTES, Connection, Message

_TICK_SECONDS = 0.1
_MANY = 64  # connections, which are then looked over only at each beat
_GREETING_SECONDS = 60.0
FAREWELL_SECONDS = 5.0  # for what is still unsent on leaving


class Link(ABC):
    """A thread that serves connections, apart from the training thread."""

    def __init__(self, token: str, timeout: float) -> None:
        self.token, self._timeout = token, timeout
        self.limit_silence(liveness.silence_limit())
        self.heard: dict[Connection, float] = {}  # in real time, which counts suspensions too
        self._lapsed_at: float | None = None
        self._selector = selectors.DefaultSelector()
        self.connections: set[Connection] = set()
        self.stopping = False
        self._thread = threading.Thread(target=self._serve, name="torchdist-link", daemon=True)

    def limit_silence(self, seconds: float) -> None:
        self.silence_limit = seconds
        self.beat_seconds = min(2.0, max(1.0, min(seconds, self._timeout)) / 8)

    @property
    def has_lapsed(self) -> bool:
        """Whether some peer has lately gone unheard for so long that it may have given this process up."""
        oldest = min(self.heard.copy().values(), default=time.monotonic())
        return self._lapsed_at is not None or time.monotonic() - oldest > self.silence_limit

    def _note_heard(self, connection: Connection) -> None:
        """A lapse is over only once the peer has kept talking, since old beats may have been on their way."""
        now = time.monotonic()
        if now - self.heard.get(connection, now) > self.silence_limit:
            self._lapsed_at = now
        elif self._lapsed_at is not None and now - self._lapsed_at > self.silence_limit:
            self._lapsed_at = None
        self.heard[connection] = now

    def start(self) -> None:
        self._thread.start()

    def listen(self, loopback: bool) -> int:
        """On one more port, which it returns."""
        listener = listening_socket(loopback)
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))
        port: int = listener.getsockname()[1]
        return port

    def _accept(self, listener: socket.socket) -> None:
        try:
            self.watch(Connection(listener.accept()[0], MAX_GREETING_BYTES))
        except OSError:
            time.sleep(0.01)  # the caller hung up, or descriptors ran out; a real rank tries again

    def drop_if_no_greeting(self, connection: Connection) -> None:
        if clock.now() - connection.opened > _GREETING_SECONDS:
            self.drop(connection)

    def stop(self) -> None:
        self.stopping = True
        self._thread.join()
        self.wind_up()
        deadline = time.monotonic() + FAREWELL_SECONDS
        for connection in self.connections:
            while connection.unsent and time.monotonic() < deadline:
                time.sleep(0.001)
                connection.flush()
            connection.close()
        self.drop_sockets()

    def drop_sockets(self) -> None:
        """Also for a forked child, whose copies would hide its parent's death from the peers."""
        for key in list(self._selector.get_map().values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()

    def watch(self, connection: Connection) -> None:
        self.connections.add(connection)
        self._selector.register(connection.socket, selectors.EVENT_READ, lambda: self._read(connection))

    def unwatch(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self.heard.pop(connection, None)
        self._selector.unregister(connection.socket)

    def drop(self, connection: Connection, how: str = KILLED) -> None:
        self.unwatch(connection)
        connection.close()
        self.on_closed(connection, how)

    def _read(self, connection: Connection) -> None:
        if connection not in self.connections:  # its rank has just moved to another
            return
        self._note_heard(connection)
        try:
            for message in connection.receive():
                if connection in self.connections:
                    self.on_message(connection, message)
        except OSError as error:
            self.drop(connection, KILLED if isinstance(error, ConnectionError) else CUT_OFF)

    def _serve(self) -> None:
        self.serve_until(lambda: self.stopping, math.inf)

    def serve_until(self, is_over: Callable[[], bool], seconds: float) -> None:
        start = last_tick = last_beat = time.monotonic()
        while not is_over() and last_tick - start < seconds:
            for key, _ in self._selector.select(_TICK_SECONDS / 2):
                key.data()
            now = time.monotonic()
            if now - last_tick < _TICK_SECONDS / 2:
                continue
            last_tick = now
            beat = now - last_beat > self.beat_seconds
            last_beat = now if beat else last_beat
            for connection in [each for each in self.connections if each.unsent]:
                connection.flush()
            if beat:
                self.beat({"type": "beat", "totals": activity.current.totals()})
            reading = clock.now()
            for connection in list(self.connections) if beat or len(self.connections) < _MANY else ():
                self.check(connection, reading - connection.last_heard)
            self.tick()

    def is_too_long(self, silent_for: float) -> bool:
        """A silence starts up to a beat before its cause, and a pause of this process may add a second."""
        return silent_for > self.silence_limit + self.beat_seconds + 1

    def wind_up(self) -> None:  # noqa: B027 - optional
        """Once the thread has ended, and before the sockets close."""

    @abstractmethod
    def beat(self, message: Message) -> None: ...

    @abstractmethod
    def on_message(self, connection: Connection, message: Message) -> None: ...

    @abstractmethod
    def on_closed(self, connection: Connection, how: str) -> None: ...

    @abstractmethod
    def check(self, connection: Connection, silent_for: float) -> None: ...

    @abstractmethod
    def tick(self) -> None: ...
