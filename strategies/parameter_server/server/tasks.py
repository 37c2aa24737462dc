"""The first server's calls for the coordinator's queue."""

from typing import Any

from torchdist.errors import PeerLostError
from torchdist.strategies.parameter_server.server.desk import Desk
from torchdist.strategies.parameter_server.server.holdings import Tag
from torchdist.strategies.parameter_server.server.roster import NotYet, Sender


class Tasks(Desk):
    def coordinate(self, sender: Sender) -> None:
        """What an earlier chief scheduled is dropped, since nobody waits for it."""
        if self._holdings.coordinator != sender.life:
            self._change("coordinate", life=sender.life, ranks=self._holdings.job["replicas"])

    def schedule(self, sender: Sender, tag: Tag, task: dict[str, Any]) -> None:
        self._once(tag, "schedule", task=task)

    def complete(self, sender: Sender, task: int, outcome: Any) -> None:
        if task in self._holdings.tasks:
            self._change("complete", task=task, outcome=outcome)

    def _is_abandoned(self, rank: int, life: str) -> bool:
        return self._roster.is_out(rank) or self._roster.lives.get(rank, life) != life

    def take(self, sender: Sender) -> dict[str, Any] | None:
        """The oldest task that no living worker holds. None once the chief has finished."""
        holdings = self._holdings
        if 0 in holdings.done:
            return None
        number = next((task for task, holder in holdings.holders.items() if holder == sender), None)
        for task in holdings.tasks if number is None else ():
            if task not in holdings.holders or self._is_abandoned(*holdings.holders[task]):
                number = task
                break
        if number is None:
            raise self._roster.wait_for([0], "This worker's next function", may_restart=True)
        self._change("assign", task=number, rank=sender.rank, life=sender.life)
        waited = sender.rank in self._roster.waiting
        return {**holdings.tasks[number], "id": number, "floor": next(iter(holdings.tasks)), "waited": waited}

    def collect(self, sender: Sender, received: list[int], patience: float) -> dict[int, Any]:
        """Outcomes by ticket."""
        inbox, roster = self._holdings.inboxes[sender.rank], self._roster
        if any(ticket in inbox for ticket in received):
            self._change("acknowledge", rank=sender.rank, tickets=received)
        if inbox:
            return inbox
        workers = range(self._holdings.job["replicas"], roster.ranks)
        if all(roster.is_absent(rank, patience) for rank in workers):
            raise PeerLostError(
                f"No worker has been there to run the scheduled functions for {patience:g} s. Start some.",
                workers,
            )
        raise NotYet("The scheduled functions", workers)
