"""Drop-in replacements for nn.Embedding and nn.EmbeddingBag."""

import functools
import math
import numbers
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from torchdist import context, sharding
from torchdist.arguments import is_integer
from torchdist.eager import eager
from torchdist.embedding import gradients, hashing, initial, inputs, keyed_state
from torchdist.embedding.allocation import prefer_huge_pages
from torchdist.embedding.growing.rows import KeyedRows
from torchdist.embedding.growing.state import Changes
from torchdist.embedding.kernels.forms import Cuts, Feature
from torchdist.embedding.layout import DISTRIBUTED, parse_mode
from torchdist.embedding.peers import PeerStore
from torchdist.embedding.shards import REPLACED, FirstRows, Query, Shard, TableStore, shard_of
from torchdist.errors import ReplicaMismatchError, dissenters
from torchdist.raw import as_bytes, dtype_name

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

Finish = Callable[[Tensor], Tensor]
Call = tuple[str | None, "Table", tuple[Any, ...]]  # its name in errors, the table, and its arguments


def _positive(value: Any, name: str) -> int:
    if not is_integer(value) or not 1 <= int(value) < 1 << 56:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
    return int(value)


def _padding(padding_idx: object, rows: int | None) -> int | None:
    if padding_idx is None:
        return None
    low, high = (-(1 << 63), 1 << 64) if rows is None else (-rows, rows)
    if not (isinstance(padding_idx, numbers.Integral) and low <= int(padding_idx) < high):
        which = "a 64-bit id" if rows is None else f"one of the {rows} rows"
        raise ValueError(f"padding_idx must be {which}, not {padding_idx!r}.")
    return hashing.signed(int(padding_idx)) if rows is None else int(padding_idx) % rows


def _keyed_rows(max_rows: object, min_count: object, std: Any) -> KeyedRows:
    if isinstance(std, bool) or not isinstance(std, numbers.Real) or not 0 <= float(std) < math.inf:
        raise ValueError(f"std must be a finite number, 0 or more, not {std!r}.")
    if (count := _positive(min_count, "min_count")) >> 31:
        raise ValueError(f"min_count must be below 2**31, not {count}.")
    most = None if max_rows is None else _positive(max_rows, "max_rows")
    return KeyedRows(hashing.Draw(0, float(std)), most, count)


