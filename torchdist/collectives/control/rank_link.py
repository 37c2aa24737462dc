"""Any other rank's end of the connection to the monitor. In a large job it rides on its host's relay."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

from torchdist import clock
from torchdist.collectives.control import liveness, relay
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.line import Line
from torchdist.collectives.control.links import FAREWELL_SECONDS, Link
from torchdist.collectives.control.monitor import CUT_OFF, KILLED, silence
from torchdist.collectives.control.wire import Connection, Message

_DIALLING_SECONDS = 0.5
_RELAYS_BEATS = 3  # that it may miss before its riders go round it
_RIDERS_SECONDS = 1.0  # for them to leave first, as at the end of a job


class RankLink(Link):
    """Beats on one connection, and tells the job when the chief has gone or is silent."""

    _deliver: Callable[[Message], None]

    def __init__(
        self, connection: Connection, rank: int, world_size: int, chief: Process, token: str, timeout: float
    ) -> None:
        super().__init__(token, timeout)
        self.line, self._rank, self._chief = Line(connection.send, world_size), rank, chief
        self._way = connection
        self._old_ways: list[Connection] = []  # open until the monitor has moved too, or it would see a death
        self._address = connection.socket.getpeername()[:2]
        self._relay: relay.Relay | None = None
        self._how_it_left: str | None = None
        self._silent = self._is_riding = self._is_over = False
        self._knocked_after: float | None = None  # when the chief was last heard
        self.watch(connection)

    def deliver_to(self, deliver: Callable[[Message], None], early: list[Message]) -> None:
        """`early` came with the welcome."""
        self._deliver, first_way = deliver, self._way
        for message in early:
            if self._way is first_way:  # after a move, the monitor sends the rest again
                self.on_message(first_way, message)

    def on_message(self, connection: Connection, message: Message) -> None:
        if connection is self._way:
            self._from_monitor(message)
        elif self._relay is not None:
            self.heard.pop(connection, None)  # a rider's silence is no lapse of this process
            self._relay.from_rider(connection, message)

    def _from_monitor(self, message: Message) -> None:
        kind = message["type"]
        if kind == "via" and self._relay is not None:
            self._relay.to_rider(message["rank"], relay.unwrap(message))
        elif kind == "beat":
            self.line.confirm(message["received"])
            for rank, count in message.get("riders", ()) if self._relay else ():
                assert self._relay is not None
                self._relay.to_rider(rank, {"type": "beat", "received": count})
        elif kind == "resumed":
            self.line.move(self._way.send, message["received"])
            self._close_old_ways()
        elif kind != "welcome":
            self.line.received += 1
            self._obey(message)

    def _obey(self, message: Message) -> None:
        if message["type"] == "farewell":
            self._how_it_left = message["how"]
        elif message["type"] == "ride":
            with contextlib.suppress(OSError):  # it then stays as it is
                if not self.stopping:
                    self._move_to(("127.0.0.1", message["port"]))
                    self._is_riding = True
        elif message["type"] != "open_relay":
            self._deliver(message)
        elif self._relay is None:
            with contextlib.suppress(OSError):
                self.line.send({"type": "relay_open", "port": self.listen(loopback=True)})
                self._relay = relay.Relay(self._way, self.token)

    def _move_to(self, address: tuple[str, int]) -> None:
        old, new = self._way, Connection(socket.create_connection(address, _DIALLING_SECONDS))
        self.line.hold()
        self.line.moves += 1
        counts = {"rank": self._rank, "received": self.line.received, "moves": self.line.moves}
        new.send({"type": "resume", "token": self.token, **counts})
        new.last_heard, self._way = old.last_heard, new
        if old in self.connections:
            self.heard[new] = self.heard.get(old, time.monotonic())
            self.unwatch(old)
            self._old_ways.append(old)
        self.watch(new)

    def _close_old_ways(self) -> None:
        while self._old_ways:
            self._old_ways.pop().close()

    def _go_round_the_relay(self) -> None:
        try:
            self._move_to(self._address)
            self._is_riding = False
        except ConnectionRefusedError:
            self._note_chief_gone(KILLED)
        except OSError:  # the network is down, and the next tick tries again
            pass

    def _note_chief_gone(self, how: str) -> None:
        self._is_over, self._is_riding = True, False
        if self._relay is not None:
            self._relay.dismiss()
        news = {"type": "silent", "process": vars(self._chief), "how": self._how_it_left or how}
        self._deliver({**news, "has_gone": news["how"] != CUT_OFF})

    def on_closed(self, connection: Connection, how: str) -> None:
        if connection is not self._way:
            assert self._relay is not None
            self._relay.note_closed(connection)
        elif self._is_riding:
            self.line.hold()
            self._go_round_the_relay()
        elif not self._is_over:
            self._note_chief_gone(how)

    def beat(self, message: Message) -> None:
        if self._way in self.connections and not (self._way.unsent or self.line.is_moving):
            riders = [] if self._relay is None else self._relay.take_beats()
            facts = {
                "riders": riders,
                "takes_riders": self._relay is not None and not self._relay.is_dismissed,
            }
            self._way.send({**message, "received": self.line.received, **facts})

    def check(self, connection: Connection, silent_for: float) -> None:
        if self._relay is not None and connection is not self._way and connection not in self._relay.ranks:
            self.drop_if_no_greeting(connection)

    def tick(self) -> None:
        if self._is_over:
            return
        last_heard = self._way.last_heard
        silent_for = clock.now() - last_heard
        if silent_for > 2 * self.beat_seconds and self._knocked_after != last_heard:
            self._knocked_after = last_heard
            arguments = self._address, self.token, silent_for, lambda: self.stopping
            threading.Thread(
                target=liveness.knock, args=arguments, name="torchdist-knock", daemon=True
            ).start()
        if (silent := self.is_too_long(silent_for)) != self._silent:
            self._silent = silent
            how = silence(self.silence_limit) if silent else None
            self._deliver({"type": "silent", "process": vars(self._chief), "how": how})
        has_stalled = silent_for > _RELAYS_BEATS * self.beat_seconds or self._way not in self.connections
        if self._is_riding and has_stalled:
            self._go_round_the_relay()

    def wind_up(self) -> None:
        """This rank's last words must not be left in a move, nor its riders' in its relay."""
        if (own := self._relay) is not None:
            self.serve_until(lambda: not own.ranks, _RIDERS_SECONDS)
            own.dismiss()
            self.serve_until(lambda: not own.ranks, _RIDERS_SECONDS)
        self.serve_until(lambda: self._is_over or self._silent or not self.line.is_moving, FAREWELL_SECONDS)

    def drop_sockets(self) -> None:
        super().drop_sockets()
        for connection in self._old_ways:
            connection.socket.close()
