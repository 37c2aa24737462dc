"""The first server's call through which asynchronous workers gather, reduce and wait for each other."""

import functools
from typing import Any

from torchdist.errors import CollectiveMismatchError, PeerLostError, dissenters, name_ranks
from torchdist.strategies.parameter_server.rpc.base import Sender
from torchdist.strategies.parameter_server.server.service import Service

Number = tuple[int, int]  # of the call, and of the transfer within it

_SET_UP_EXCHANGES = 256
_SET_UP_BYTES = 1 << 20  # of each


class Exchanges(Service):
    """The all-gather that all of the asynchronous workers' collectives are made of."""

    @functools.cached_property
    def _arrivals(self) -> dict[int, dict[str, Any]]:
        """Each rank's latest."""
        return {}

    def all_gather(self, sender: Sender, number: Number, signature: str, where: str, data: Any) -> list[Any]:
        """Every rank's data."""
        held = self.state.exchanges.get(number)
        if held is None or not self._living(held):  # else it is this job's, and not an earlier one's
            self._arrivals[sender.rank] = {
                "number": number,
                "life": sender.incarnation,
                "signature": signature,
                "where": where,
                "data": data,
            }
            held = self._hold(sender, number, signature)
        signatures, held["lives"][sender.rank] = held["signatures"], sender.incarnation
        if odd := [rank for rank, theirs in enumerate(signatures) if theirs != signature]:
            raise CollectiveMismatchError(
                f"rank {sender.rank} called {signature} at {where} where {name_ranks(odd)} called "
                f"{signatures[odd[0]]}. Every rank must make the same calls in the same order.",
                dissenters(signatures) or [sender.rank],
            )
        result: list[Any] = held["data"]
        return result

    def _living(self, held: dict[str, Any]) -> list[int]:
        return [
            rank
            for rank, incarnation in enumerate(held["lives"])
            if self.workers.incarnations.get(rank) == incarnation and not self.workers.is_gone(rank)
        ]

    def _hold(self, sender: Sender, number: Number, signature: str) -> dict[str, Any]:
        state, workers = self.state, self.workers
        current = {
            rank: each
            for rank, each in self._arrivals.items()
            if each["life"] == workers.incarnations.get(rank)
        }
        past = [rank for rank, each in current.items() if each["number"] > number]
        past += [
            rank for later, held in state.exchanges.items() if later > number for rank in self._living(held)
        ]
        if past:
            raise PeerLostError(
                f"{signature} needs {name_ranks(set(past))}, which went past that call without rank "
                f"{sender.rank}. A worker that was restarted cannot join the calls that it has missed.",
                set(past),
            )
        here = {rank: each for rank, each in current.items() if each["number"] == number}
        if missing := [rank for rank in range(workers.ranks) if rank not in here]:
            raise workers.wait_for(missing, signature)
        arrivals = [self._arrivals.pop(rank) for rank in range(workers.ranks)]
        data = [each["data"] for each in arrivals]
        meeting = {
            "signatures": [each["signature"] for each in arrivals],
            "lives": [each["life"] for each in arrivals],
            "data": data,
            "is_set_up": not state.clocks
            and len(state.exchanges) < _SET_UP_EXCHANGES
            and sum(map(len, data)) < _SET_UP_BYTES,
        }
        self.change("hold_meeting", number=number, meeting=meeting)
        return meeting
