"""One lookup in any number of tables: requests go out, vectors come back, and later gradients go out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchdist.collectives.communicator import Communicator
from torchdist.embedding import gradients, kernels, routing
from torchdist.embedding.kernels.reference import SparseRows
from torchdist.embedding.packing import Form, SendBuffer, unpack
from torchdist.embedding.routing import Request
from torchdist.embedding.shards import Query, table_shard

_ERRORS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (IndexError, TypeError, ValueError)}
_ABSENT = -1


def raise_complaints(complaints: Sequence[Any]) -> None:
    for complaint in complaints:
        if complaint is not None:
            raise _ERRORS[complaint[0]](complaint[1])


class Lookup:
    """One lookup's requests, which it keeps for the backward pass."""

    def __init__(self, queries: Sequence[Query], comm: Communicator, signature: str) -> None:
        self._comm, self._signature = comm, signature
        self._rank, self._size = comm.rank, comm.size
        self._weights = [query.weight for query in queries]
        self._device = self._weights[0].device
        self._routes = []
        for query in queries:
            shard = table_shard(query.weight)
            scales = None if query.scales is None else query.scales.detach()
            self._routes.append(routing.route(query._replace(scales=scales), shard.layout))
        # By rank, then by table: what this rank asks of each, and what each asks of this one.
        self._sent = [
            {
                table: route.requests[owner]
                for table, route in enumerate(self._routes)
                if owner in route.requests
            }
            for owner in range(self._size)
        ]
        self._served: list[dict[int, Request]] = []

    def _forms(self, requests: dict[int, Request]) -> list[Form]:
        """Of the vectors that answer these requests."""
        return [
            (self._weights[table].dtype, (request.vectors, self._weights[table].shape[1]))
            for table, request in requests.items()
        ]

    def _exchange_requests(self) -> None:
        """A packed buffer starts with the length of each table's rows, lengths and scales."""
        tables, packs = len(self._weights), []
        for requests in self._sent:
            fields = [field for table in range(tables) for field in requests.get(table, (None,) * 3)]
            header = torch.tensor(
                [_ABSENT if field is None else field.shape[0] for field in fields], device=self._device
            )
            packs.append([header, *(field for field in fields if field is not None)])
        packs[self._rank] = []
        buffer = SendBuffer(
            [[(tensor.dtype, tuple(tensor.shape)) for tensor in packed] for packed in packs],
            self._rank,
            self._device,
        )
        for targets, packed in zip(buffer.contents, packs, strict=True):
            for target, tensor in zip(targets, packed, strict=True):
                target.copy_(tensor)
        received, complaints = buffer.send(self._comm, self._signature)
        raise_complaints(complaints)
        self._served = [
            self._read_requests(packed) if peer != self._rank else self._sent[peer]
            for peer, packed in enumerate(received)
        ]
        # The caller may reuse its tensors before the gradient needs them.
        self._served[self._rank] = {
            table: Request(*(None if field is None else field.clone() for field in request))  # type: ignore[arg-type]
            for table, request in self._sent[self._rank].items()
        }

    def _read_requests(self, packed: Tensor) -> dict[int, Request]:
        header: Form = torch.int64, (3 * len(self._weights),)
        sizes = unpack(packed, [header])[0].tolist()
        dtypes = [dtype for weight in self._weights for dtype in (torch.int64, torch.int64, weight.dtype)]
        forms = [(dtype, (size,)) for dtype, size in zip(dtypes, sizes, strict=True) if size != _ABSENT]
        tensors = iter(unpack(packed, [header, *forms])[1:])
        fields: list[Any] = [None if size == _ABSENT else next(tensors) for size in sizes]
        return {
            start // 3: Request(*fields[start : start + 3])
            for start in range(0, len(sizes), 3)
            if sizes[start] != _ABSENT
        }

    def forward(self) -> list[Tensor]:
        self._exchange_requests()
        buffer = SendBuffer([self._forms(requests) for requests in self._served], self._rank, self._device)
        outs = [
            dict(zip(requests, contents, strict=True))
            for requests, contents in zip(self._served, buffer.contents, strict=True)
        ]
        for table, weight in enumerate(
            self._weights
        ):  # table by table, so that popular rows stay in the cache
            for requests, out in zip(self._served, outs, strict=True):
                if table in requests:
                    kernels.for_tensor(weight).pool(weight.detach(), *requests[table], out[table])
        received, _ = buffer.send(self._comm, f"the reply to {self._signature}")
        replies = [
            outs[owner]
            if owner == self._rank
            else dict(zip(sent, unpack(received[owner], self._forms(sent)), strict=True))
            for owner, sent in enumerate(self._sent)
        ]
        return [
            route.join({owner: replies[owner][table] for owner in route.requests})
            for table, route in enumerate(self._routes)
        ]

    def _exchange_gradients(
        self, outputs: Sequence[Tensor | None]
    ) -> tuple[list[dict[int, Tensor]], list[list[int]]]:
        """The served vectors' gradients, by rank and table; and the tables that each loss used."""
        used = [table for table, gradient in enumerate(outputs) if gradient is not None]
        sent = [{table: requests[table] for table in used if table in requests} for requests in self._sent]
        buffer = SendBuffer([self._forms(requests) for requests in sent], self._rank, self._device)
        outs = [
            dict(zip(requests, contents, strict=True))
            for requests, contents in zip(sent, buffer.contents, strict=True)
        ]
        for table, gradient in enumerate(outputs):
            if gradient is not None:
                route = self._routes[table]
                route.split(gradient, {owner: outs[owner][table] for owner in route.requests})
        received, uses = buffer.send(self._comm, f"backward through {self._signature}", used)
        vectors = []
        for peer, (requests, tables) in enumerate(zip(self._served, uses, strict=True)):
            served = {table: requests[table] for table in tables if table in requests}
            vectors.append(
                outs[peer]
                if peer == self._rank
                else dict(zip(served, unpack(received[peer], self._forms(served)), strict=True))
            )
        return vectors, uses

    def _terms(self, request: Request, vectors: Tensor) -> SparseRows:
        count = request.rows.shape[0]
        if request.lengths is None:
            return SparseRows.of(request.rows, vectors)
        return SparseRows(
            request.rows,
            kernels.for_tensor(request.lengths).bag_numbers(request.lengths, count),
            request.scales,
            vectors,
        )

    def backward(
        self,
        outputs: Sequence[Tensor | None],
        needed: Sequence[bool],
        accumulated: Sequence[bool],
        factor: float,
    ) -> list[Tensor | None]:
        """The gradient of each weight, and then of each query's scales."""
        vectors, uses = self._exchange_gradients(outputs)
        tables = len(self._weights)
        terms = [
            {table: self._terms(requests[table], part) for table, part in parts.items()}
            for requests, parts in zip(self._served, vectors, strict=True)
        ]
        results: list[Tensor | None] = [None] * (2 * tables)
        if scaled := [table for table in range(tables) if needed[tables + table]]:
            for table, gradient in self._scale_gradients(scaled, uses[self._rank], terms).items():
                results[tables + table] = gradient
        for table in sorted({table for used in uses for table in used if needed[table]}):
            weight = self._weights[table]
            parts = [by_table[table] for by_table in terms if table in by_table]
            joined = gradients.join_terms(parts) if parts else gradients.RowGradient(weight).terms()
            if factor != 1:
                joined.vectors.mul_(factor)
            results[table] = gradients.deliver(weight, joined, accumulated[table])
        return results

    def _scale_gradients(
        self, scaled: list[int], used: list[int], terms: list[dict[int, SparseRows]]
    ) -> dict[int, Tensor]:
        """Only a row's owner can take its product with the gradient, which costs one more exchange."""
        owed = [{table: each[table] for table in scaled if table in each} for each in terms]
        forms = [
            [(self._weights[table].dtype, (len(part.ids),)) for table, part in each.items()] for each in owed
        ]
        buffer = SendBuffer(forms, self._rank, self._device)
        for each, outs in zip(owed, buffer.contents, strict=True):
            for (table, part), out in zip(each.items(), outs, strict=True):
                torch.sum(self._weights[table].detach()[part.ids] * part.vectors[part.sources], 1, out=out)
        received, _ = buffer.send(self._comm, f"per_sample_weights' gradient in {self._signature}")
        pieces: dict[int, list[Tensor]] = {table: [] for table in scaled if table in used}
        for owner, sent in enumerate(self._sent):
            tables = [table for table in pieces if table in sent]
            expected = [(self._weights[table].dtype, (len(sent[table].rows),)) for table in tables]
            found = buffer.contents[owner] if owner == self._rank else unpack(received[owner], expected)
            for table, piece in zip(tables, found, strict=True):
                pieces[table].append(piece)
        return {table: self._routes[table].restore_order(torch.cat(parts)) for table, parts in pieces.items()}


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
