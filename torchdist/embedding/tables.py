"""Drop-in replacements for nn.Embedding and nn.EmbeddingBag."""

import numbers
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from torchdist import context, sharding
from torchdist.eager import eager
from torchdist.embedding import gradients, initial, inputs
from torchdist.embedding.layout import DISTRIBUTED, parse_mode
from torchdist.embedding.peers import PeerStore
from torchdist.embedding.shards import REPLACED, FirstRows, Query, Shard, TableStore, shard_of
from torchdist.errors import ReplicaMismatchError, dissenters
from torchdist.raw import as_bytes

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

Finish = Callable[[Tensor], Tensor]


def _positive(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) < 1 << 56:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
    return int(value)


class Table(nn.Module):
    """What both kinds of table share. All ranks make one together, and take the chief's seed."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "distributed",
        initializer: Callable[[Tensor], Any] | None = None,
        padding_idx: int | None = None,
        sparse: bool = False,
        dtype: torch.dtype | None = None,
        _values: Tensor | None = None,
    ) -> None:
        super().__init__()
        rows = self.num_embeddings = _positive(num_embeddings, "num_embeddings")
        self.embedding_dim = _positive(embedding_dim, "embedding_dim")
        if padding_idx is not None and not (
            isinstance(padding_idx, numbers.Integral) and -rows <= int(padding_idx) < rows
        ):
            raise ValueError(f"padding_idx must be one of the {rows} rows, not {padding_idx!r}.")
        if (dtype := dtype or torch.get_default_dtype()) not in _DTYPES:
            raise ValueError(f"A table's dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype}.")
        if initializer is not None and not callable(initializer):
            raise TypeError(
                "initializer must be a function that fills a tensor. For given values, use from_pretrained."
            )
        self.mode, self.sparse = mode, bool(sparse)
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        self.name: str | None = None  # in its collection or model
        store = context.find(TableStore) or PeerStore(torch.get_default_device())  # type: ignore[type-abstract]
        self._shard = Shard(
            store, parse_mode(mode, rows, store.shards), self.embedding_dim, self.sparse, None
        )
        self._shard.number, store.tables_made = store.tables_made, store.tables_made + 1
        self.weight = nn.Parameter(torch.empty(0, self.embedding_dim, dtype=dtype, device=store.device))
        self._shard.hold(
            self.weight, self._first_rows(initializer, _values), self._shard.layout, self.padding_idx
        )
        self._adopt_weight()

    def _first_rows(self, initializer: Callable[[Tensor], Any] | None, values: Tensor | None) -> Tensor:
        store, layout = self._shard.store, self._shard.layout
        if values is None:
            seed = int(torch.randint(1 << 62, (), device="cpu"))
        else:
            seed = zlib.crc32(as_bytes(values.cpu().contiguous()).numpy().data) if store.shards > 1 else 0
        declared, seeds = zip(
            *store.peers.gather_values([self._declaration(), seed], "a new table"), strict=True
        )
        if odd := dissenters(declared):
            raise ReplicaMismatchError(
                f"The ranks declare different tables: {declared[0]} on rank 0 but {declared[odd[0]]} on rank "
                f"{odd[0]}. Make the same tables, in the same order, on every rank.",
                odd,
            )
        dtype, padding = self.weight.dtype, self.padding_idx

        def make(rank: int, device: torch.device) -> Tensor:
            span = layout.span(rank)
            rows = torch.empty(len(span), self.embedding_dim, dtype=dtype, device=device)
            if values is not None and len(set(seeds)) == 1:
                return rows.copy_(layout.cut(values, rank))
            if values is not None:  # they differ, so the chief deals out its own
                parts = [values[:0] if rank else layout.cut(values, peer) for peer in range(store.shards)]
                return rows.copy_(store.peers.all_to_all(parts, "from_pretrained")[0])
            if initializer is None:
                initial.fill_normal(rows, span, seeds[0])
            else:
                initial.fill_by(initializer, rows, seeds[0] + rank)
            initial.clear_padding(rows, span, padding)
            return rows

        drawn_from = seeds[0] if values is None and initializer is None else None
        return store.create(self._shard, FirstRows(make, drawn_from, padding, dtype, declared[0]))

    def _adopt_weight(self) -> None:
        sharding.mark(self.weight, self._shard)
        self._shard.store.note_table(self)
        trainable = self.weight.requires_grad
        self.weight.requires_grad_().register_post_accumulate_grad_hook(gradients.guard)
        self.weight.requires_grad_(trainable)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt_weight()  # a copied parameter has lost its mark and its hook

    @classmethod
    def from_pretrained(
        cls, values: Any, *, freeze: bool = True, dtype: torch.dtype | None = None, **options: Any
    ) -> Self:
        """From a whole table, as a list, an array or a tensor: the chief's, if they differ."""
        values = np.ascontiguousarray(values) if isinstance(values, np.ndarray) else values
        try:
            whole = (
                values.detach()
                if isinstance(values, Tensor)
                else torch.as_tensor(values, dtype=dtype, device="cpu")
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"from_pretrained takes rows of numbers, all of one length: {error}") from None
        if whole.dim() != 2:
            raise ValueError(f"from_pretrained takes a 2-D table, not one of shape {list(whole.shape)}.")
        dtype = dtype or (whole.dtype if whole.is_floating_point() else torch.float32)
        table = cls(whole.shape[0], whole.shape[1], dtype=dtype, _values=whole, **options)
        table.weight.requires_grad_(not freeze)
        return table

    @property
    def global_shape(self) -> torch.Size:
        return torch.Size((self.num_embeddings, self.embedding_dim))

    @property
    def target_rank(self) -> int:
        """The rank that holds every row, or -1 if they are distributed."""
        return self._shard.layout.target

    @property
    def rank(self) -> int:
        return self._shard.store.rank

    @property
    def num_shards(self) -> int:
        return self._shard.store.shards

    def key_map(self, ids: Any) -> Tensor:
        """Each id's row in the shard of the rank that holds it."""
        tensor = torch.as_tensor(ids)
        return tensor // self.num_shards if self.target_rank == DISTRIBUTED else tensor

    @eager
    def full_weight(self) -> Tensor:
        """A copy of the whole table. Call it on every rank."""
        return self._shard.store.gather(self.weight, self._shard.layout)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        sparse = ", sparse=True" if self.sparse else ""
        return f"{self.num_embeddings}, {self.embedding_dim}, mode='{self._shard.layout}'{padding}{sparse}"

    def _declaration(self) -> str:
        auto = ", auto" if self.mode == "auto" else ""
        return f"{type(self).__name__}({self.extra_repr()}, {str(self.weight.dtype)[6:]}{auto})"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._shard.is_partial and sharding.state_dict_extent() is None:
            raise RuntimeError(
                f"This rank holds only a part of the table {prefix}weight. Call strategy.state_dict(model) "
                "on every rank to get all of it."
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (
            sharding.state_dict_extent() != "own"
            and (whole := self._shard.full(self.weight)) is not self.weight
        ):
            destination[f"{prefix}weight"] = whole

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any) -> None:
        key, errors = f"{prefix}weight", rest[-1]
        is_shard = self._shard.is_partial and sharding.state_dict_extent() == "own"
        if not is_shard and isinstance(whole := state_dict.get(key), Tensor):
            if whole.shape != self.global_shape:
                errors.append(
                    f"{key} must be the whole table, of shape {list(self.global_shape)}, not "
                    f"{list(whole.shape)}."
                )
                return
            self._shard.loads += 1
            state_dict = {**state_dict, key: self._shard.store.load(self._shard, whole)}
        # Even with assign=True it is copied, since a view would keep the whole table alive.
        super()._load_from_state_dict(
            state_dict, prefix, {**local_metadata, "assign_to_params_buffers": False}, *rest
        )

    @property
    def _id_device(self) -> torch.device:
        """On XLA, checks and shapes that depend on the ids belong on the host."""
        return torch.device("cpu") if self.weight.device.type == "xla" else self.weight.device

    def _query(self, *arguments: Any) -> tuple[Query, Finish]:
        """The checked query, and how to make the result of its matrix."""
        raise NotImplementedError


