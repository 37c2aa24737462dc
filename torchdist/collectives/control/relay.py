"""In a large job, one rank of each host carries the others' messages, and combines their heartbeats."""

import contextlib
import socket

from torchdist.collectives.control.wire import MAX_FRAME_BYTES, Connection, Message, is_token


def wrap(rank: int, message: Message) -> Message:
    """For a relay's connection to the monitor."""
    return {
        "type": "via",
        "rank": rank,
        "message": {**message, "blob": None},
        "blob": message.get("blob", b""),
    }


def unwrap(wrapped: Message) -> Message:
    return {**wrapped["message"], "blob": wrapped["blob"]}


class Relay:
    """It keeps nothing that matters. If it ends or falls silent, its riders call the monitor themselves."""

    def __init__(self, upstream: Connection, token: str) -> None:
        self._upstream, self._token = upstream, token
        self.ranks: dict[Connection, int] = {}
        self._riders: dict[int, Connection] = {}
        self._beats: dict[int, Message] = {}
        self.is_dismissed = False

    def from_rider(self, connection: Connection, message: Message) -> None:
        if connection not in self.ranks:
            token, rank = message.get("token"), message.get("rank")
            if not (isinstance(rank, int) and is_token(token, self._token)):
                raise ConnectionRefusedError("not a rank of this job")
            self.ranks[connection], self._riders[rank] = rank, connection
            connection.frame_limit = MAX_FRAME_BYTES
        if message["type"] == "beat":
            self._beats[self.ranks[connection]] = {**message, "blob": None}
        else:
            self._upstream.send(wrap(self.ranks[connection], message))

    def note_closed(self, connection: Connection) -> None:
        rank = self.ranks.pop(connection, None)
        if rank is not None and self._riders.get(rank) is connection:  # or it has come back on a new one
            del self._riders[rank]
            if not self.is_dismissed:  # a dismissed rider hangs up to call the monitor, and has not died
                self._upstream.send(wrap(rank, {"type": "hung_up"}))

    def to_rider(self, rank: int, message: Message) -> None:
        if (connection := self._riders.get(rank)) is not None:
            connection.send(message)

    def take_beats(self) -> list[tuple[int, Message]]:
        beats, self._beats = self._beats, {}
        return list(beats.items())

    def dismiss(self) -> None:
        """What the riders have sent already is still passed on."""
        self.is_dismissed = True
        for connection in self.ranks:
            connection.flush()
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_WR)
