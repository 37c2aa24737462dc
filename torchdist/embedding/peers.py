"""The store in which the training ranks hold the rows themselves."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.relayed import Alone
from torchdist.embedding import requests
from torchdist.embedding.allocation import prefer_huge_pages
from torchdist.embedding.growing import eviction, state
from torchdist.embedding.growing.rows import KeyedRows
from torchdist.embedding.layout import Layout
from torchdist.embedding.lookup import Lookup, LookupFunction
from torchdist.embedding.shards import Answer, FirstRows, KeyStore, Query, Shard, TableStore, table_shard


class PeerStore(TableStore):
    """Each rank holds a shard, and answers the others' lookups. A lone rank holds everything."""

    def __init__(
        self,
        device: torch.device,
        comm: Communicator | None = None,
        gradient_factor: Callable[[], float] = lambda: 1.0,
        seat: tuple[int, int] | None = None,
        has_copies: bool = False,
    ) -> None:
        """The ranks' gradients are summed, and then multiplied by `gradient_factor()`.

        A joiner gives the rank and size to assume until it is admitted, so that it never holds a whole table.
        With `has_copies`, ranks outside `comm` hold the same rows, so one shard is no plain parameter.
        """
        self.device, self._gradient_factor = device, gradient_factor
        self._comm = comm if comm is not None and (comm.is_plural or has_copies) else Alone()
        self.rank, self.shards = self._comm.rank, self._comm.size
        if seat is not None:
            self.rank, self.shards = min(seat[0], seat[1] - 1), seat[1]
        self.across = self._comm if self._comm is comm else None
        self._term = 0  # counts the groups of ranks
        self._tables = weakref.WeakKeyDictionary[Any, int | None]()  # each one's target in the first group

    def note_table(self, table: Any) -> None:
        self._tables[table] = None

    def regroup(self, term: int) -> None:
        self.rank, self.shards, self._term = self._comm.rank, self._comm.size, self._term + 1
        for table, first in list(self._tables.items()):
            weight, shard = table.weight, table_shard(table.weight)
            target = self._tables[table] = shard.layout.target if first is None else first
            layout = Layout(shard.layout.rows, self.shards, target if target < 0 else target % self.shards)
            if shard.keyed is not None:
                shard.keyed.clear(weight)
                shard.layout, shard.keyed.is_lost, weight.grad = layout, True, None
                continue
            weight.data = weight.new_empty(0, shard.width)  # first, or both would be in memory
            # Not zeros: a table that no checkpoint restores must not pass for one that has values.
            rows = prefer_huge_pages(weight.new_empty(self.rows_held(layout), shard.width)).fill_(torch.nan)
            shard.hold(weight, rows, layout, table.padding_idx)

    def _check_admitted(self) -> None:
        if self.shards != self._comm.size:
            raise RuntimeError(
                "A process that joins a job cannot read a table in its set-up, since the other ranks hold "
                "the rows. Move that into the function that checkpointer.run calls."
            )

    def __reduce__(self) -> Any:
        if self.shards > 1:
            raise RuntimeError(
                "This rank holds only a part of a sharded table, so it cannot be pickled. "
                "Call strategy.state_dict(model) on every rank, and save that."
            )
        return PeerStore, (self.device,)

    def rows_held(self, layout: Layout) -> int:
        return len(layout.span(self.rank))

    def create(self, shard: Shard, first: FirstRows) -> Tensor:
        return first.make(self.rank, self.device)

    def load(self, shard: Shard, whole: Tensor) -> Tensor:
        return shard.layout.cut(whole, self.rank)

    def key_store(self) -> KeyStore:
        return _PeerKeys(self, self._comm)

    def refuse(self, error: Exception, weights: Sequence[Tensor], signature: str, is_async: bool) -> Answer:
        return self._begin(weights, signature, is_async, [], error)

    def look_up(self, queries: Sequence[Query], signature: str) -> Sequence[Tensor]:
        return self._begin([query.weight for query in queries], signature, False, queries)()

    def prefetch(self, queries: Sequence[Query], signature: str) -> Answer:
        answer, term = self._begin([query.weight for query in queries], signature, True, queries), self._term

        def answer_if_current() -> Sequence[Tensor]:
            if term != self._term:
                raise RuntimeError(
                    "These ids were prefetched before the ranks changed. Call prefetch inside the function "
                    "that checkpointer.run calls."
                )
            return answer()

        return answer_if_current

    def _begin(
        self,
        weights: Sequence[Tensor],
        signature: str,
        is_async: bool,
        queries: Sequence[Query],
        error: Exception | None = None,
    ) -> Answer:
        """Tables of one dtype and device share their exchanges."""
        self._check_admitted()
        comm, alike, started = self._comm, dict[Any, list[int]](), []
        comm.check_allowed(signature)
        for number, weight in enumerate(weights):
            alike.setdefault((weight.dtype, weight.device), []).append(number)
        for numbers in alike.values():
            if error is None:
                started.append(requests.send([queries[each] for each in numbers], comm, signature, is_async))
            else:
                started.append(requests.refuse(comm, error, len(numbers), signature, is_async))

        def answer() -> Sequence[Tensor]:
            results: dict[int, Tensor] = {}
            for numbers, arrived in zip(alike.values(), [wait() for wait in started], strict=True):
                chosen = [queries[each] for each in numbers]
                inputs = [query.weight for query in chosen] + [query.scales for query in chosen]
                lookup = Lookup(chosen, arrived, comm, signature)
                results.update(
                    zip(numbers, LookupFunction.apply(lookup, self._gradient_factor, *inputs), strict=True)
                )
            return [results[number] for number in range(len(weights))]

        return answer

    def gather(self, rows: Tensor, layout: Layout, to: int | None = None) -> Tensor:
        self._check_admitted()
        rows = rows.detach()
        if self.shards == 1:
            return rows.clone()
        parts = self._comm.all_to_all(
            [rows if to in (None, rank) else rows[:0] for rank in range(self.shards)], "full_weight"
        )
        if to not in (None, self.rank):
            return rows.new_empty(0, *rows.shape[1:])
        whole = prefer_huge_pages(rows.new_empty(layout.rows, *rows.shape[1:]))
        for rank, part in enumerate(parts):
            layout.cut(whole, rank).copy_(part)
        return whole


