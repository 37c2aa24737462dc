"""Sharded tables whose rows are on the servers. A worker fetches the distinct rows that it uses."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchdist import gpu
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.numbering import numbers_in
from torchdist.embedding import hashing, inputs
from torchdist.embedding.gradients import RowGradient, exactly
from torchdist.embedding.kernels.forms import Terms
from torchdist.embedding.layout import DISTRIBUTED, Layout
from torchdist.embedding.lookup import will_run
from torchdist.embedding.shards import FirstRows, KeyStore, Query, Shard, TableStore, shard_of, table_shard
from torchdist.regions import Region, Stored
from torchdist.sharding import Pieces, Sharding
from torchdist.strategies.parameter_server.keyed import ServerKeys
from torchdist.strategies.parameter_server.placement import Piece
from torchdist.strategies.parameter_server.servers import Servers


@dataclass
class Place:
    """Which servers hold a table's rows."""

    pieces: list[Piece]
    padding: int | None
    version: int | None = 0  # of the weight, which only loading may change; None after that

    def check_untouched(self, weight: Tensor) -> None:
        if self.version not in (None, weight._version):
            raise RuntimeError(
                "A sharded table's weight was changed in place, but its rows are on the parameter servers, "
                "and stayed as they were. Use initializer=, from_pretrained or load_state_dict."
            )
        self.version = weight._version


def _divide(ids: Tensor, shard: Shard) -> list[tuple[Piece, Tensor | slice, Tensor]]:
    """For each piece, which of the ids it holds, and their rows or keys in it."""
    layout, pieces = shard.layout, shard.place.pieces
    if layout.target != DISTRIBUTED or layout.shards == 1:
        return [(pieces[0], slice(None), ids)]
    owners = hashing.owners(ids, layout.shards) if shard.is_keyed else ids % layout.shards
    places = [(owners == piece.server).nonzero()[:, 0] for piece in pieces]
    rows = ids if shard.is_keyed else ids // layout.shards
    return [(piece, each, rows[each]) for piece, each in zip(pieces, places, strict=True)]


def _new_gradient(weight: Tensor) -> RowGradient:
    return RowGradient(weight, table_shard(weight).layout.rows or None)


def _summed(weight: Tensor) -> tuple[Tensor, Tensor]:
    gradient = weight.grad
    return (gradient if isinstance(gradient, RowGradient) else _new_gradient(weight)).summed()


def start_gradient(weight: Tensor, downloads: gpu.Downloads) -> Callable[[], list[tuple[Piece, Any]]]:
    """Call the result after the downloads. Every piece gets a part, so that all count the same steps."""
    if weight.grad is None:
        return list
    shard, arriving = table_shard(weight), list(map(downloads.start, _summed(weight)))

    def cut() -> list[tuple[Piece, Any]]:
        ids, vectors = exactly(arriving[0], arriving[1], None)
        found: list[tuple[Piece, Any]] = []
        for piece, places, rows in _divide(ids, shard):
            shape = len(piece.rows or ()), shard.width
            gradient = (
                [[rows, vectors[places]]]
                if shard.is_keyed
                else torch.sparse_coo_tensor(
                    rows[None], vectors[places], shape, check_invariants=False, is_coalesced=True
                )
            )
            found.append((piece, gradient))
        return found

    return cut