class Table(nn.Module):
    """What both kinds of table share. All ranks make one together, and take the chief's seed."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: str = "distributed",
        initializer: Callable[[Tensor], Any] | None = None,
        padding_idx: int | None = None,
        sparse: bool = False,
        dtype: torch.dtype | None = None,
        max_rows: int | None = None,
        min_count: int = 1,
        std: float = 1.0,
        _values: Tensor | None = None,
    ) -> None:
        super().__init__()
        rows = self.num_embeddings = (
            None if num_embeddings is None else _positive(num_embeddings, "num_embeddings")
        )
        self.embedding_dim = _positive(embedding_dim, "embedding_dim")
        self.padding_idx = _padding(padding_idx, rows)
        if rows is not None and (max_rows, min_count, std) != (None, 1, 1.0):
            raise ValueError(
                "max_rows, min_count and std are for a table that grows. Pass num_embeddings=None, or for a "
                "fixed table's values, initializer=."
            )
        if rows is None and initializer is not None:
            raise ValueError(
                "A table that grows takes no initializer, since a row's first values must depend on its key "
                "alone. Pass std= instead."
            )
        keyed = _keyed_rows(max_rows, min_count, std) if rows is None else None
        if (dtype := dtype or torch.get_default_dtype()) not in _DTYPES:
            raise ValueError(f"A table's dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype}.")
        if initializer is not None and not callable(initializer):
            raise TypeError(
                "initializer must be a function that fills a tensor. For given values, use from_pretrained."
            )
        self.mode, self.sparse = mode, bool(sparse)
        self.name: str | None = None  # in its collection or model
        store = context.find(TableStore) or PeerStore(torch.get_default_device())  # type: ignore[type-abstract]
        if keyed is not None:
            store.key_store()  # which raises if it has none
        layout = parse_mode(mode, rows or 0, store.shards)
        self._shard = Shard(store, layout, self.embedding_dim, self.sparse, None, keyed=keyed)
        self._shard.number, store.tables_made = store.tables_made, store.tables_made + 1
        self.weight = nn.Parameter(torch.empty(0, self.embedding_dim, dtype=dtype, device=store.device))
        self._shard.hold(self.weight, self._first_rows(initializer, _values), layout, self.padding_idx)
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
        if (keyed := self._shard.keyed) is not None:
            keyed.draw, keyed.name = keyed.draw._replace(seed=seeds[0]), f"The table {declared[0]}"

        def make(rank: int, device: torch.device) -> Tensor:
            span = layout.span(rank)
            rows = prefer_huge_pages(torch.empty(len(span), self.embedding_dim, dtype=dtype, device=device))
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
        """Of a table that grows: as it was after this rank's last update or load."""
        return torch.Size((self.num_embeddings or self._shard.keys.total, self.embedding_dim))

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
        if self._shard.is_keyed:
            raise TypeError("The rows of a table that grows move, so it has no key_map. Look the ids up.")
        tensor = torch.as_tensor(ids)
        return tensor // self.num_shards if self.target_rank == DISTRIBUTED else tensor

    @eager
    def full_weight(self) -> Tensor:
        """A copy of the whole table, in the order of its keys if it grows. Call it on every rank."""
        if self._shard.is_keyed:
            return keyed_state.whole(self._shard, self.weight)["weight"]
        return self._shard.store.gather(self.weight, self._shard.layout)

    @eager
    def changes(self, since: Any = 0) -> Changes:
        """Return what has changed in a table that grows since that `global_step`. Call it on every rank.

            keys, rows, removed = users.changes(since=last_step)

        `keys` and `rows` are those added or updated, and `removed` is the keys evicted. 0 gives the whole
        table. Raises ValueError if `since` is in the future, or older than the log of evictions.
        """
        if not self._shard.is_keyed:
            raise TypeError("Only a table that grows (num_embeddings=None) has changes. Use full_weight().")
        return keyed_state.changes(self._shard, self.weight, since)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        sparse = ", sparse=True" if self.sparse else ""
        keyed = self._shard.keyed
        limits = (
            ""
            if keyed is None
            else f", max_rows={keyed.max_rows}, min_count={keyed.min_count}, std={keyed.draw.std}"
        )
        shape = f"{self.num_embeddings}, {self.embedding_dim}"
        return f"{shape}, mode='{self._shard.layout}'{padding}{sparse}{limits}"

    def _declaration(self) -> str:
        auto = ", auto" if self.mode == "auto" else ""
        return f"{type(self).__name__}({self.extra_repr()}, {dtype_name(self.weight.dtype)}{auto})"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._shard.is_partial and sharding.state_dict_extent() is None:
            raise RuntimeError(
                f"This rank holds only a part of the table {prefix}weight. Call strategy.state_dict(model) "
                "on every rank to get all of it."
            )
        if self._shard.is_keyed:
            destination.update(
                {prefix + name: each for name, each in keyed_state.entries(self._shard, self.weight).items()}
            )
            return
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (
            sharding.state_dict_extent() != "own"
            and (whole := self._shard.full(self.weight)) is not self.weight
        ):
            destination[f"{prefix}weight"] = whole

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any) -> None:
        if self._shard.is_keyed:
            keyed_state.load(self._shard, self.weight, state_dict, prefix, *rest[1:])
            return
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

    def _feature(self, ids: Tensor, kind: Cuts, cuts: Tensor | None, bags: int) -> Feature:
        """A fixed table's padding row is read like any other, unless it is in a bag."""
        rows, target = self.num_embeddings or 0, self._shard.layout.target
        dropped = None if rows and kind == Cuts.NONE else self.padding_idx
        return Feature(
            ids, kind, cuts, bags, rows, self.embedding_dim, target if self.num_shards > 1 else 0, dropped
        )

    @property
    def _averages(self) -> bool:
        return False

    def _parse(self, *arguments: Any) -> tuple[Feature, Tensor | None, Finish | None]:
        """The checked ids and weights, and how to make the result of their matrix if that is not it."""
        raise NotImplementedError

    def _label(self, name: str | None) -> str:
        return f"Table {self._declaration() if name is None else repr(name)} on rank {self.rank}"


def _signature(calls: Sequence[Call]) -> str:
    names = ", ".join(
        f"{name or 'table'} (number {table._shard.number}) {table.num_embeddings}x{table.embedding_dim}"
        for name, table, _ in calls
    )
    if len(names) > 200:
        names = f"{len(calls)} tables (checksum {zlib.crc32(names.encode())})"
    return f"a lookup in {names}"


