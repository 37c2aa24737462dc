"""A server's calls for joining, variables, weights and updates."""

import functools
from typing import Any

from torch import Tensor

from torchdist.errors import ReplicaMismatchError
from torchdist.strategies.parameter_server.server.desk import Desk, result_of
from torchdist.strategies.parameter_server.server.holdings import Tag
from torchdist.strategies.parameter_server.server.roster import NotYet, Sender

_MAKERS = ("make_variable", "make_pieces", "make_table", "make_optimizer")


def _add(total: Tensor, addend: Tensor) -> Tensor:
    return addend + total if total.is_sparse else total.add_(addend)


def _first_difference(here: Any, there: Any) -> str:
    if isinstance(here, list) and isinstance(there, list):
        here, there = next(
            pair for pair in zip([*here, "nothing"], [*there, "nothing"], strict=False) if pair[0] != pair[1]
        )
    return f"{here!s:.300} where the servers have {there!s:.300}"


class Membership(Desk):
    def join(self, sender: Sender, job: dict[str, Any]) -> str:
        holdings, roster = self._holdings, self._roster
        others = [
            rank
            for rank in roster.lives.keys() & holdings.seen
            if rank != sender.rank and not roster.is_out(rank)
        ]
        for key, value in job.items() if others else ():
            if key != "life" and holdings.job[key] != value:
                raise ReplicaMismatchError(
                    f"rank {sender.rank} has {key}={value!r} but rank {others[0]} has {holdings.job[key]!r}. "
                    "Give every task the same settings."
                )
        returns, replicas = sender.rank in holdings.seen, job["replicas"]
        if holdings.done and roster.lives.keys() == {sender.rank}:  # this may be a new job
            self._change("reopen")
        self._change("join", rank=sender.rank, job=job)
        training = {rank // replicas for rank in others} - {sender.rank // replicas}
        if returns and (training := training - ({0} if holdings.coordinator else set())):
            slowest = min(holdings.clocks.get(worker, 0) for worker in training)
            self._change(
                "set_clock", worker=sender.rank // replicas, steps=slowest
            )  # or it would hold them up
        return holdings.history

    def await_joined(self, sender: Sender) -> None:
        if missing := set(range(self._roster.ranks)) - self._holdings.seen:
            raise NotYet("Closing the chief, through which the workers find the servers,", missing)

    def leave(self, sender: Sender, failure: str | None) -> None:
        if failure is None:
            self._change("finish", rank=sender.rank)
        else:
            self._roster.failed(sender.rank, failure)

    def declare(
        self, sender: Sender, key: str, form: Any, change: str, arguments: dict[str, Any] | None
    ) -> None:
        """The chief's `arguments` make it, unless it is there already. The others pass None, and wait."""
        if key in self._holdings.declared:
            if form != self._holdings.declared[key]:
                raise ReplicaMismatchError(
                    f"for {key}, rank {sender.rank} has "
                    f"{_first_difference(form, self._holdings.declared[key])}. Make the same things in the "
                    "same order on every worker. If the servers have resumed another job, use a new "
                    "snapshot_dir."
                )
        elif arguments is None:
            raise self._roster.wait_for([0], f"Getting the first value of {key}", may_restart=True)
        elif change in _MAKERS:
            self._change("declare", key=key, form=form, change=change, arguments=arguments)

    def agree(self, sender: Sender, key: str, value: Any = None, waits: bool = False) -> Any:
        """The first value that anyone gave. With None it only looks, or `waits` for the chief's."""
        notes = self._holdings.notes
        if key not in notes and value is not None:
            self._change("note", key=key, value=value)
        if key not in notes and waits:
            raise self._roster.wait_for([0], key, may_restart=True)
        return notes.get(key)


class Variables(Desk):
    def read_variable(self, sender: Sender, key: str) -> list[Any]:
        return self._holdings.variables[key]

    def set_variable(
        self, sender: Sender, tag: Tag, key: str, value: Tensor, adds: bool, version: int | None
    ) -> Tensor | None:
        """With `version`, only if nobody has changed it since; else the result is None."""
        current, changes = self._holdings.variables[key]
        if version not in (None, changes) and self._holdings.recall(tag) is None:
            return None
        result: Tensor | None = self._once(tag, "set_variable", key=key, value=value, adds=adds)
        return current if result is None else result


class Training(Desk):
    @functools.cached_property
    def _staged(self) -> dict[int, tuple[Tag, dict[int, dict[str, Any]]]]:
        """For each set of ranks that step together: the step, and their addends."""
        return {}

    def read(self, sender: Sender, keys: list[str], edits: dict[str, Tensor]) -> dict[str, Any]:
        if edits:
            self._change("write", pieces=edits)
        return {"weights": {key: self._holdings.weights.pieces[key].detach() for key in keys}}

    def read_rows(self, sender: Sender, rows: list[tuple[str, Tensor]]) -> list[Tensor]:
        pieces = self._holdings.weights.pieces
        return [pieces[key].detach().index_select(0, ids) for key, ids in rows]

    def read_block(self, sender: Sender, key: str, block: list[int]) -> Tensor:
        return self._holdings.weights.read_block(key, *block)

    def read_state(
        self, sender: Sender, optimizer: str, blocks: dict[str, list[int] | None]
    ) -> dict[str, Any]:
        return {
            key: self._holdings.weights.read_state(optimizer, key, block) for key, block in blocks.items()
        }

    def write(self, sender: Sender, **arguments: Any) -> None:
        self._change("write", **arguments)

    def write_state(self, sender: Sender, **arguments: Any) -> None:
        self._change("write_state", **arguments)

    def read_shared_state(self, sender: Sender, optimizer: str) -> dict[Any, Any]:
        return self._holdings.weights.read_shared_state(optimizer)

    def write_shared_state(self, sender: Sender, **arguments: Any) -> None:
        self._change("write_shared_state", **arguments)

    def await_turn(self, sender: Sender, bound: int) -> None:
        """Until one more step would leave this worker at most `bound` ahead of any that is training."""
        roster, clocks, replicas = self._roster, self._holdings.clocks, self._holdings.job["replicas"]
        least = clocks.get(sender.rank // replicas, 0) + 1 - max(bound, 1)
        idle = {
            rank // replicas for rank in range(roster.ranks) if rank in roster.waiting or roster.is_out(rank)
        }
        behind = [
            worker * replicas
            for worker in range(roster.ranks // replicas)
            if worker not in idle and clocks.get(worker, 0) < least
        ]
        if behind:
            raise NotYet(f"optimizer.step(), with consistency={bound},", behind)

    def stage(self, sender: Sender, tag: Tag, members: int, addend: dict[str, Any]) -> None:
        crew = sender.rank // members
        if crew not in self._staged or self._staged[crew][0] != tag:
            self._staged[crew] = tag, {}
        self._staged[crew][1][sender.rank % members] = addend

    def step(
        self, sender: Sender, tag: Tag, members: int, addend: dict[str, Any] | None, **update: Any
    ) -> dict[str, Any] | None:
        """Apply the members' addends, once. None asks for this member's, which a restart has lost."""
        if (reply := self._holdings.recall(tag)) is not None:
            options = result_of(reply)
        else:
            if addend is not None:
                self.stage(sender, tag, members, addend)
            crew = sender.rank // members
            staged, addends = self._staged.get(crew, (None, {}))
            if staged != tag or sender.rank % members not in addends:
                return None
            if missing := [crew * members + member for member in range(members) if member not in addends]:
                raise self._roster.wait_for(missing, "optimizer.step()")
            del self._staged[crew]
            gradients: dict[str, Tensor] = {}
            for member in range(members):  # in one order, so that every run rounds alike
                for key, gradient in addends[member]["gradients"].items():
                    gradients[key] = _add(gradients[key], gradient) if key in gradients else gradient
            worker = sender.rank // self._holdings.job["replicas"]
            options = self._once(
                tag, "step", worker=worker, edits=addends[0]["edits"], gradients=gradients, **update
            )
        return {"weights": self._holdings.weights.lend(update["groups"]), "options": options or {}}

    def skip_step(self, sender: Sender, tag: Tag) -> None:
        worker = sender.rank // self._holdings.job["replicas"]
        self._once(tag, "set_clock", worker=worker, steps=self._holdings.clocks.get(worker, 0) + 1)
