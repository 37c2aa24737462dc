"""The sockets between the monitor and the other ranks, and the heartbeats on them."""

import hmac
import ipaddress
import selectors
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from torchdist import activity, clock
from torchdist.collectives.control import liveness, wire
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.monitor import CUT_OFF, KILLED, Monitor, silence
from torchdist.collectives.control.wire import MAX_FRAME_BYTES, MAX_GREETING_BYTES, Connection, Message
from torchdist.errors import to_record

_TICK_SECONDS = 0.1
_MANY = 64  # connections, which are then looked over only at each beat
_GREETING_SECONDS = 60.0
_FAREWELL_SECONDS = 5.0  # for what is still unsent on leaving


def listening_socket(loopback: bool) -> socket.socket:
    """On a free port."""
    if not loopback and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("127.0.0.1" if loopback else "", 0), backlog=4096)


class Link(ABC):
    """A thread that serves connections, apart from the training thread."""

    def __init__(self, token: str, timeout: float) -> None:
        self._token, self._timeout = token, timeout
        self.limit_silence(liveness.silence_limit())
        self._heard: dict[Connection, float] = {}  # in real time, which counts suspensions too
        self._lapsed_at: float | None = None
        self._selector = selectors.DefaultSelector()
        self._connections: set[Connection] = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="torchdist-link", daemon=True)

    def limit_silence(self, seconds: float) -> None:
        self._silence_limit = seconds
        self._beat_seconds = min(2.0, max(1.0, min(seconds, self._timeout)) / 8)

    @property
    def has_lapsed(self) -> bool:
        """Whether some peer has lately gone unheard for so long that it may have given this process up."""
        oldest = min(self._heard.copy().values(), default=time.monotonic())
        return self._lapsed_at is not None or time.monotonic() - oldest > self._silence_limit

    def _note_heard(self, connection: Connection) -> None:
        """A lapse is over only once the peer has kept talking, since old beats may have been on their way."""
        now = time.monotonic()
        if now - self._heard.get(connection, now) > self._silence_limit:
            self._lapsed_at = now
        elif self._lapsed_at is not None and now - self._lapsed_at > self._silence_limit:
            self._lapsed_at = None
        self._heard[connection] = now

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._thread.join()
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for connection in self._connections:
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

    def _watch(self, connection: Connection) -> None:
        self._connections.add(connection)
        self._selector.register(connection.socket, selectors.EVENT_READ, lambda: self._read(connection))

    def _drop(self, connection: Connection, how: str = KILLED) -> None:
        self._connections.discard(connection)
        self._heard.pop(connection, None)
        self._selector.unregister(connection.socket)
        connection.close()
        self._closed(connection, how)

    def _read(self, connection: Connection) -> None:
        self._note_heard(connection)
        try:
            for message in connection.receive():
                self._received(connection, message)
        except OSError as error:
            self._drop(connection, KILLED if isinstance(error, ConnectionError) else CUT_OFF)

    def _serve(self) -> None:
        last_tick = last_beat = time.monotonic()
        while not self._stopping:
            for key, _ in self._selector.select(_TICK_SECONDS / 2):
                key.data()
            now = time.monotonic()
            if now - last_tick < _TICK_SECONDS / 2:
                continue
            last_tick = now
            beat = now - last_beat > self._beat_seconds
            last_beat = now if beat else last_beat
            for connection in [each for each in self._connections if each.unsent]:
                connection.flush()
            if beat:
                self._beat({"type": "beat", "totals": activity.current.totals()})
            reading = clock.now()
            for connection in list(self._connections) if beat or len(self._connections) < _MANY else ():
                self._check(connection, reading - connection.last_heard)
            self._tick()

    def _beat(self, message: Message) -> None:
        frame = wire.encode(message)
        for connection in self._connections:
            if not connection.unsent:
                connection.send_frame(frame)

    def _is_too_long(self, silent_for: float) -> bool:
        """A silence starts up to a beat before its cause, and a pause of this process may add a second."""
        return silent_for > self._silence_limit + self._beat_seconds + 1

    @abstractmethod
    def _received(self, connection: Connection, message: Message) -> None: ...

    @abstractmethod
    def _closed(self, connection: Connection, how: str) -> None: ...

    @abstractmethod
    def _check(self, connection: Connection, silent_for: float) -> None: ...

    @abstractmethod
    def _tick(self) -> None: ...


