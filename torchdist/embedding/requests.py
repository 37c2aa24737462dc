"""The first part of a lookup, which does not depend on the rows: each rank's ids go to their owners."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from torchdist import gpu
from torchdist.collectives import operations
from torchdist.collectives.calls import Operation
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.transports.selection import Transports
from torchdist.embedding import inputs, kernels
from torchdist.embedding.kernels.forms import Array, Bags, Routed
from torchdist.embedding.shards import Query

_ERRORS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (IndexError, TypeError, ValueError)}
_IS_BAD, _IS_SCALED = 1, 2  # in the last column of a header


class Requests(NamedTuple):
    """What this rank asks of the owners, and what the ranks ask of it."""

    routed: Routed
    asked: Array  # by owner and feature: the ids, requests and links
    served: Bags  # by rank, and then by feature
    counts: Array  # of those: the ids and the requests


def _swap(source: Tensor, outgoing: Array, incoming: Array, transports: Transports) -> Tensor:
    return operations.exchange_unannounced(
        source[: outgoing.sum()], outgoing.tolist(), transports, incoming.tolist()
    )[0]


def _swap_headers(counts: Array, flags: int, transports: Transports) -> tuple[Array, int]:
    """On the host, so that reading them makes no rank wait for its GPU. Returns anyone's flags."""
    ones = np.ones(len(counts), np.int64)
    header = np.column_stack([counts.reshape(len(counts), -1), flags * ones])
    heard = _swap(torch.from_numpy(header), ones, ones, transports).numpy()
    return heard[:, :-1].reshape(counts.shape), int(np.bitwise_or.reduce(heard[:, -1]))


def _raise_first(comm: Communicator, error: Exception | None, signature: str) -> NoReturn:
    mine = error and [type(error).__name__, str(error)]
    kind, message = next(filter(None, comm.gather_values(mine, f"a fault in {signature}")))
    raise _ERRORS[kind](message)


def refuse(
    comm: Communicator, error: Exception, features: int, signature: str, is_async: bool
) -> Callable[[], Requests]:
    """In place of `send`, on a rank whose input is bad. Its result raises, as the other ranks' do."""

    def run(_: Any, transports: Transports) -> None:
        _swap_headers(np.zeros((comm.size, features, 2), np.int64), _IS_BAD, transports)

    wait = _start(comm, Operation(signature, b"", run), is_async) if comm.size > 1 else lambda: None

    def fail() -> NoReturn:
        wait()
        _raise_first(comm, error, signature)

    return fail


def _start(comm: Communicator, operation: Operation, is_async: bool) -> Callable[[], Any]:
    outcome = comm.call(operation, is_async)
    wait: Callable[[], Any] = outcome.wait if is_async else lambda: outcome
    return wait


def _first_fault(queries: Sequence[Query]) -> Exception | None:
    try:
        for query in queries:
            inputs.settle(query)
    except (IndexError, ValueError) as error:
        return error
    return None


def _route(queries: Sequence[Query], comm: Communicator) -> Routed:
    weight, is_scaled = queries[0].weight, any(query.scales is not None for query in queries)
    features = [query.feature for query in queries]
    if any(
        each.ids.device != weight.device or (each.cuts is not None and each.cuts.device != weight.device)
        for each in features
    ):
        send = functools.partial(gpu.to_device, device=weight.device)
        features = [
            each._replace(ids=send(each.ids), cuts=None if each.cuts is None else send(each.cuts))
            for each in features
        ]
    routed: Routed = kernels.for_tensor(weight.new_empty(0, dtype=torch.int64)).route(
        features, comm.size, comm.rank, is_scaled
    )
    if not is_scaled:
        return routed
    one = weight.new_ones(1)
    scales = [
        one.expand(len(each.feature.ids)) if each.scales is None else each.scales.detach() for each in queries
    ]
    return routed._replace(requests=routed.requests._replace(scales=torch.cat([*scales, one])[routed.order]))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def send(
    queries: Sequence[Query], comm: Communicator, signature: str, is_async: bool
) -> Callable[[], Requests]:
    """Route queries of one dtype and device. The result waits for the requests, or raises anyone's fault.

    With `is_async` the host does not wait here, and the transfer overlaps whatever the caller queues next.
    """
    routed, weight = _route(queries, comm), queries[0].weight
    ids, lengths, scales = routed.requests
    sizes = gpu.Arrival(routed.counts)
    side = _side_stream(weight.device) if is_async and weight.is_cuda and comm.size > 1 else None
    if not is_async:
        sizes.read()

    def exchange(transports: Transports | None) -> Requests | None:
        flat = sizes.read().numpy()
        asked = flat[:-1].reshape(comm.size, len(queries), 3)
        counts, flags = asked[..., :2], int(flat[-1]) * _IS_BAD | (scales is not None) * _IS_SCALED
        if transports is not None:
            counts, flags = _swap_headers(counts, flags, transports)
        if flags & _IS_BAD:
            return None
        outgoing, incoming = asked.sum(1).T, counts.sum(1).T
        weights = weight.new_ones(int(outgoing[0].sum())) if scales is None and flags & _IS_SCALED else scales

        def swap(source: Tensor, column: int) -> Tensor:
            if transports is None:
                return source[: outgoing[column].sum()]
            return _swap(source, outgoing[column], incoming[column], transports)

        served = Bags(swap(ids, 0), swap(lengths, 1), None if weights is None else swap(weights, 0))
        return Requests(routed, asked, served, counts)

    def run(_: Any, transports: Transports) -> Requests | None:
        if side is None:
            return exchange(transports)
        transports.watchdog.wait_until(sizes.is_here)
        with torch.cuda.stream(side):
            requests = exchange(transports)
            transports.await_gpu()
            side.synchronize()
        return requests

    operation = Operation(signature, b"", run, side is not None and comm.transport != "gloo")
    wait = _start(comm, operation, is_async) if comm.size > 1 else lambda: exchange(None)

    def finish() -> Requests:
        requests: Requests | None = wait()
        if requests is None:
            changed = ValueError(f"{signature} had bad ids or offsets, which have been changed since.")
            _raise_first(comm, _first_fault(queries) or changed if sizes.read()[-1] else None, signature)
        for tensor in requests.served if side is not None else ():
            if tensor is not None:
                tensor.record_stream(torch.cuda.current_stream(weight.device))
        return requests

    return finish
