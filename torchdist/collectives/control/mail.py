"""Notes to rank 0 that are no collective call: they need no order, and outlast an abort and a reset."""

import time
from collections.abc import Callable

from torchdist import clock
from torchdist.errors import CollectiveTimeoutError, PeerLostError, name_ranks


class Mailbox:
    """Rank 0's notes from the other ranks, by topic."""

    def __init__(self, why_lost: Callable[[int], str | None]) -> None:
        self._why_lost = why_lost
        self._notes: dict[str, dict[int, bytes]] = {}

    def deliver(self, topic: str, rank: int, note: bytes) -> None:
        self._notes.setdefault(topic, {})[rank] = note

    def collect(self, topic: str, ranks: range, seconds: float) -> list[bytes]:
        """Wait for a note from each of those ranks."""
        notes, deadline, pause = self._notes.setdefault(topic, {}), clock.now() + seconds, 0.0005
        try:
            while missing := [rank for rank in ranks if rank not in notes]:
                for rank in missing:
                    if (why := self._why_lost(rank)) and rank not in notes:
                        raise PeerLostError(why, [rank])
                if clock.now() > deadline:
                    raise CollectiveTimeoutError(
                        f"{name_ranks(missing)} sent no word in {seconds:.0f} s", missing
                    )
                time.sleep(pause := min(1.2 * pause, 0.05))
            return [notes[rank] for rank in ranks]
        finally:
            del self._notes[topic]
