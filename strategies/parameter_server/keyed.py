"""A worker's calls for the tables that grow. Servers never talk to each other, so a worker leads eviction."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdist.collectives.communicator import Communicator
from torchdist.embedding.growing import eviction, state
from torchdist.embedding.growing.rows import KEYS, by_row
from torchdist.embedding.shards import KeyStore, Shard
from torchdist.sharding import Keyed, Placed
from torchdist.strategies.parameter_server.servers import Servers
from torchdist.updater import State, as_replicated
from torchdist.values import read_all


def _homes(shard: Shard) -> list[int]:
    return [piece.server for piece in shard.place.pieces]


def _key(shard: Shard) -> str:
    key: str = shard.place.pieces[0].key
    return key


class ServerKeys(KeyStore):
    """The servers' shards of the tables that grow."""

    def __init__(self, servers: Servers, comm: Communicator) -> None:
        self._servers, self._comm = servers, comm

    def _ask(self, shard: Shard, call: str, **arguments: Any) -> list[Any]:
        asked = {server: {"key": _key(shard), **arguments} for server in _homes(shard)}
        return list(self._servers.call_each(call, asked).values())

    def _export(self, shard: Shard, part: int, parts: int) -> list[state.Tensors]:
        found: list[state.Tensors] = self._ask(shard, "read_keys", part=part, parts=parts)
        for each in found[not part :]:
            each[state.HEADER] = each[state.HEADER][:0]
        return found

    def read(self, shard: Shard, weight: Tensor, since: int | None = None) -> list[state.Tensors]:
        """Between barriers, as `state_dict` is already, so that all replicas get the same."""
        if since is None:
            return self._export(shard, 0, 1)
        if not self._comm.is_alone:
            self._comm.barrier(f"changes({since}) of table number {shard.number}")
        return self._ask(shard, "read_changes", since=since, now=shard.store.step_now(shard.keys))

    def own_part(self, shard: Shard, weight: Tensor) -> list[state.Tensors]:
        return self._export(shard, self._comm.rank, self._comm.size)

    def load(self, shard: Shard, weight: Tensor, whole: dict[str, Any], is_checkpoint: bool) -> None:
        """Between barriers, so that no replica's lookup sees a table half loaded."""
        self._comm.barrier("load_state_dict of a table")
        if self._comm.rank == 0 and (self._servers.takes_restore or not is_checkpoint):
            self._ask(shard, "clear_keys", header=whole[state.HEADER], is_checkpoint=is_checkpoint)
            for server, chunk in state.table_chunks(whole, shard.layout, _homes(shard)):
                self._servers.call(server, "write_keys", key=_key(shard), chunk=chunk)
        self._comm.barrier("the end of load_state_dict")

    def evict(self, shards: Sequence[Shard], results: Sequence[dict[str, Any]]) -> None:
        """After an update. `results` has each server's counts of admitted and waiting keys, and its clock."""
        is_any_full = False
        for shard in shards:
            facts = torch.tensor([each[_key(shard)] for each in results if _key(shard) in each], device="cpu")
            if not len(facts):  # it had no gradient
                continue
            keyed, sizes = shard.keys, facts[:, :2].sum(0).tolist()
            is_any_full |= keyed.max_rows is not None and max(sizes) > keyed.max_rows
            keyed.total = eviction.rows_left(keyed.max_rows, sizes[0])
            if self._comm.rank == 0:
                census, evict = (
                    functools.partial(self._census, shard),
                    functools.partial(self._ask, shard, "evict"),
                )
                eviction.evict_if_full(keyed.max_rows, sizes, int(facts[:, 2].max()), census, evict)
        if is_any_full:
            self._comm.barrier("an eviction")

    def _census(self, shard: Shard, **digit: Any) -> Tensor:
        return torch.stack(self._ask(shard, "census", **digit)).sum(0)


# An optimizer's state for such a table goes with its keys.


def placed_state(found: Sequence[tuple[State, State]]) -> State:
    """From each server's other entries, and its blocks of rows."""
    entries = as_replicated(found[0][0])
    for name, block in found[0][1].items():
        entries[name] = Placed(block, Keyed(functools.partial(list, [blocks[name] for _, blocks in found])))
    return entries


def state_for(shard: Shard, server: int, entries: State) -> State:
    """That server's part of a whole or stored state."""
    found: State = read_all(state.own_rows(entries, shard.layout, server))
    return found


def state_writes(shard: Shard, server: int, entries: State) -> Iterator[dict[str, Any]]:
    """The same as arguments for `write_state`, a chunk at a time. The first replaces what the server has."""
    yield {
        "key": _key(shard),
        "start": 0,
        "entries": state_for(shard, -1, entries) if entries else {},
        "blocks": {},
    }
    start = 0
    for _, chunk in state.chunks(entries, KEYS, by_row(entries), shard.layout, [server]) if entries else ():
        yield {"key": _key(shard), "start": start, "entries": {}, "blocks": chunk}
        start += len(chunk[KEYS])
