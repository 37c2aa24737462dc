"""The first server's calls for the coordinator's queue."""

import functools
import itertools
from typing import Any

from torchdist.errors import PeerLostError
from torchdist.strategies.parameter_server.rpc import wire
from torchdist.strategies.parameter_server.rpc.base import Sender
from torchdist.strategies.parameter_server.server.service import Service
from torchdist.strategies.parameter_server.server.state import Tag
from torchdist.strategies.parameter_server.server.workers import NotYet

_MOST_VICTIMS = 3


class Tasks(Service):
    """Calls that schedule, take, complete and collect functions."""

    def coordinate(self, sender: Sender) -> None:
        """What an earlier chief scheduled is dropped, since nobody waits for it."""
        if self.state.coordinator != sender.incarnation:
            self.change("coordinate", life=sender.incarnation, ranks=self.state.job["replicas"])

    def schedule(self, sender: Sender, tag: Tag, task: dict[str, Any]) -> None:
        self.once(tag, "schedule", task=task)

    def complete(self, sender: Sender, task: int, outcome: Any) -> None:
        if task in self.state.tasks:
            self.change("complete", task=task, outcome=outcome)

    def _is_abandoned(self, rank: int, incarnation: str) -> bool:
        return self.workers.is_out(rank) or self.workers.incarnations.get(rank, incarnation) != incarnation

    @functools.cached_property
    def _victims(self) -> dict[int, set[tuple[int, str]]]:
        """By task: the workers that died while they ran it."""
        return {}

    def _fail_the_deadly(self) -> None:
        """A function that crashes its worker must not be handed to each in turn. One death may be chance."""
        state, workers = self.state, self.workers
        for task, holder in list(state.holders.items()):
            if self._is_abandoned(*holder):
                (victims := self._victims.setdefault(task, set())).add((holder[0], holder[1]))
                left = {rank // state.job["replicas"] for rank in workers.others(0)} - {0}
                if len(victims) >= (_MOST_VICTIMS if len(left) > 1 else _MOST_VICTIMS - 1):
                    words = (
                        f"{len(victims)} workers ended while they ran {state.tasks[task]['name']}, so it is "
                        "not tried again. See their logs: it may crash, or run out of memory."
                    )
                    failure = {
                        "class": "",
                        "message": words,
                        "summary": words,
                        "traceback": "",
                        "rank": holder[0],
                    }
                    self.change("complete", task=task, outcome={"failure": failure})
        for task in self._victims.keys() - state.tasks.keys():
            del self._victims[task]

    def take(self, sender: Sender) -> dict[str, Any] | None:
        """The oldest task that no living worker holds. None once the chief has finished."""
        state = self.state
        if 0 in state.done:
            return None
        self._fail_the_deadly()
        number = next((task for task, holder in state.holders.items() if holder == sender), None)
        for task in state.tasks if number is None else ():
            if (
                (held := state.holders.get(task)) is None
                or self._is_abandoned(*held)
                or self.workers.is_paused(held[0])
            ):
                number = task
                break
        if number is None:
            raise self.workers.wait_for([0], "This worker's next function", may_restart=True)
        self.change("assign", task=number, rank=sender.rank, life=sender.incarnation)
        waited = sender.rank in self.workers.waiting
        return {**state.tasks[number], "id": number, "floor": next(iter(state.tasks)), "waited": waited}

    def collect(self, sender: Sender, received: list[int], patience: float) -> dict[int, Any]:
        """Outcomes by ticket."""
        inbox, workers = self.state.inboxes[sender.rank], self.workers
        if any(ticket in inbox for ticket in received):
            self.change("acknowledge", rank=sender.rank, tickets=received)
        self._fail_the_deadly()
        if inbox:
            sizes = itertools.accumulate(outcome.get("bytes", 0) for outcome in inbox.values())
            count = sum(1 for _ in itertools.takewhile(lambda size: size < wire.MAX_TEXT_BYTES // 2, sizes))
            return dict(itertools.islice(inbox.items(), max(count, 1)))  # as many as fit in one message
        ranks = range(self.state.job["replicas"], workers.ranks)
        if all(workers.is_absent(rank, patience) for rank in ranks):
            raise PeerLostError(
                f"No worker has been there to run the scheduled functions for {patience:g} s. Start some.",
                ranks,
            )
        raise NotYet("The scheduled functions", ranks)