@eager
def look_up(calls: Sequence[tuple[str | None, Table, tuple[Any, ...]]]) -> list[Tensor]:
    """One exchange for all these tables. A fault in any rank's arguments is raised on every rank."""
    complaint: Exception | None = None
    store, queries, finishes = calls[0][1]._shard.store, [], []
    for name, table, arguments in calls:
        if shard_of(table.weight) is not table._shard:
            raise RuntimeError(REPLACED)
        try:
            table._shard.check_shape(table.weight)
            query, finish = table._query(*arguments)
        except (IndexError, TypeError, ValueError) as error:
            label = table._declaration() if name is None else repr(name)
            complaint = complaint or type(error)(f"Table {label} on rank {store.rank}: {error}.")
        else:
            queries.append(query)
            finishes.append(finish)
    names = ", ".join(
        f"{name or 'table'} (number {table._shard.number}) {table.num_embeddings}x{table.embedding_dim}"
        for name, table, _ in calls
    )
    if len(names) > 200:
        names = f"{len(calls)} tables (checksum {zlib.crc32(names.encode())})"
    if complaint is not None:
        store.refuse(complaint, f"a lookup in {names}")
    with torch.autocast(calls[0][1].weight.device.type, enabled=False):
        matrices = store.look_up(queries, f"a lookup in {names}")
    return [finish(matrix) for finish, matrix in zip(finishes, matrices, strict=True)]


