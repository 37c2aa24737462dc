"""Connects one member once its group has formed: its transports, and the log that matches its calls."""

from collections.abc import Callable, Generator

import torch.distributed as dist

from torchdist.collectives import waiting
from torchdist.collectives.control.wire import Message
from torchdist.collectives.match_logs import MatchLog, MonitorLog, SharedMemoryLog
from torchdist.collectives.matching import CallRecord, Match, Payload
from torchdist.collectives.planting import Planting
from torchdist.collectives.transports.base import Watchdog
from torchdist.collectives.transports.selection import Transports
from torchdist.collectives.tree import TreeLog


class Wiring:
    """It goes a little further at each `advance`, so a cancelled call can leave it half done for the next."""

    def __init__(self, rank: int, size: int, send: Callable[[Message], None]) -> None:
        self._rank, self._size = rank, size
        self._monitor_log, self._planting = MonitorLog(size, send), Planting(rank, send)
        self._formed: Message | None = None
        self.transports: Transports | None = None
        self.log: MatchLog | None = None
        self.tree: TreeLog | None = None  # the log, if it is one
        self.call = -1  # the number of its own latest call at the monitor
        self.spin_seconds = waiting.spin_seconds(size)

    def begin(self, transport: str, store: dist.Store, watchdog: Watchdog, may_plant: bool) -> None:
        self._steps = self._connect(transport, store, watchdog, may_plant)

    def receive(self, message: Message) -> None:
        if message["type"] == "formed":
            self._formed = message
        elif message["type"] == "invite":
            self._planting.invitation = message
        else:
            self._monitor_log.receive(message)

    def advance(self) -> MatchLog | None:
        """The log, once all is connected. It never blocks."""
        next(self._steps, None)
        return self.log

    def _connect(
        self, transport: str, store: dist.Store, watchdog: Watchdog, may_plant: bool
    ) -> Generator[None, None, None]:
        while self._formed is None:
            yield
        self.transports = transports = Transports(self._formed, self._rank, transport, store, watchdog)
        yield from transports.share_memory(self._meet)
        self.spin_seconds = waiting.spin_seconds(transports.hosts.count(transports.hosts[self._rank]))
        if transports.segment is not None:
            self.log = SharedMemoryLog(transports.segment, self._rank)
            return
        if may_plant and self._size > 1:
            place = transports.hosts, transports.address
            self.tree = yield from self._planting.grow(*place, self._monitor_log, self._meet)
        self.log = self.tree or self._monitor_log

    def _meet(self, payload: Payload) -> Generator[None, None, list[Payload]]:
        self.call -= 1
        self._monitor_log.post(CallRecord(self._rank, self.call, "", "set-up", "", payload))
        while not (verdicts := self._monitor_log.read()):
            yield
        assert isinstance(verdicts[0], Match)
        return verdicts[0].payloads

    def close(self) -> None:
        self._steps.close()
        if self.tree is not None:
            self.tree.close()
        self.log = self.tree = None
        if self.transports is not None:
            self.transports.close()
