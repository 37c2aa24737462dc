"""The first server's calls for the coordinator's queue."""

from typing import Any

from torchdist.errors import PeerLostError
from torchdist.strategies.parameter_server.server.service import Service
from torchdist.strategies.parameter_server.server.state import Tag
from torchdist.strategies.parameter_server.server.workers import NotYet, Sender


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

    def take(self, sender: Sender) -> dict[str, Any] | None:
        """The oldest task that no living worker holds. None once the chief has finished."""
        state = self.state
        if 0 in state.done:
            return None
        number = next((task for task, holder in state.holders.items() if holder == sender), None)
        for task in state.tasks if number is None else ():
            if task not in state.holders or self._is_abandoned(*state.holders[task]):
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
        if inbox:
            return inbox
        ranks = range(self.state.job["replicas"], workers.ranks)
        if all(workers.is_absent(rank, patience) for rank in ranks):
            raise PeerLostError(
                f"No worker has been there to run the scheduled functions for {patience:g} s. Start some.",
                ranks,
            )
        raise NotYet("The scheduled functions", ranks)