class ShardedEmbedding(Table):
    """`nn.Embedding` with its rows spread over the ranks. All make it, after `get_strategy`.

        users = td.ShardedEmbedding(10_000_000, 64)  # `weight` is this rank's shard

    Args:
        num_embeddings, embedding_dim, padding_idx, sparse, dtype: As in `nn.Embedding`.
        mode: "distributed" puts row `r` on rank `r % N`, and "localized:K" all rows on rank K. With "auto" an
            `EmbeddingCollection` decides.
        initializer: Fills this rank's shard in place, as the functions of `nn.init` do.

    Raises ValueError if the ranks declare different tables. A bad id raises IndexError on every rank.
    """

    def forward(self, input: Tensor) -> Tensor:
        return look_up([(self.name, self, (input,))])[0]

    def _query(self, *arguments: Any) -> tuple[Query, Finish]:
        if len(arguments) != 1:
            raise TypeError("it takes ids alone. For offsets, use a ShardedEmbeddingBag")
        ids = inputs.check_ids(arguments[0], self.num_embeddings, self._id_device)
        return Query(self.weight, ids, None, None), lambda matrix: matrix.view(
            *arguments[0].shape, self.embedding_dim
        )


class ShardedEmbeddingBag(Table):
    """`nn.EmbeddingBag` with its rows spread over the ranks. `pooling` is "sum" or "mean".

        vectors = td.ShardedEmbeddingBag(10_000_000, 64, pooling="sum")(ids, offsets)

    Its other arguments and its errors are those of `ShardedEmbedding`.
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, *, pooling: str = "mean", **options: Any
    ) -> None:
        if pooling not in ("sum", "mean"):
            raise ValueError(f"Unknown pooling {pooling!r}. Use 'sum' or 'mean'.")
        self.pooling = pooling
        super().__init__(num_embeddings, embedding_dim, **options)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return look_up([(self.name, self, (input, offsets, per_sample_weights))])[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, pooling={self.pooling!r}"

    def _query(self, *arguments: Any) -> tuple[Query, Finish]:
        if not 1 <= len(arguments) <= 3:
            raise TypeError("it takes ids, (ids, offsets) or (ids, offsets, per_sample_weights)")
        given, (offsets, scales) = arguments[0], (*arguments, None, None)[1:3]
        weight = self.weight
        ids = inputs.check_ids(given, self.num_embeddings, self._id_device)
        lengths = inputs.bag_lengths(given, offsets, self._id_device)
        if scales is not None:
            scales = inputs.check_scales(scales, given, self.pooling, weight)
        if self.padding_idx is not None:
            ids, lengths, scales = inputs.drop_padding(ids, lengths, scales, self.padding_idx)
        query = Query(weight, ids, lengths, scales)
        return (
            query,
            lambda sums: (
                sums if self.pooling == "sum" else sums / lengths.clamp(min=1)[:, None].to(sums.device)
            ),
        )
