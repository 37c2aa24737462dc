"""The first server's calls for the coordinator's queue."""

from typing import Any

from torchdist.errors import PeerLostError
from torchdist.strategies.parameter_server.server.service import Service
from torchdist.strategies.parameter_server.server.state import Tag
from torchdist.strategies.parameter_server.server.workers import NotYet, Sender


class Tasks(Service):
    def coordinate(self, sender: Sender) -> None:
        """What an earlier chief scheduled is dropped, since nobody waits for it."""
        if self._state.coordinator != sender.life:
            self._change("coordinate", life=sender.life, ranks=self._state.job["replicas"])

    def schedule(self, sender: Sender, tag: Tag, task: dict[str, Any]) -> None:
        self._once(tag, "schedule", task=task)

    def complete(self, sender: Sender, task: int, outcome: Any) -> None:
        if task in self._state.tasks:
            self._change("complete", task=task, outcome=outcome)

    def _is_abandoned(self, rank: int, life: str) -> bool:
        return self._workers.is_out(rank) or self._workers.lives.get(rank, life) != life

    def take(self, sender: Sender) -> dict[str, Any] | None:
        """The oldest task that no living worker holds. None once the chief has finished."""
        state = self._state
        if 0 in state.done:
            return None
        number = next((task for task, holder in state.holders.items() if holder == sender), None)
        for task in state.tasks if number is None else ():
            if task not in state.holders or self._is_abandoned(*state.holders[task]):
                number = task
                break
        if number is None:
            raise self._workers.wait_for([0], "This worker's next function", may_restart=True)
        self._change("assign", task=number, rank=sender.rank, life=sender.life)
        waited = sender.rank in self._workers.waiting
        return {**state.tasks[number], "id": number, "floor": next(iter(state.tasks)), "waited": waited}

    def collect(self, sender: Sender, received: list[int], patience: float) -> dict[int, Any]:
        """Outcomes by ticket."""
        inbox, workers = self._state.inboxes[sender.rank], self._workers
        if any(ticket in inbox for ticket in received):
            self._change("acknowledge", rank=sender.rank, tickets=received)
        if inbox:
            return inbox
        ranks = range(self._state.job["replicas"], workers.ranks)
        if all(workers.is_absent(rank, patience) for rank in ranks):
            raise PeerLostError(
                f"No worker has been there to run the scheduled functions for {patience:g} s. Start some.",
                ranks,
            )
        raise NotYet("The scheduled functions", ranks)