@eager
def begin_lookup(calls: Sequence[Call], is_early: bool) -> Callable[[], list[Tensor]]:
    """One exchange for all these tables. A fault in any rank's arguments is raised on every rank.

    If it `is_early`, the ids travel now, and the rows are read when the result is called.
    """
    complaint: Exception | None = None
    store, signature, queries, finishes = calls[0][1]._shard.store, _signature(calls), [], []
    weights = [table.weight for _, table, _ in calls]
    for (name, table, arguments), weight in zip(calls, weights, strict=True):
        if shard_of(weight) is not table._shard:
            raise RuntimeError(REPLACED)
        label = functools.partial(table._label, name)
        try:
            table._shard.check_shape(weight)
            feature, scales, finish = table._parse(*arguments)
        except (TypeError, ValueError) as error:
            complaint = complaint or inputs.complaint(label(), error)
        else:
            queries.append(
                Query(weight, feature, scales, table._averages, label, arguments[0].dtype == torch.uint64)
            )
            finishes.append(finish)
    if complaint is not None:
        answer = store.refuse(complaint, weights, signature, is_early)
    else:
        answer = (
            store.prefetch(queries, signature)
            if is_early
            else functools.partial(store.look_up, queries, signature)
        )

    @eager
    def results() -> list[Tensor]:
        for (_, table, _), weight in zip(calls, weights, strict=True) if is_early else ():
            table._shard.check_shape(weight)
        with torch.autocast(weights[0].device.type, enabled=False):
            matrices = answer()
        return [finish(each) if finish else each for finish, each in zip(finishes, matrices, strict=True)]

    return results


@eager
def look_up(calls: Sequence[Call]) -> list[Tensor]:
    return begin_lookup(calls, False)()


class ShardedEmbedding(Table):
    """`nn.Embedding` with its rows spread over the ranks. All make it, after `get_strategy`.

        users = td.ShardedEmbedding(10_000_000, 64)  # `weight` is this rank's shard

    Args:
        num_embeddings, embedding_dim, padding_idx, sparse, dtype: As in `nn.Embedding`.
        mode: "distributed" puts row `r` on rank `r % N`, and "localized:K" all rows on rank K. With "auto" an
            `EmbeddingCollection` decides.
        initializer: Fills this rank's shard in place, as the functions of `nn.init` do.
        max_rows, min_count, std: For `num_embeddings=None`, which makes a table that grows and takes any
            64-bit id. A key gets a row once `min_count` updates have seen it, and the least recently updated
            rows are evicted to stay within `max_rows`. First values are N(0, `std`). It needs `td.optim`.

    Raises ValueError if the ranks declare different tables. A bad id raises IndexError on every rank.
    """

    def forward(self, input: Tensor) -> Tensor:
        return look_up([(self.name, self, (input,))])[0]

    def _parse(self, *arguments: Any) -> tuple[Feature, Tensor | None, Finish | None]:
        if len(arguments) != 1:
            raise TypeError("it takes ids alone. For offsets, use a ShardedEmbeddingBag")
        ids = inputs.integers(arguments[0], "ids")
        feature, shape = (
            self._feature(ids.ravel(), Cuts.NONE, None, ids.numel()),
            (*ids.shape, self.embedding_dim),
        )
        return feature, None, None if ids.dim() == 1 else lambda matrix: matrix.view(shape)


class ShardedEmbeddingBag(Table):
    """`nn.EmbeddingBag` with its rows spread over the ranks. `pooling` is "sum" or "mean".

        vectors = td.ShardedEmbeddingBag(10_000_000, 64, pooling="sum")(ids, offsets)

    It takes `lengths=` in place of offsets. Its other arguments and its errors are `ShardedEmbedding`'s.
    """

    include_last_offset = False  # for tables that were pickled without it

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        pooling: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if pooling not in ("sum", "mean"):
            raise ValueError(f"Unknown pooling {pooling!r}. Use 'sum' or 'mean'.")
        self.pooling, self.include_last_offset = pooling, bool(include_last_offset)
        super().__init__(num_embeddings, embedding_dim, **options)

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
    ) -> Tensor:
        return look_up([(self.name, self, (input, offsets, per_sample_weights, lengths))])[0]

    def extra_repr(self) -> str:
        last = ", include_last_offset=True" if self.include_last_offset else ""
        return f"{super().extra_repr()}, pooling={self.pooling!r}{last}"

    @property
    def _averages(self) -> bool:
        return self.pooling == "mean"

    def _parse(self, *arguments: Any) -> tuple[Feature, Tensor | None, Finish | None]:
        if not 1 <= len(arguments) <= 4:
            raise TypeError("it takes ids, (ids, offsets) or (ids, offsets, per_sample_weights)")
        ids, (offsets, scales, lengths) = (
            inputs.integers(arguments[0], "ids"),
            (*arguments, None, None, None)[1:4],
        )
        cuts = inputs.cuts_of(ids, offsets, lengths, self.include_last_offset)
        if scales is not None:
            scales = inputs.check_scales(scales, ids, self.pooling, self.weight)
        return self._feature(ids if ids.dim() == 1 else ids.ravel(), *cuts), scales, None
