"""Calls over ZeroMQ. A caller sends again whatever a broken connection left unanswered."""

import contextlib
import functools
import math
import os
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import zmq
from torch import Tensor
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from torchdist import activity, clock
from torchdist.collectives.control.liveness import silence_limit
from torchdist.strategies.parameter_server.rpc import pulse, reaching, wire
from torchdist.strategies.parameter_server.rpc.base import Request, Sender, server_lost, to_fault
from torchdist.strategies.parameter_server.rpc.keys import Keys
from torchdist.strategies.parameter_server.rpc.reaching import Address
from torchdist.strategies.parameter_server.scheduling import without_preempting

Socket = zmq.Socket[bytes]

_PROBE = b"?"
_EVENTS = int(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
_REFUSED = int(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH)
# pyzmq's enums and attributes are slow.
_MORE, _AT_ONCE, _HAS_MORE = int(zmq.SNDMORE), int(zmq.DONTWAIT), int(zmq.RCVMORE)
_REFUSALS = 5  # handshakes that fail in a row before the token is blamed
_ANSWER_SECONDS = 1.0  # for a server to say whom it has waited for in vain
_BULKY_BYTES = 1 << 20  # a smaller call gains more from waking at once
_SERVER_THREADS = 8  # that copy and encrypt, each for its share of the workers
_REDIAL_SECONDS = 45.0  # of silence, after which a server may be found on another host
_MAX_SENDERS = 4096  # with a message half sent


def _socket(context: zmq.Context[Socket], kind: int, host: str) -> Socket:
    with without_preempting():  # a context starts its threads with its first socket
        socket = context.socket(kind)
    socket.linger, socket.ipv6, socket.maxmsgsize = 0, ":" in host, wire.FRAME_BYTES + 1024
    socket.sndhwm = socket.rcvhwm = 0  # each caller has one call in flight, which bounds the queues
    return socket


def _endpoint(host: str, port: int) -> str:
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}"


def _identity(worker: Sender, is_pulse: bool) -> bytes:
    return f"{'pulse' if is_pulse else 'rank'} {worker.rank} {worker.incarnation:.100}".encode()


def _show_awaited(servers: Collection[int]) -> None:
    if (servers or activity.current.awaited) and activity.is_training_thread():
        activity.current.awaited = f"parameter server {min(servers)}" if servers else None


class _Payload(NamedTuple):
    """The rest of the frame that a socket is delivering."""

    socket: Socket

    def read_into(self, space: memoryview) -> int:
        return self.socket.recv_into(space) if self.socket.get(_HAS_MORE) else 0

    def take(self) -> memoryview:
        return self.socket.recv(copy=False).buffer if self.socket.get(_HAS_MORE) else memoryview(b"")


def _feed(socket: Socket, assembler: wire.Assembler) -> list[Any]:
    """Read one frame, and whatever else was sent with it."""
    try:
        prefix = socket.recv()
        if prefix == _PROBE:
            return []
        return assembler.feed(prefix, _Payload(socket))
    finally:
        while socket.get(_HAS_MORE):
            socket.recv()


