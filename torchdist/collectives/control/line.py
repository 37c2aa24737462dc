"""One end of the messages between a rank and the monitor, which may move to another route with none lost."""

import threading
from collections import deque
from collections.abc import Callable

from torchdist.collectives.control.wire import Message

MOST_DIRECT_RANKS = 64  # in a larger job, each host's ranks share one connection to the monitor

Route = Callable[[Message], None]


def is_large(world_size: int) -> bool:
    """Whether a job is too large for any process to keep a socket for each rank."""
    return world_size > MOST_DIRECT_RANKS


class Line:
    """Counts what arrives, and keeps what it sends until the other end's count has passed it.

    Heartbeats are not counted. They carry the counts.
    """

    def __init__(self, route: Route, world_size: int) -> None:
        self.may_move = is_large(world_size)
        self.received = self.moves = self._confirmed = 0
        self._route: Route | None = route
        self._unconfirmed: deque[Message] = deque()
        self._lock = threading.RLock()

    @property
    def is_moving(self) -> bool:
        return self._route is None

    def send(self, message: Message) -> None:
        with self._lock:
            if self.may_move:
                self._unconfirmed.append({**message, "blob": bytes(message.get("blob", b""))})
            if self._route is not None:
                self._route(message)

    def confirm(self, count: int) -> None:
        with self._lock:
            while self._confirmed < count and self._unconfirmed:
                self._unconfirmed.popleft()
                self._confirmed += 1

    def hold(self) -> None:
        """Keep what is sent from now on, until `move` gives it a new route."""
        with self._lock:
            self._route = None

    def move(self, route: Route, count: int) -> None:
        """The other end has had that many messages. The rest are sent again."""
        with self._lock:
            self.confirm(count)
            self._route = route
            for message in list(self._unconfirmed):
                route(message)