class _PeerKeys(KeyStore):
    """The training ranks' shards of the tables that grow."""

    def __init__(self, store: PeerStore, comm: Communicator) -> None:
        self._store, self._comm = store, comm

    def read(self, shard: Shard, weight: Tensor, since: int | None = None) -> list[state.Tensors]:
        comm, keyed = self._comm, shard.keys
        if since is None:
            own, call = self.own_part(shard, weight)[0], "state_dict"
        else:
            own, call = (
                state.changes(keyed, weight, since, self._store.step_now(keyed), False),
                f"changes({since})",
            )
        call = f"{call} of table number {shard.number}"
        return [{name: comm.all_gather(each.to(weight.device), call)[0] for name, each in own.items()}]

    def own_part(self, shard: Shard, weight: Tensor) -> list[state.Tensors]:
        return [state.export(shard.keys, weight, self._store.rank == 0)]

    def load(self, shard: Shard, weight: Tensor, whole: dict[str, Any], is_checkpoint: bool) -> None:
        state.begin_load(shard.keys, weight, whole[state.HEADER], is_checkpoint)
        for _, chunk in state.table_chunks(whole, shard.layout, [self._store.rank]):
            state.load_chunk(shard.keys, weight, chunk)

    def after_update(self, tables: Sequence[tuple[Shard, Tensor]]) -> None:
        own = [(len(shard.keys.admitted), len(shard.keys.waiting)) for shard, _ in tables]
        sizes = self._sum(torch.tensor(own, device="cpu"), "optimizer.step() of tables that grow").tolist()
        for (shard, weight), size in zip(tables, sizes, strict=True):
            keyed = shard.keys
            census, evict = functools.partial(self._census, keyed), functools.partial(keyed.evict, weight)
            keyed.total = eviction.rows_left(keyed.max_rows, size[0])
            eviction.evict_if_full(keyed.max_rows, size, keyed.history.clock, census, evict)

    def _sum(self, counts: Tensor, call: str) -> Tensor:
        return counts if self._comm.size == 1 else self._comm.all_reduce(counts, "sum", call)

    def _census(self, keyed: KeyedRows, is_waiting: bool, **digit: Any) -> Tensor:
        return self._sum(keyed.key_set(is_waiting).census(**digit), "an eviction")