class ZmqListener:
    """A `Listener` on one ROUTER socket."""

    def __init__(self, host: str, ports: list[int], keys: Keys | None) -> None:
        """It takes the first of `ports` that is free; 0 is any."""
        self._context: zmq.Context[Socket] = zmq.Context(min(_SERVER_THREADS, os.cpu_count() or 1))
        self._socket, self._keys = _socket(self._context, zmq.ROUTER, host), keys
        self._socket.router_mandatory = self._socket.router_handover = 1
        self._monitor = self._socket.get_monitor_socket(_EVENTS)
        self._doorman = self._context.socket(zmq.REP)  # libzmq asks it about each client's key
        if keys is not None:
            self._doorman.bind("inproc://zeromq.zap.01")
            if keys.encrypts:
                self._socket.curve_secretkey, self._socket.curve_server = keys.server.secret, True
            else:
                self._socket.plain_server = True
        self._poller = zmq.Poller()
        for socket in (self._socket, self._monitor, self._doorman):
            self._poller.register(socket, zmq.POLLIN)
        self._assemblers: dict[bytes, wire.Assembler] = {}
        self._connected: dict[bytes, bool] = {}
        self._beats: dict[bytes, float] = {}  # when each worker's last came
        self._unsettled_until = 0.0
        for port in ports:
            try:
                self._socket.bind(_endpoint(host, port))
                self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
                return
            except zmq.ZMQError as error:
                trouble = f"The server cannot listen at {host}:{port} ({error}). Give it a port that is free."
        self.close()
        raise OSError(trouble)

    def receive(self, seconds: float) -> Request | None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            ready = dict(self._poller.poll(int(left * 1000) + 1))
            if self._monitor in ready:
                self._monitor.recv_multipart()
                self._connected, self._unsettled_until = {}, time.monotonic() + 1
            if self._doorman in ready:
                self._judge(self._doorman.recv_multipart())
            if self._socket in ready and (request := self._read()):
                return request
        return None

    def _judge(self, question: list[bytes]) -> None:
        assert self._keys is not None
        expected = z85.decode(self._keys.worker.public) if self._keys.encrypts else self._keys.password
        known = secrets.compare_digest(question[-1], expected)
        self._doorman.send_multipart([b"1.0", question[1], b"200" if known else b"400", b"", b"", b""])

    def _read(self) -> Request | None:
        sender = self._socket.recv()
        if sender.startswith(b"pulse "):
            self._socket.recv_multipart()
            self._beats[sender] = clock.now()
            return None
        assembler = self._assemblers.pop(sender, None) or wire.Assembler()
        try:
            for message in _feed(self._socket, assembler):
                return Request(sender, message, functools.partial(self._send, sender, assembler.number))
        except wire.ProtocolError as error:
            self._send(sender, assembler.number, {"fault": to_fault(ValueError(f"Refused: {error}."))})
            return None
        self._assemblers[sender] = assembler
        if len(self._assemblers) > _MAX_SENDERS:
            del self._assemblers[next(iter(self._assemblers))]
        return None

    def _send(self, receiver: bytes, number: int, message: Any, stays: bool = False) -> None:
        with contextlib.suppress(zmq.ZMQError):  # it has gone, and will ask again if it comes back
            for prefix, payload in wire.frames(number, wire.serialise(message)):
                self._socket.send(receiver, _MORE)
                self._socket.send(prefix, _MORE)
                self._socket.send(payload, 0, not stays)

    def is_connected(self, worker: Sender) -> bool:
        return any(self._reaches(_identity(worker, is_pulse)) for is_pulse in (False, True))

    def has_pulse(self, worker: Sender) -> bool:
        return clock.now() - self._beats.get(_identity(worker, is_pulse=True), -math.inf) < pulse.LOST_SECONDS

    def _reaches(self, identity: bytes) -> bool:
        """Only a send tells. One is tried for a while after anybody has come or gone."""
        if (connected := self._connected.get(identity)) is None:
            try:
                self._socket.send_multipart([identity, _PROBE])
                connected = True
            except zmq.ZMQError:
                connected = False
            if time.monotonic() > self._unsettled_until:
                self._connected[identity] = connected
        return connected

    def close(self) -> None:
        self._socket.disable_monitor()
        self._socket.close(linger=1000)  # for the last answers
        self._context.destroy(linger=0)


