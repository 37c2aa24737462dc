"""A server's calls for joining, variables, weights and updates."""

import functools
from typing import Any

from torch import Tensor

from torchdist.embedding.growing import state as keyed_state
from torchdist.embedding.growing.probing import read_rows
from torchdist.embedding.shards import table_shard
from torchdist.errors import ReplicaMismatchError
from torchdist.strategies.parameter_server.rpc.base import Sender
from torchdist.strategies.parameter_server.server.service import Service, result_of
from torchdist.strategies.parameter_server.server.state import Tag
from torchdist.strategies.parameter_server.server.workers import NotYet, incarnation_key

_MAKERS = ("make_variable", "make_pieces", "make_table", "make_optimizer")


def _add(total: Any, part: Any) -> Any:
    if isinstance(total, list):  # a growing table's keys and vectors
        return total + part
    return part + total if total.is_sparse else total.add_(part)


def _first_difference(here: Any, there: Any) -> str:
    if isinstance(here, list) and isinstance(there, list):
        here, there = next(
            pair for pair in zip([*here, "nothing"], [*there, "nothing"], strict=False) if pair[0] != pair[1]
        )
    return f"{here!s:.300} where the servers have {there!s:.300}"


class Membership(Service):
    """Calls for joining and leaving, and for making sure that the workers build the same things."""

    def join(self, sender: Sender, job: dict[str, Any]) -> str:
        state, workers = self.state, self.workers
        others = workers.others(sender.rank)
        returns, replicas = sender.rank in state.seen, job["replicas"]
        if state.done and workers.incarnations.keys() == {sender.rank}:  # this may be a new job
            self.change("reopen")
        self.change("join", rank=sender.rank, job=job)
        self.change("note", key=incarnation_key(sender.rank), value=sender.incarnation)
        training = {rank // replicas for rank in others} - {sender.rank // replicas}
        if returns and (training := training - ({0} if state.coordinator else set())):
            slowest = min(state.clocks.get(worker, 0) for worker in training)
            # Otherwise its old count of steps would hold the others up.
            self.change("set_clock", worker=sender.rank // replicas, steps=slowest)
        return state.history

    def await_joined(self, sender: Sender) -> None:
        if missing := set(range(self.workers.ranks)) - self.state.seen:
            raise NotYet("Closing the chief, through which the workers find the servers,", missing)

    def leave(self, sender: Sender, failure: str | None) -> None:
        if failure is None:
            self.change("finish", rank=sender.rank)
            self.workers.finished(sender.rank)
        else:
            self.workers.failed(sender.rank, failure)

    def declare(
        self, sender: Sender, key: str, form: Any, change: str, arguments: dict[str, Any] | None
    ) -> None:
        """The chief's `arguments` make it, unless it is there already. The others pass None, and wait."""
        if key in self.state.declared:
            if form != self.state.declared[key]:
                raise ReplicaMismatchError(
                    f"for {key}, rank {sender.rank} has "
                    f"{_first_difference(form, self.state.declared[key])}. Make the same things in the "
                    "same order on every worker. If the servers have resumed another job, use a new "
                    "snapshot_dir."
                )
        elif arguments is None:
            raise self.workers.wait_for([0], f"Getting the first value of {key}", may_restart=True)
        elif change in _MAKERS:
            self.change("declare", key=key, form=form, change=change, arguments=arguments)

    def agree(self, sender: Sender, key: str, value: Any = None, waits: bool = False) -> Any:
        """The first value that anyone gave. With None it only looks, or `waits` for the chief's."""
        notes = self.state.notes
        if key not in notes and value is not None:
            self.change("note", key=key, value=value)
        if key not in notes and waits:
            raise self.workers.wait_for([0], key, may_restart=True)
        return notes.get(key)


class Variables(Service):
    """Calls for `td.Variable`."""

    def read_variable(self, sender: Sender, key: str) -> list[Any]:
        return self.state.variables[key]

    def set_variable(
        self, sender: Sender, tag: Tag, key: str, value: Tensor, adds: bool, version: int | None
    ) -> Tensor | None:
        """With `version`, only if nobody has changed it since; else the result is None."""
        current, changes = self.state.variables[key]
        if version not in (None, changes) and self.state.recall(tag) is None:
            return None
        result: Tensor | None = self.once(tag, "set_variable", key=key, value=value, adds=adds)
        return current if result is None else result


class GrowingTables(Service):
    """Calls that read, load and evict the keys of tables that grow."""

    def read_keys(self, sender: Sender, key: str, part: int, parts: int) -> dict[str, Tensor]:
        return keyed_state.part_of(self.state.weights.keyed.export(key), part, parts)

    def read_changes(self, sender: Sender, **arguments: Any) -> Any:
        """It is a change too, since later updates' stamps depend on it."""
        return self.change("changes", **arguments)

    def census(self, sender: Sender, key: str, is_waiting: bool, **digit: Any) -> Tensor:
        return self.state.weights.keyed.rows(key).key_set(is_waiting).census(**digit)

    def evict(self, sender: Sender, **arguments: Any) -> None:
        self.change("evict", **arguments)

    def clear_keys(self, sender: Sender, **arguments: Any) -> None:
        self.change("clear_keys", **arguments)

    def write_keys(self, sender: Sender, **arguments: Any) -> None:
        self.change("write_keys", **arguments)


class Training(Service):
    """Calls that read, write and update the weights and the optimizers' state."""

    @functools.cached_property
    def _staged(self) -> dict[int, tuple[Tag, dict[int, dict[str, Any]]]]:
        """For each set of ranks that step together: the step, and what each has pushed."""
        return {}

    def read(self, sender: Sender, keys: list[str], edits: dict[str, Tensor]) -> dict[str, Any]:
        if edits:
            self.change("write", pieces=edits)
        return {"weights": {key: self.state.weights.pieces[key].detach() for key in keys}}

    def read_rows(self, sender: Sender, rows: list[tuple[str, Tensor]]) -> list[Tensor]:
        pieces = self.state.weights.pieces
        return [read_rows(pieces[key], table_shard(pieces[key]).keyed, ids) for key, ids in rows]

    def read_block(self, sender: Sender, key: str, block: list[int]) -> Tensor:
        return self.state.weights.read_block(key, *block)

    def read_state(
        self, sender: Sender, optimizer: str, blocks: dict[str, list[int] | None]
    ) -> dict[str, Any]:
        return {key: self.state.weights.read_state(optimizer, key, block) for key, block in blocks.items()}

    def write(self, sender: Sender, **arguments: Any) -> None:
        self.change("write", **arguments)

    def write_state(self, sender: Sender, **arguments: Any) -> None:
        self.change("write_state", **arguments)

    def read_shared_state(self, sender: Sender, optimizer: str) -> dict[Any, Any]:
        return self.state.weights.read_shared_state(optimizer)

    def write_shared_state(self, sender: Sender, **arguments: Any) -> None:
        self.change("write_shared_state", **arguments)

    def await_turn(self, sender: Sender, bound: int) -> None:
        """Until one more step would leave this worker at most `bound` ahead of any that is training."""
        workers, clocks, replicas = self.workers, self.state.clocks, self.state.job["replicas"]
        least = clocks.get(sender.rank // replicas, 0) + 1 - max(bound, 1)
        idle = {
            rank // replicas
            for rank in range(workers.ranks)
            if rank in workers.waiting or workers.is_out(rank) or workers.is_paused(rank)
        }
        behind = [
            worker * replicas
            for worker in range(workers.ranks // replicas)
            if worker not in idle and clocks.get(worker, 0) < least
        ]
        if behind:
            raise NotYet(f"optimizer.step(), with consistency={bound},", behind)

    def stage(self, sender: Sender, tag: Tag, members: int, push: dict[str, Any]) -> None:
        group = sender.rank // members
        if group not in self._staged or self._staged[group][0] != tag:
            self._staged[group] = tag, {}
        self._staged[group][1][sender.rank % members] = push

    def step(
        self, sender: Sender, tag: Tag, members: int, push: dict[str, Any] | None, **update: Any
    ) -> dict[str, Any] | None:
        """Apply the members' pushes, once. None asks for this member's, which a restart has lost."""
        if (reply := self.state.recall(tag)) is not None:
            options = result_of(reply)
        else:
            if push is not None:
                self.stage(sender, tag, members, push)
            group = sender.rank // members
            staged, pushes = self._staged.get(group, (None, {}))
            if staged != tag or sender.rank % members not in pushes:
                return None
            if missing := [group * members + member for member in range(members) if member not in pushes]:
                raise self.workers.wait_for(missing, "optimizer.step()")
            del self._staged[group]
            gradients: dict[str, Tensor] = {}
            for member in range(members):  # in one order, so that every run rounds alike
                for key, gradient in pushes[member]["gradients"].items():
                    gradients[key] = _add(gradients[key], gradient) if key in gradients else gradient
            worker = sender.rank // self.state.job["replicas"]
            options = self.once(
                tag, "step", worker=worker, edits=pushes[0]["edits"], gradients=gradients, **update
            )
        options = dict(options or {})
        sizes = {key: options.pop(key) for key in list(options) if isinstance(key, str)}
        return {"weights": self.state.weights.lend(update["groups"]), "options": options, "sizes": sizes}

    def skip_step(self, sender: Sender, tag: Tag) -> None:
        worker = sender.rank // self.state.job["replicas"]
        self.once(tag, "set_clock", worker=worker, steps=self.state.clocks.get(worker, 0) + 1)
