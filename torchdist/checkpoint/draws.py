"""Every rank's copy of the others' generators, so that a save by one survivor still resumes bit for bit."""

from typing import Any

import torch

from torchdist import randomness
from torchdist.collectives import codec
from torchdist.collectives.communicator import Communicator

MOST_RANKS = 64  # since each hears from all the others


class Draws:
    """Nothing is sent in a step in which no rank has drawn a random number."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        """All ranks make it together."""
        self._comm, self._device, self._generators = comm, device, randomness.usable(())
        self._glimpses: list[Any] = [None] * (len(self._generators) + 1)  # the last is the device's
        # By rank: the latest message about each set of generators, oldest first. Few are ever decoded.
        self._messages: list[dict[int, bytes]] = [{} for _ in range(comm.size)]
        self._news, self._have_moved, self._has_heard = b"", False, False
        self.look()
        self.hear(True)
        self._have_moved = False

    @property
    def may_be_stale(self) -> bool:
        """Whether a rank was lost before it could say what it had drawn in the last step."""
        return not self._has_heard and (self._have_moved or bool(self._news))

    def look(self) -> bool:
        """Before the ranks meet. True if this one has news for the others."""
        on_device = randomness.of_device(self._device)
        glimpses = [*map(randomness.glimpse, self._generators), [bytes(each) for each in on_device.values()]]
        moved = [index for index, each in enumerate(glimpses) if each != self._glimpses[index]]
        self._glimpses, self._has_heard, self._news = glimpses, False, b""
        if moved:
            host = {n: randomness.state_of(each) for n, each in enumerate(self._generators) if n in moved}
            self._news = bytes([sum(1 << index for index in moved)]) + codec.encode([host, on_device])
            self._note(self._comm.rank, self._news)
        return bool(moved)

    def hear(self, has_news: bool) -> None:
        """After they have."""
        if has_news:
            for rank, message in enumerate(self._comm.gather_bytes(self._news, "sharing the generators")):
                self._note(rank, message)
        self._have_moved, self._has_heard = has_news, True

    def _note(self, rank: int, message: bytes) -> None:
        if message:
            self._messages[rank].pop(message[0], None)
            self._messages[rank][message[0]] = message

    def states(self) -> list[dict[str, Any]]:
        """By rank, as `randomness.capture` gives them."""
        states = []
        for messages in self._messages:
            host: dict[int, Any] = {}
            for message in messages.values():
                moved, on_device = codec.decode(message[1:])
                host |= moved
            states.append({"host": [host[index] for index in sorted(host)], **on_device})
        return states