class _Link:
    """A caller's connection to one server."""

    def __init__(self, owner: "ZmqCaller", server: int) -> None:
        self._owner, self._server = owner, server
        self.sockets: list[Socket] = []  # the connection and its monitor
        self.is_connected = self._was_connected = False
        self._name: Address | None = None
        self._found: Address | None = None  # what that last resolved to
        self._address: Address | None = None  # that was dialled
        self._refusals, self._look_at, self._resolve_at = 0, 0.0, 0.0
        self._frames: list[tuple[bytes, bytes | memoryview]] = []
        self._assembler = wire.Assembler()

    def hang_up(self) -> None:
        if self.sockets:
            self.sockets[0].disable_monitor()
        while self.sockets:
            self.sockets.pop().close(linger=0)
        self.is_connected = False

    def _find(self) -> Address | None:
        name = self._owner.find(self._server)
        if name == self._name and time.monotonic() < self._resolve_at:
            return self._found
        self._name, self._resolve_at = name, time.monotonic() + 1
        self._found = reaching.resolved(name) or (self._address if self._was_connected else None)
        return self._found

    def dial(self) -> None:
        self.hang_up()
        self._address = address = self._find()
        if address is not None:
            socket = self._owner.dealer(address[0], is_pulse=False)
            self.sockets = [
                socket,
                socket.get_monitor_socket(_EVENTS | _REFUSED, f"inproc://{secrets.token_hex(8)}"),
            ]
            socket.connect(_endpoint(*address))
            self._transmit()

    def _transmit(self) -> None:
        # After a failed handshake a send would block for good. The monitor reports that, and we dial again.
        with contextlib.suppress(zmq.Again):
            for prefix, payload in self._frames if self.sockets else ():
                self.sockets[0].send(prefix, _MORE | _AT_ONCE)
                self.sockets[0].send(payload, _AT_ONCE, False)

    def begin(self, parts: list[memoryview], into: Mapping[str, Tensor]) -> None:
        number = secrets.randbits(63) + 1
        self._frames, self._assembler = list(wire.frames(number, parts)), wire.Assembler(number, into)
        self._transmit()

    def end(self) -> None:
        self._frames, self._assembler = [], wire.Assembler()

    def advance(self, ready: Mapping[Any, int]) -> list[Any]:
        """The reply, once it is whole."""
        if self.sockets and self.sockets[0] in ready:
            if (beating := self._owner.pulse) is not None and self._address is not None:
                beating.addresses[self._server] = self._address
            try:
                return _feed(self.sockets[0], self._assembler)
            except wire.ProtocolError as error:
                raise ValueError(f"{self._who()} cannot be understood: {error}.") from None
        if self.sockets and self.sockets[1] in ready:
            self._note(recv_monitor_message(self.sockets[1])["event"])
        elif not self.is_connected and time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + 0.04
            if self._find() != self._address:
                self.dial()
        return []

    def _note(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.is_connected = self._was_connected = True
            return
        if not self.is_connected:
            assert self._address is not None
            self._refusals += not self._was_connected and (
                bool(event & _REFUSED) or reaching.speaks_zeromq(self._address)
            )
            if self._refusals >= _REFUSALS:
                raise PermissionError(
                    f"{self._who()} refuses this worker. Set TORCHDIST_TOKEN to the same value in every "
                    "task, and check that no other program has that port."
                )
            time.sleep(0.1)
        self.dial()

    def _who(self) -> str:
        return f"Parameter server {self._server}{self._where()}"

    def _where(self) -> str:
        return "" if self._name is None else " at {}:{}".format(*self._name)

    def silence(self, seconds: float) -> Exception:
        advice = (
            "Restart it. It comes back with its state if it has a snapshot_dir."
            if self._was_connected
            else "That name does not resolve here."
            if self._name and not self._address
            else "Check that it was started, and that this host can reach it."
        )
        return server_lost(self._server, f"has not answered{self._where()} for {seconds:g} s. {advice}")


class ZmqCaller:
    """A `Caller` over ZeroMQ. One that has a `worker` is that worker's sign of life."""

    def __init__(
        self, find: Callable[[int], Address | None], keys: Keys | None, worker: Sender | None, timeout: float
    ) -> None:
        self.find, self.keys, self.worker, self.timeout = find, keys, worker, timeout
        self.context: zmq.Context[Socket] = zmq.Context()
        self._links: dict[int, _Link] = {}
        self._silent: set[int] = set()  # servers that have left their last call unanswered
        self.pulse = None if worker is None else pulse.Pulse(self._connect_pulse)

    def dealer(self, host: str, is_pulse: bool) -> Socket:
        socket = _socket(self.context, zmq.DEALER, host)
        socket.connect_timeout = 1000  # or after an outage TCP would wait as long again
        limit = int(1000 * min(silence_limit(), _REDIAL_SECONDS, max(self.timeout / 3, 5)))
        socket.heartbeat_ivl, socket.heartbeat_timeout = min(2000, limit // 4), limit
        if self.worker is not None:
            socket.identity = _identity(self.worker, is_pulse)
        if self.keys is not None and self.keys.encrypts:
            socket.curve_publickey, socket.curve_secretkey = self.keys.worker
            socket.curve_serverkey = self.keys.server.public
        elif self.keys is not None:
            socket.plain_username, socket.plain_password = b"worker", self.keys.password
        return socket

    def _connect_pulse(self, address: Address) -> Socket:
        socket = self.dealer(address[0], is_pulse=True)
        socket.immediate = True  # or beats would pile up while the server is away
        socket.connect(_endpoint(*address))
        return socket

    def twin(self) -> "ZmqCaller":
        return ZmqCaller(self.find, self.keys, None, self.timeout)

    def exchange(
        self, messages: dict[int, Any], seconds: float, into: Mapping[str, Tensor]
    ) -> dict[int, Any]:
        serialised = {server: wire.serialise(message) for server, message in messages.items()}
        is_bulky = sum(len(part) for parts in serialised.values() for part in parts) > _BULKY_BYTES
        with without_preempting() if is_bulky else contextlib.nullcontext():
            return self._exchange(serialised, seconds, into)

    @activity.shown_as("a call to the servers", activity.WAITING)
    def _exchange(
        self, serialised: dict[int, list[memoryview]], seconds: float, into: Mapping[str, Tensor]
    ) -> dict[int, Any]:
        deadline, replies = clock.now() + seconds, {}
        waiting: dict[int, _Link] = {}
        try:
            for server, parts in serialised.items():
                if server not in self._links:
                    self._links[server] = _Link(self, server)
                waiting[server] = self._links[server]
                waiting[server].begin(parts, into)
            while waiting:
                sockets = [(socket, zmq.POLLIN) for link in waiting.values() for socket in link.sockets]
                ready = dict(zmq.zmq_poll(sockets, 50)) if sockets else {}
                if not ready:
                    _show_awaited(waiting)
                if not sockets:
                    time.sleep(0.005)
                for server, link in list(waiting.items()):
                    for replies[server] in link.advance(ready):
                        waiting.pop(server).end()
                    if server in waiting and clock.now() > deadline + _ANSWER_SECONDS * link.is_connected:
                        self._silent.add(server)
                        raise link.silence(seconds)
        finally:
            for link in waiting.values():  # what is queued points at memory that the caller may now change
                link.end()
                link.dial()
            # A peer's wait for this rank may end just after this one, and must name the server too.
            self._silent.difference_update(replies)
            _show_awaited(self._silent)
        return replies

    def close(self) -> None:
        _show_awaited(())
        for link in self._links.values():
            link.hang_up()
        if self.pulse is not None:
            self.pulse.close()
        self.context.term()
