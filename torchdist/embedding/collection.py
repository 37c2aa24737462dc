"""Several tables that are placed together and looked up in one exchange."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from torchdist.embedding.layout import DISTRIBUTED
from torchdist.embedding.shards import table_shard
from torchdist.embedding.tables import Call, Table, begin_lookup, look_up

_SLACK = 1.1  # of a fair share of the bytes, which a rank may hold so that the work is even
_FIELDS = ("values", "offsets", "weights", "lengths")  # of a bag's dict, in the order of its arguments


def _bytes(table: Table, rank: int | None = None) -> int:
    """A table that grows counts as full, if it has a limit."""
    shard = table_shard(table.weight)
    layout = shard.layout
    if shard.keyed is not None:
        layout = dataclasses.replace(layout, rows=shard.keyed.max_rows or shard.keyed.total)
    rows = layout.rows if rank is None else len(layout.span(rank))
    return rows * table.embedding_dim * table.weight.element_size()


def _place(tables: list[Table]) -> None:
    """Localize each "auto" table that fits in one rank's fair share, on the rank with the least load.

    Load counts bytes and columns alike, because the work of a lookup goes with the columns.
    """
    ranks = range(tables[0].num_shards)
    all_bytes, all_columns = sum(map(_bytes, tables)) or 1, sum(table.embedding_dim for table in tables)

    def load(table: Table) -> float:
        return _bytes(table) / all_bytes + table.embedding_dim / all_columns

    loads = [sum(load(table) for table in tables if table.target_rank == rank) for rank in ranks]
    movable = [
        table
        for table in tables
        if table.mode == "auto"
        and table.num_embeddings is not None
        and table.target_rank == DISTRIBUTED
        and _bytes(table) * len(ranks) <= all_bytes
    ]
    held = [sum(_bytes(table, rank) for table in tables if table not in movable) for rank in ranks]
    for table in sorted(movable, key=_bytes, reverse=True):
        roomy = [rank for rank in ranks if held[rank] + _bytes(table) <= _SLACK * all_bytes / len(ranks)]
        target = min(roomy, key=loads.__getitem__) if roomy else min(ranks, key=held.__getitem__)
        loads[target] += load(table)
        held[target] += _bytes(table)
        shard = table_shard(table.weight)
        if shard.store.rank >= 0:  # or no rank's lookups would get cheaper
            rows = shard.store.gather(table.weight, shard.layout, to=target)
            shard.hold(
                table.weight, rows, dataclasses.replace(shard.layout, target=target), table.padding_idx
            )


def _rows(table: Table) -> str:
    return "grows" if table.num_embeddings is None else f"{table.num_embeddings:,}"


def _arguments(feature: Any) -> tuple[Any, ...]:
    if isinstance(feature, Mapping):
        named = {"values" if name in ("ids", "indices") else name: each for name, each in feature.items()}
        if len(named) == len(feature) and named.keys() <= set(_FIELDS):
            return tuple(map(named.get, _FIELDS))
    return tuple(feature) if isinstance(feature, tuple | list) else (feature,)


class Prefetched(Mapping[str, Any]):
    """A lookup's features, whose ids are already on their way. It reads as the features do."""

    def __init__(
        self,
        collection: nn.Module,
        features: Mapping[str, Any],
        names: list[Any],
        finish: Callable[[], list[Tensor]],
    ) -> None:
        self.collection, self.names, self.finish, self._features = collection, names, finish, dict(features)

    def __getitem__(self, name: str) -> Any:
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)


class EmbeddingCollection(nn.ModuleDict):
    """Named tables that are looked up in one exchange. All ranks make it, which places the "auto" tables.

        tables = td.EmbeddingCollection({"user": users, "tags": tags})
        vectors = tables({"user": ids, "tags": (tag_ids, offsets)})

    Raises TypeError unless `tables` is a dict of sharded tables.
    """

    def __init__(self, tables: Mapping[str, Table]) -> None:
        if not isinstance(tables, Mapping) or not tables:
            raise TypeError("EmbeddingCollection takes a dict of tables by name, with at least one.")
        super().__init__()
        for name, table in tables.items():
            self[name] = table
        _place(list(dict.fromkeys(tables.values())))

    def __setitem__(self, key: str, module: nn.Module) -> None:
        if not isinstance(module, Table):
            raise TypeError(
                f"{key!r} must be a ShardedEmbedding or a ShardedEmbeddingBag, not {type(module).__name__}."
            )
        if not isinstance(key, str) or not key or "." in key:
            raise ValueError(f"A table's name must be a string without dots, not {key!r}.")
        if any(table.num_shards != module.num_shards for table in self._tables().values()):
            raise ValueError(
                f"{key!r} was made under another strategy. Make every table after get_strategy()."
            )
        module.name = module.name or key
        self._modules[key] = module  # add_module would refuse names such as "items" and "type"

    def _tables(self) -> dict[str, Table]:
        return {name: table for name, table in self._modules.items() if isinstance(table, Table)}

    def _calls(self, features: Mapping[str, Any]) -> list[Call]:
        if not isinstance(features, Mapping):
            raise TypeError(
                f"EmbeddingCollection takes a dict of ids by table, not {type(features).__name__}."
            )
        tables = self._tables()
        if unknown := [name for name in features if name not in tables]:
            raise KeyError(f"There is no table {unknown[0]!r}. The tables are: {', '.join(tables)}.")
        return [
            (name, table, _arguments(features[name])) for name, table in tables.items() if name in features
        ]

    def forward(self, features: Mapping[str, Any]) -> dict[str, Tensor]:
        """`{name: tensor}` from `{name: ids}`, or from what `prefetch` returned.

        Bags also take `(ids, offsets[, weights])`, or a dict of "values", "offsets" or "lengths", and
        "weights".
        """
        if isinstance(features, Prefetched) and features.collection is self:
            names, vectors = features.names, features.finish()
        else:
            calls = self._calls(features)
            names, vectors = [call[0] for call in calls], look_up(calls) if calls else []
        results = dict(zip(names, vectors, strict=True))
        return {name: results[name] for name in features}

    def prefetch(self, features: Mapping[str, Any]) -> Mapping[str, Any]:
        """Start sending a later lookup's ids to their owners. Pass the result in place of `features`.

            upcoming = tables.prefetch(next_features)  # it travels while this step computes

        The rows are read only in that lookup, so the result is the same. Every rank calls it, in the same
        order. Bad ids raise in the lookup.
        """
        calls = self._calls(features)
        return Prefetched(
            self, features, [call[0] for call in calls], begin_lookup(calls, True) if calls else list
        )

    def plan(self) -> str:
        """Where each table is, and the bytes of weights on each rank, ready to print."""
        tables = self._tables()
        width, distinct = max(map(len, tables)), set(tables.values())
        lines = [
            f"{name:{width}}  {_rows(table):>13} x {table.embedding_dim:<4}  {_bytes(table):>17,} "
            f"bytes  {table_shard(table.weight).layout}"
            for name, table in tables.items()
        ]
        ranks = range(next(iter(distinct)).num_shards)
        return "\n".join(
            lines
            + [f"rank {rank}: {sum(_bytes(table, rank) for table in distinct):,} bytes" for rank in ranks]
        )
