"""Rank 0's end of the connections to the monitor."""

import contextlib
import functools
import ipaddress
import math
from dataclasses import dataclass, field

from torchdist import clock
from torchdist.collectives.control import relay
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.line import Line
from torchdist.collectives.control.links import Link
from torchdist.collectives.control.monitor import KILLED, Monitor, silence
from torchdist.collectives.control.wire import MAX_FRAME_BYTES, Connection, Message, is_token
from torchdist.errors import to_record

_STRANDED_SECONDS = 3.0  # for a rank to call after its relay has gone
_STRANDED = "has not been heard from since another rank of its host went: the whole host may be lost"


@dataclass(eq=False)
class _Peer:
    """Another rank, and the connection by which it is heard: its own, or its relay's."""

    rank: int
    line: Line
    way: Connection | None
    last_heard: float
    riders: dict[int, "_Peer"] = field(default_factory=dict)
    awaiting: list["_Peer"] = field(default_factory=list)  # ranks of its host that are to ride on it
    relay: "_Peer | None" = None  # that it is to ride on
    port: int | None = None  # of its relay
    stranded_at: float = math.inf


class MonitorLink(Link):
    """One connection from each other rank, or in a large job from each other host."""

    def __init__(self, monitor: Monitor, machine: str, token: str, timeout: float) -> None:
        super().__init__(token, timeout)
        self._monitor, self._machine = monitor, machine
        self._peers: dict[int, _Peer] = {}
        self._owners: dict[Connection, _Peer] = {}
        self._relays: dict[str, _Peer] = {}  # by machine: the first rank to call from it
        self._stranded: set[_Peer] = set()
        self._holding: set[Connection] = set()
        monitor.flush = self._flush

    def _send_via(self, connection: Connection, rank: int, message: Message) -> None:
        """A host's messages leave together, since each send may wait for the GIL while rank 0 computes."""
        connection.hold(relay.wrap(rank, message))
        self._holding.add(connection)

    def _flush(self) -> None:
        with contextlib.suppress(KeyError):  # rank 0's own threads flush too
            while self._holding:
                self._holding.pop().flush()

    def _greet(self, connection: Connection, message: Message) -> None:
        try:
            if not is_token(message["token"], self.token):
                raise ConnectionRefusedError("not a rank of this job")
            if message["type"] == "outage":
                self._monitor.note_outage(float(message["seconds"]))
                return
            if message["type"] == "resume":
                self._resume(self._peers[message["rank"]], connection, message)
                return
            process = Process(**message["process"])
            if objection := self._monitor.objection(process, message["world_size"]):
                connection.send({"type": "refused", "error": to_record(objection)})
                return
            if not 0 < process.rank < self._monitor.world_size or self._monitor.knows(process.rank):
                raise ConnectionRefusedError("not a new rank of this job")
        except (KeyError, TypeError, ValueError):
            raise ConnectionRefusedError("not a greeting") from None
        self._admit(process, connection)

    def _admit(self, process: Process, connection: Connection) -> None:
        address = connection.socket.getsockname()[0].removeprefix("::ffff:")
        if not ipaddress.ip_address(address).is_loopback:
            self._monitor.outward_address = address
        connection.frame_limit = MAX_FRAME_BYTES
        peer = _Peer(process.rank, Line(connection.send, self._monitor.world_size), connection, clock.now())
        self._peers[peer.rank] = self._owners[connection] = peer
        connection.send({"type": "welcome"})
        self._monitor.admit(process, peer.line.send)
        if peer.line.may_move and process.machine != self._machine:
            first = peer.relay = self._relays.setdefault(process.machine, peer)
            if first.port is not None:
                peer.line.send({"type": "ride", "port": first.port})
            elif first is not peer:
                first.awaiting.append(peer)
                first.line.send({"type": "open_relay"})

    def _resume(self, peer: _Peer, way: Connection, message: Message) -> None:
        """It has moved to that connection, which is its own if it is new, and otherwise its relay's."""
        carrier = self._owners.get(way)
        if message["moves"] <= peer.line.moves:  # a relay that was frozen has passed on an old request
            return
        self._detach(peer)
        peer.way, peer.line.moves = way, message["moves"]
        if carrier is None:
            self._owners[way], way.frame_limit, route = peer, MAX_FRAME_BYTES, way.send
            if peer.relay is not None:  # it may have left because rank 0 was paused, and not the relay
                peer.relay.awaiting.append(peer)
        else:
            carrier.riders[peer.rank], route = peer, functools.partial(self._send_via, way, peer.rank)
        peer.line.hold()
        route({"type": "resumed", "received": peer.line.received})
        peer.line.move(route, message["received"])
        self._flush()
        self._note_alive(peer)

    def _detach(self, peer: _Peer) -> None:
        way, peer.way = peer.way, None
        self._stranded.discard(peer)
        if way is not None and self._owners[way] is peer:
            del self._owners[way]
            self.drop(way)
        elif way is not None:
            del self._owners[way].riders[peer.rank]

    def on_message(self, connection: Connection, message: Message) -> None:
        if (peer := self._owners.get(connection)) is None:
            return self._greet(connection, message)
        if message["type"] != "via":
            for rank, beat in message.get("riders", ()):
                if rank in peer.riders:
                    self._hear(peer.riders[rank], beat)
            return self._hear(peer, message)
        rank, message = message["rank"], relay.unwrap(message)
        if message["type"] == "resume" and rank in self._peers:
            self._resume(self._peers[rank], connection, message)
        elif rank in peer.riders and message["type"] == "hung_up":
            self._lose(peer.riders[rank], KILLED)
        elif rank in peer.riders:
            self._hear(peer.riders[rank], message)

    def _note_alive(self, peer: _Peer) -> None:
        peer.last_heard = clock.now()
        if peer.rank in self._monitor.silent:
            self._monitor.set_silent(peer.rank, None)

    def _hear(self, peer: _Peer, message: Message) -> None:
        self._note_alive(peer)
        if message["type"] == "beat":
            peer.line.confirm(message["received"])
        else:
            peer.line.received += 1
        if message["type"] == "relay_open":
            peer.port = message["port"]
        else:
            self._monitor.handle(peer.rank, message)
        while peer.awaiting and (message["type"] == "relay_open" or message.get("takes_riders")):
            peer.awaiting.pop().line.send({"type": "ride", "port": peer.port})

    def beat(self, message: Message) -> None:
        self._monitor.handle(0, message)
        for connection, peer in self._owners.items():
            if not connection.unsent:
                riders = [(rank, each.line.received) for rank, each in peer.riders.items()]
                connection.send({"type": "beat", "received": peer.line.received, "riders": riders})
        now = clock.now()
        for peer in self._peers.values() if math.isfinite(self.silence_limit) else ():
            is_own = peer.way is not None and self._owners[peer.way] is peer
            if not is_own and peer.rank not in self._monitor.departures:
                self._check_silence(peer, now - peer.last_heard)

    def _lose(self, peer: _Peer, how: str) -> None:
        self._detach(peer)
        del self._peers[peer.rank]
        self._monitor.lose(peer.rank, how)

    def on_closed(self, connection: Connection, how: str) -> None:
        if (peer := self._owners.pop(connection, None)) is None:
            return
        for rider in peer.riders.values():
            rider.way, rider.stranded_at = None, clock.now()
            rider.line.hold()
        self._stranded.update(peer.riders.values())
        peer.way = peer.port = None
        self._lose(peer, how)

    def check(self, connection: Connection, silent_for: float) -> None:
        if (peer := self._owners.get(connection)) is None:
            self.drop_if_no_greeting(connection)
        else:
            self._check_silence(peer, silent_for)

    def _check_silence(self, peer: _Peer, silent_for: float) -> None:
        if self.is_too_long(silent_for) and peer.rank not in self._monitor.silent:
            self._monitor.set_silent(peer.rank, silence(self.silence_limit))

    def tick(self) -> None:
        for peer in [each for each in self._stranded if clock.now() > each.stranded_at + _STRANDED_SECONDS]:
            self._stranded.remove(peer)
            if peer.rank not in self._monitor.departures:
                self._monitor.set_silent(peer.rank, _STRANDED)
        self._monitor.tick()
