"""Several tables that are placed together and looked up in one exchange."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchdist.embedding.layout import DISTRIBUTED
from torchdist.embedding.shards import table_shard
from torchdist.embedding.tables import Table, look_up

_SLACK = 1.1  # of a fair share of the bytes, which a rank may hold so that the work is even


def _bytes(table: Table, rank: int | None = None) -> int:
    rows = table.num_embeddings if rank is None else len(table_shard(table.weight).layout.span(rank))
    return rows * table.embedding_dim * table.weight.element_size()


def _place(tables: list[Table]) -> None:
    """Localize each "auto" table that fits in one rank's fair share, on the rank with the least load.

    Load counts bytes and columns alike, because the work of a lookup goes with the columns.
    """
    ranks = range(tables[0].num_shards)
    all_bytes, all_columns = sum(map(_bytes, tables)), sum(table.embedding_dim for table in tables)

    def load(table: Table) -> float:
        return _bytes(table) / all_bytes + table.embedding_dim / all_columns

    loads = [sum(load(table) for table in tables if table.target_rank == rank) for rank in ranks]
    movable = [
        table
        for table in tables
        if table.mode == "auto"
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

    def forward(self, features: Mapping[str, Any]) -> dict[str, Tensor]:
        """`{name: tensor}` from `{name: ids}`. Bags also take `(ids, offsets[, weights])`."""
        if not isinstance(features, Mapping):
            raise TypeError(
                f"EmbeddingCollection takes a dict of ids by table, not {type(features).__name__}."
            )
        tables = self._tables()
        if unknown := [name for name in features if name not in tables]:
            raise KeyError(f"There is no table {unknown[0]!r}. The tables are: {', '.join(tables)}.")
        calls = [
            (
                name,
                table,
                tuple(features[name]) if isinstance(features[name], tuple | list) else (features[name],),
            )
            for name, table in tables.items()
            if name in features
        ]
        results = dict(zip((name for name, _, _ in calls), look_up(calls) if calls else [], strict=True))
        return {name: results[name] for name in features}

    def plan(self) -> str:
        """Where each table is, and the bytes of weights on each rank, ready to print."""
        tables = self._tables()
        width, distinct = max(map(len, tables)), set(tables.values())
        lines = [
            f"{name:{width}}  {table.num_embeddings:>13,} x {table.embedding_dim:<4}  {_bytes(table):>17,} "
            f"bytes  {table_shard(table.weight).layout}"
            for name, table in tables.items()
        ]
        ranks = range(next(iter(distinct)).num_shards)
        return "\n".join(
            lines
            + [f"rank {rank}: {sum(_bytes(table, rank) for table in distinct):,} bytes" for rank in ranks]
        )