class MonitorLink(Link):
    """Rank 0's end: one connection from each other rank."""

    def __init__(self, monitor: Monitor, token: str, timeout: float) -> None:
        super().__init__(token, timeout)
        self._monitor = monitor
        self._ranks: dict[Connection, int] = {}

    def listen(self, loopback: bool) -> int:
        """On one more port, which it returns."""
        listener = listening_socket(loopback)
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))
        port: int = listener.getsockname()[1]
        return port

    def _accept(self, listener: socket.socket) -> None:
        try:
            self._watch(Connection(listener.accept()[0], MAX_GREETING_BYTES))
        except OSError:
            time.sleep(0.01)  # the caller hung up, or descriptors ran out; a real rank tries again

    def _greet(self, connection: Connection, message: Message) -> None:
        try:
            if not hmac.compare_digest(message["token"], self._token):
                raise ConnectionRefusedError("not a rank of this job")
            if message["type"] == "outage":
                self._monitor.note_outage(float(message["seconds"]))
                return
            process = Process(**message["process"])
            if objection := self._monitor.objection(process, message["world_size"]):
                connection.send({"type": "refused", "error": to_record(objection)})
                return
            if not 0 < process.rank < self._monitor.world_size or self._monitor.knows(process.rank):
                raise ConnectionRefusedError("not a new rank of this job")
        except (KeyError, TypeError, ValueError):
            raise ConnectionRefusedError("not a greeting") from None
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
        self._monitor.handle(rank, message)

    def _beat(self, message: Message) -> None:
        self._monitor.handle(0, message)
        super()._beat({"type": "beat"})

    def _closed(self, connection: Connection, how: str) -> None:
        if (rank := self._ranks.pop(connection, None)) is not None:
            self._monitor.lose(rank, how)

    def _check(self, connection: Connection, silent_for: float) -> None:
        rank = self._ranks.get(connection)
        if rank is None:
            if clock.now() - connection.opened > _GREETING_SECONDS:
                self._drop(connection)
        elif self._is_too_long(silent_for) and rank not in self._monitor.silent:
            self._monitor.set_silent(rank, silence(self._silence_limit))

    def _tick(self) -> None:
        self._monitor.tick()


class RankLink(Link):
    """Any other rank's end: one connection to the monitor."""

    def __init__(
        self,
        connection: Connection,
        chief: Process,
        deliver: Callable[[Message], None],
        token: str,
        timeout: float,
    ) -> None:
        super().__init__(token, timeout)
        self._chief, self._deliver = chief, deliver
        self._address = connection.socket.getpeername()[:2]
        self._how_it_left: str | None = None
        self._silent = False
        self._knocked_after: float | None = None  # when the chief was last heard
        self._watch(connection)

    def _received(self, connection: Connection, message: Message) -> None:
        if message["type"] == "farewell":
            self._how_it_left = message["how"]
        elif message["type"] != "beat":
            self._deliver(message)

    def _closed(self, connection: Connection, how: str) -> None:
        news = {"type": "silent", "process": vars(self._chief), "how": self._how_it_left or how}
        self._deliver({**news, "has_gone": news["how"] != CUT_OFF})

    def _check(self, connection: Connection, silent_for: float) -> None:
        if silent_for > 2 * self._beat_seconds and self._knocked_after != connection.last_heard:
            self._knocked_after = connection.last_heard
            arguments = self._address, self._token, silent_for, lambda: self._stopping
            threading.Thread(
                target=liveness.knock, args=arguments, name="torchdist-knock", daemon=True
            ).start()
        if (silent := self._is_too_long(silent_for)) != self._silent:
            self._silent = silent
            how = silence(self._silence_limit) if silent else None
            self._deliver({"type": "silent", "process": vars(self._chief), "how": how})

    def _tick(self) -> None:
        """Nothing here runs on a clock."""
