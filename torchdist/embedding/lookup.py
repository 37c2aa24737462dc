"""The rest of a lookup: the owners' vectors come back, and later the gradients go out to them.

Nothing here is done once for each rank and table, and what is done for each table launches no kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchdist.collectives.buffers import fresh
from torchdist.collectives.communicator import Communicator
from torchdist.embedding import gradients, kernels
from torchdist.embedding.growing.probing import Probe, read_rows
from torchdist.embedding.kernels import forms, reference
from torchdist.embedding.kernels.forms import (
    BAGS,
    FIRST_ID,
    IDS,
    MATRIX,
    ORIGIN,
    OUT,
    PLACE,
    Array,
    Cuts,
    Terms,
)
from torchdist.embedding.kernels.routing import upload
from torchdist.embedding.requests import Requests
from torchdist.embedding.shards import Query, table_shard


def _matrix(flat: Tensor, place: int, rows: int, width: int) -> Tensor:
    """On the buffer's memory, but not a view of it, so that autograd lets it be changed in place."""
    return flat.as_strided((rows, width), (width, 1), place).data


class Lookup:
    """One lookup in tables of one dtype and device. A buffer of vectors goes by rank, and then by table."""

    def __init__(
        self, queries: Sequence[Query], requests: Requests, comm: Communicator, signature: str
    ) -> None:
        self._comm, self._signature, self._rank = comm, signature, comm.rank
        self._routed, self._asked, self._served, self._counts = requests
        self._weights = [query.weight for query in queries]
        self._keyed = [table_shard(weight).keyed for weight in self._weights]
        self._kernels = kernels.for_tensor(self._weights[0])
        facts = [
            (
                each.width,
                each.bags,
                len(each.ids),
                query.averages,
                each.kind != Cuts.NONE and each.target >= 0,
                each.target,
            )
            for query in queries
            for each in [query.feature]
        ]
        self._widths, self._bags, self._ids, self._averages, goes_whole, self._targets = np.array(
            facts, np.int64
        ).T
        self._is_joined = (goes_whole == 0) | (self._averages == 1)  # the others' replies are their results
        self._spans = forms.spans_of(self._counts[..., 0], self._counts[..., 1])
        self._probe: Probe | None = None
        self._divisors: Tensor | None = None
        self.is_differentiated = torch.is_grad_enabled()

    def _buffer(self, size: Any) -> Tensor:
        return fresh(self._weights[0].detach(), (int(size),))

    def _pool_and_exchange(
        self,
        pool: Callable[[Array, list[Tensor]], None],
        spans: Array,
        sizes: Array,
        room: Array,
        signature: str,
        note: Any = None,
    ) -> tuple[Tensor, list[Any]]:
        """Fill those sizes of vectors and send them. Returns its own and what came; and the notes."""
        rank, own = self._rank, int(sizes[self._rank].sum())
        places = forms.own_first(sizes, rank)
        spans[..., OUT], spans[..., PLACE] = 1, places - own
        spans[rank, :, OUT], spans[rank, :, PLACE] = 0, places[rank]
        incoming, outgoing = (
            self._buffer(room.sum() - room[rank].sum() + own),
            self._buffer(sizes.sum() - own),
        )
        pool(spans[sizes > 0], [incoming, outgoing])
        by_rank = sizes.sum(1).tolist()
        by_rank[rank] = 0
        return incoming, self._comm.exchange(outgoing, by_rank, note, signature, incoming[own:])[1]

    def forward(self) -> list[Tensor]:
        weights, served, absent = [weight.detach() for weight in self._weights], self._served, None
        if any(self._keyed):
            tables = list(zip(weights, self._keyed, strict=True))
            self._probe = Probe(tables, served.ids, self._spans.reshape(-1, 8), self.is_differentiated)
            served, absent = served._replace(ids=self._probe.rows), self._probe.absent
        expected = self._asked[..., 1] * self._widths
        replies, _ = self._pool_and_exchange(
            lambda spans, outs: self._kernels.pool(weights, served, spans, outs, None, absent),
            self._spans.copy(),
            self._counts[..., 1] * self._widths,
            expected,
            f"the reply to {self._signature}",
        )
        sizes = self._bags * self._widths * self._is_joined
        joined, joined_places = self._buffer(sizes.sum()), forms.starts(sizes)
        if len(joined):
            self._join(replies, joined, joined_places, sizes > 0)
        whole_places = forms.own_first(expected, self._rank)[self._targets, np.arange(len(weights))]
        places = np.where(self._is_joined, joined_places, whole_places)
        return [
            _matrix(joined if is_joined else replies, place, bags, width)
            for is_joined, place, bags, width in zip(
                *(each.tolist() for each in (self._is_joined, places, self._bags, self._widths)), strict=True
            )
        ]

    def _join(self, replies: Tensor, out: Tensor, places: Array, is_joined: Array) -> None:
        """A link says at which element its reply starts, so the replies are rows with a stride of 1."""
        spans = forms.spans_of(self._asked[..., 2].sum(0), self._bags)
        widths, spans[:, MATRIX] = np.unique(self._widths, return_inverse=True)
        spans[:, PLACE] = places
        matrices = [
            replies.as_strided((max(len(replies) - each + 1, 0), each), (1, 1)) for each in widths.tolist()
        ]
        if self._averages.any():
            averages = upload(self._averages.repeat(self._bags), out.device)
            self._divisors = (self._routed.sizes * averages).clamp_(min=1)
        self._kernels.pool(matrices, self._routed.by_bag, spans[is_joined], [out], self._divisors)

    def _exchange_gradients(self, outputs: Sequence[Tensor | None], factor: float) -> tuple[Tensor, Array]:
        """The served vectors' gradients; and for each rank and table, whether that rank's loss used it."""
        used = [table for table, gradient in enumerate(outputs) if gradient is not None]
        nothing, links = self._weights[0].new_empty(0, 1), self._routed.by_request
        matrices = [
            nothing if each is None else each if each.stride(1) == 1 else each.contiguous()
            for each in outputs
        ]
        if self._divisors is not None:
            exact = torch.promote_types(nothing.dtype, torch.float32)
            links = links._replace(scales=(factor / self._divisors.to(exact)).to(nothing.dtype)[links.ids])
        elif factor != 1:
            links = links._replace(scales=nothing.new_full(links.ids.shape, factor))
        spans = forms.spans_of(self._asked[..., 2], self._asked[..., 1])
        spans[..., ORIGIN] = forms.starts(self._bags)
        vectors, uses = self._pool_and_exchange(
            lambda spans, outs: self._kernels.pool(matrices, links, spans, outs),
            spans,
            self._asked[..., 1] * self._widths * [each is not None for each in outputs],
            self._counts[..., 1] * self._widths,
            f"backward through {self._signature}",
            used,
        )
        is_used = np.zeros(self._spans.shape[:2], bool)
        if uses.count(used) == len(uses):
            is_used[:, used] = True
        else:
            for rank, tables in enumerate(uses):
                is_used[rank, tables] = True
        return vectors, is_used

    def backward(
        self,
        outputs: Sequence[Tensor | None],
        needed: Sequence[bool],
        accumulated: Sequence[bool],
        factor: float,
    ) -> list[Tensor | None]:
        """The gradient of each weight, and then of each query's scales."""
        vectors, is_used = self._exchange_gradients(outputs, factor)
        spans, tables = self._spans.copy(), len(self._weights)
        spans[..., PLACE] = forms.own_first(spans[..., BAGS] * self._widths * is_used, self._rank)
        results: list[Tensor | None] = [None] * (2 * tables)
        if any(needed[tables:]):
            found = self._scale_gradients(vectors, spans, is_used & needed[tables:]) / factor
            for table, gradient in enumerate(found.split(self._ids.tolist())):
                results[tables + table] = (
                    gradient if needed[tables + table] and outputs[table] is not None else None
                )
        for table in np.flatnonzero((is_used & needed[:tables]).any(0)).tolist():
            terms = Terms(self._served, vectors, spans[is_used[:, table], table], self._probe)
            results[table] = gradients.deliver(self._weights[table], terms, accumulated[table])
        return results

    def _scale_gradients(self, vectors: Tensor, spans: Array, is_wanted: Array) -> Tensor:
        """Only a row's owner can take its product with the gradient, which costs one more exchange."""
        products = vectors.new_zeros(len(self._served.ids))
        for span in spans[is_wanted & (spans[..., IDS] > 0)]:
            weight = self._weights[span[MATRIX]]
            ids, sources, _, parts = reference.flatten(
                [Terms(self._served, vectors, span[None])], weight.shape[1]
            )
            rows = read_rows(weight, self._keyed[span[MATRIX]], ids)
            torch.sum(rows * parts[sources], 1, out=products[span[FIRST_ID] : span[FIRST_ID] + len(ids)])
        sizes, signature = (
            self._counts[..., 0].sum(1).tolist(),
            f"per_sample_weights' gradient in {self._signature}",
        )
        found, _ = self._comm.exchange(products, sizes, None, signature)
        return found.new_zeros(int(self._ids.sum())).index_copy_(0, self._routed.order[: len(found)], found)


def will_run(accumulator: Any) -> bool:
    """False under torch.autograd.grad, which must leave `.grad` alone. There is no public way to ask."""
    try:
        return accumulator is not None and bool(torch._C._will_engine_execute_node(accumulator))
    except RuntimeError:
        return False


class LookupFunction(torch.autograd.Function):
    """A lookup, for autograd. Its tensor inputs are each table's weight, and then each query's scales."""

    @staticmethod
    def forward(
        ctx: Any, lookup: Lookup, factor: Callable[[], float], *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.lookup, ctx.factor = lookup, factor
        ctx.set_materialize_grads(False)  # a table that no loss used keeps no gradient, as in one process
        outputs = lookup.forward()
        wanted = ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(
            *(out for table, out in enumerate(outputs) if not (wanted[table] or wanted[len(outputs) + table]))
        )
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        accumulated = [will_run(node) for node, _ in ctx.next_functions[: len(outputs)]]
        return None, None, *ctx.lookup.backward(outputs, ctx.needs_input_grad[2:], accumulated, ctx.factor())