class LookupFunction(torch.autograd.Function):
    """Ties fetched rows to their table's weight, which on a worker has no rows of its own."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, ids: Tensor, rows: list[Tensor], factor: Callable[[], float]
    ) -> Tensor:
        ctx.weight, ctx.ids, ctx.factor = weight, ids, factor
        ctx.set_materialize_grads(False)
        return rows[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        weight, ids = ctx.weight, ctx.ids
        if gradient is not None and will_run(ctx.next_functions[0][0]):
            places = (
                (ids != padding).nonzero()[:, 0]
                if (padding := table_shard(weight).place.padding) is not None
                else None
            )
            if places is not None:
                ids, gradient = ids[places], gradient[gpu.to_device(places, gradient.device)]
            if weight.grad is None:
                weight.grad = _new_gradient(weight)
            weight.grad.parts.append(
                Terms.of(gpu.to_device(ids, gradient.device), (gradient * ctx.factor()).contiguous())
            )
        return (None,) * 4


class Fetched(Sharding):
    """Rows that the servers hold, of which this rank has fetched these blocks."""

    is_partial = True

    def __init__(self, rows: int, blocks: Pieces) -> None:
        self._rows, self.fetched = rows, blocks

    def global_shape(self, tensor: Tensor) -> torch.Size:
        return torch.Size((self._rows, *tensor.shape[1:]))

    def pieces(self, tensor: Tensor) -> Pieces:
        return self.fetched

    def full(self, tensor: Tensor) -> Tensor:
        """For a rank that has fetched them all."""
        whole = torch.empty(self.global_shape(tensor), dtype=tensor.dtype, device="cpu")
        for region, block in self.fetched:
            region.cut(whole).copy_(block)
        return whole


class ServerStore(TableStore):
    """Each server holds a shard. The replicas of one update share out saving, loading and clipping."""

    def __init__(
        self, servers: Servers, comm: Communicator, device: torch.device, factor: Callable[[], float]
    ) -> None:
        self.shards, self.device, self.across = servers.count, device, comm
        self._servers, self._comm, self._factor = servers, comm, factor
        self._numbers = itertools.count()

    def regroup(self, term: int) -> None:
        self._numbers = numbers_in(term)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError(
            "This table's rows are on the parameter servers, so it cannot be copied or pickled. Use "
            "strategy.state_dict(model)."
        )

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self.__reduce_ex__(0)

    def rows_held(self, layout: Layout) -> int:
        return 0

    def create(self, shard: Shard, first: FirstRows) -> Tensor:
        key = f"table {next(self._numbers)}"
        spans = {server: shard.layout.span(server) for server in range(self.shards)}
        if shard.is_keyed:
            homes = range(self.shards) if shard.layout.target == DISTRIBUTED else [shard.layout.target]
            pieces = [Piece(key, server, None) for server in homes]
        else:
            pieces = [Piece(key, server, span) for server, span in spans.items() if span]
        shard.place = Place(pieces, first.padding)
        for piece in shard.place.pieces:  # one at a time, since the chief may have room for no more
            span = piece.rows
            rows: Any = None
            if shard.keyed is not None:
                rows = {"width": shard.width, "dtype": first.dtype, "grows": shard.keyed.options()}
            elif first.seed is not None:
                rows = {
                    "span": [span.start, span.stop, span.step],
                    "width": shard.width,
                    "dtype": first.dtype,
                    "seed": first.seed,
                    "padding": first.padding,
                }
            elif self._servers.rank == 0:
                rows = first.make(piece.server, torch.device("cpu"))
            self._servers.declare(
                key,
                first.declaration,
                "make_table",
                {piece.server: {"key": key, "rows": rows, "sparse": shard.sparse}},
            )
        return torch.empty(0, shard.width, dtype=first.dtype, device=self.device)

    def look_up(self, queries: Sequence[Query], signature: str) -> Sequence[Tensor]:
        for query in queries:
            table_shard(query.weight).place.check_untouched(query.weight)
        settled = inputs.settle_all(queries)
        distinct = [each.ids.unique(return_inverse=True) for each in settled]
        divided = [
            _divide(ids, table_shard(query.weight)) for query, (ids, _) in zip(queries, distinct, strict=True)
        ]
        asked: dict[int, dict[str, Any]] = {}
        for piece, _, rows in itertools.chain(*divided):
            asked.setdefault(piece.server, {"rows": []})["rows"].append([piece.key, rows])
        found = {server: iter(each) for server, each in self._servers.call_each("read_rows", asked).items()}
        results = []
        for query, bags, (ids, inverse), parts in zip(queries, settled, distinct, divided, strict=True):
            weight, send = query.weight, functools.partial(gpu.to_device, device=query.weight.device)
            rows = weight.new_empty(len(ids), weight.shape[1], device="cpu")
            for piece, places, _ in parts:
                rows[places] = next(found[piece.server]).to(rows)
            if query.feature.dropped is not None:
                rows[ids == query.feature.dropped] = 0
            rows = LookupFunction.apply(weight, ids, [send(rows)], self._factor)
            if bags.lengths is None:
                results.append(F.embedding(send(inverse), rows))
            else:
                offsets = send(bags.lengths.cumsum(0) - bags.lengths)
                sums = F.embedding_bag(
                    send(inverse), rows, offsets, mode="sum", per_sample_weights=bags.scales
                )
                results.append(inputs.averaged(query, bags, sums))
        return results

    def key_store(self) -> KeyStore:
        return ServerKeys(self._servers, self._comm)

    def _read(self, shard: Shard, part: int, parts: int) -> Pieces:
        asked = {piece.server: {"key": piece.key, "block": [part, parts]} for piece in shard.place.pieces}
        found = self._servers.call_each("read_block", asked)
        return [(Region(piece.block(part, parts), True), found[piece.server]) for piece in shard.place.pieces]

    def pieces(self, shard: Shard, rows: Tensor) -> Pieces:
        return self._read(shard, self._comm.rank, self._comm.size)

    def restore(self, shard: Shard, weight: Tensor, source: Stored) -> Tensor:
        if self._servers.takes_restore:
            self._write(shard, source, self._comm.rank, self._comm.size)
        shard.place.version = None
        return weight.detach()

    def gather(self, rows: Tensor, layout: Layout, to: int | None = None) -> Tensor:
        return Fetched(layout.rows, self._read(table_shard(rows), 0, 1)).full(rows).to(self.device)

    def _write(self, shard: Shard, whole: Tensor | Stored, part: int, parts: int) -> None:
        """That part of the chunks."""
        chunks = [(piece, *chunk) for piece in shard.place.pieces for chunk in piece.chunks(whole.shape)]
        for piece, start, rows in chunks[part::parts]:
            block = (
                whole.read(Region(rows, True))
                if isinstance(whole, Stored)
                else piece._replace(rows=rows).of(whole)
            )
            self._servers.call(piece.server, "write", pieces={piece.key: block}, start=start)

    def load(self, shard: Shard, whole: Tensor) -> Tensor:
        """Between barriers, so that no replica's lookup sees a table half loaded."""
        self._comm.barrier("load_state_dict of a table")
        if self._comm.rank == 0:
            self._write(shard, whole.detach(), 0, 1)
        self._comm.barrier("the end of load_state_dict")
        shard.place.version = None
        return whole[:0]

    def separate_gradients(self, parameters: Iterable[Tensor]) -> None:
        comm = self._comm
        for weight in (each for each in parameters if comm.size > 1 and shard_of(each)):
            own = _summed(weight)
            owners = [own[0] % comm.size == rank for rank in range(comm.size)]
            ids, vectors = (
                torch.cat(comm.all_to_all([values[each] for each in owners], "a table's gradient"))
                for values in own
            )
            if weight.grad is not None or len(ids):
                weight.grad = gradient = _new_gradient(weight)
                gradient.parts.append(Terms.of(ids, vectors))
