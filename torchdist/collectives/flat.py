"""Transfers between buffers that the caller owns: the many that sharded weights and split layers make.

Each has a name, which must be the same on every member. Between hosts, checking that would cost a round trip
for each. So a transfer starts unchecked if it is the one that followed the previous transfer last time.
Members that are in step predict alike, so either all skip the check, or one asks and the monitor finds out.
"""

import json
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchdist.collectives.calls import Operation
from torchdist.collectives.control import job as jobs
from torchdist.collectives.control.families import out_of_step
from torchdist.collectives.matching import Payload
from torchdist.collectives.operations import describe
from torchdist.collectives.peers import PeerCommunicator
from torchdist.collectives.transports.base import combine
from torchdist.collectives.transports.nccl import Nccl
from torchdist.collectives.transports.selection import Transports
from torchdist.collectives.transports.shm import SharedMemory
from torchdist.errors import CollectiveMismatchError
from torchdist.raw import as_bytes

_SIGNATURE = "a transfer of sharded weights or split activations"
_REMEMBERED = 1 << 14  # transfers


class FlatCalls:
    """Those calls, on one communicator. Tensors are contiguous. No call makes the host wait for a GPU."""

    def __init__(self, comm: PeerCommunicator) -> None:
        self.comm = comm
        self._successors: dict[str, str] = {}
        self._previous, self._count, self._generation = "", 0, -1
        self._may_presume = False

    def _call(
        self, doing: str, device_work: Callable[[Any], None], tensor: Tensor, needs_all: bool = True
    ) -> None:
        """Only a transfer that `needs_all` to have started before it ends on any may go unchecked."""
        self.comm.check_allowed(doing)
        generation = jobs.current().generation
        if generation != self._generation or len(self._successors) > _REMEMBERED:
            self._successors, self._previous, self._count, self._generation = {}, "", 0, generation
        expected = self._successors.get(self._previous) if self._may_presume else None
        if needs_all and tensor.numel():
            self._successors[self._previous] = doing
        else:
            self._successors.pop(self._previous, None)
        self._previous, self._count = doing, self._count + 1

        def run(payloads: list[Payload], transports: Transports) -> None:
            if payloads and payloads.count(payloads[0]) < len(payloads):
                raise self._disagreement(list(map(json.loads, payloads)))
            self._may_presume = transports.segment is None  # shared memory checks at no cost
            if tensor.numel():
                device_work(transports.to(tensor.device))

        payload = b"" if expected == doing else json.dumps([self._count, doing, expected]).encode()
        try:
            self.comm.call(Operation(_SIGNATURE, payload, run, doing=doing, expected=expected))
        except CollectiveMismatchError as error:  # the weights are half gathered, so nothing may go on
            self.comm.fail(doing, error)
            raise

    def _disagreement(self, reports: list[list[Any]]) -> CollectiveMismatchError:
        """The host of a GPU may be some transfers ahead of the one at which they parted."""
        first, _, expected = min(reports, key=lambda report: report[0])
        doings = [doing if count == first else expected for count, doing, _ in reports]
        return out_of_step(dict(zip(self.comm.members, doings, strict=True)))

    def all_gather(self, result: Tensor, own: Tensor, name: str) -> None:
        """`result` gets every member's `own`, which may already be in its place there."""

        def work(transport: Any) -> None:
            if isinstance(transport, Nccl):
                return transport.lend("_allgather_base", [result, own])
            pieces = list(as_bytes(result).view(self.comm.size, -1))
            if pieces[self.comm.rank].data_ptr() != own.data_ptr():
                pieces[self.comm.rank].copy_(as_bytes(own))
            transport.all_gather(pieces)

        self._call(f"{name} ({describe(result)})", work, own)

    def reduce_scatter(self, result: Tensor, source: Tensor, op: str, name: str) -> None:
        """`result` gets this member's equal part of the combined sources."""
        size, combining = self.comm.size, "sum" if op == "mean" else op

        def work(transport: Any) -> None:
            if isinstance(transport, Nccl):
                transport.lend("_reduce_scatter_base", [result, source], combining)
            elif isinstance(transport, SharedMemory):
                transport.reduce_scatter(source.view(-1), result.view(-1), combining)
            else:  # gloo's own makes a whole all-reduce
                parts = source.new_empty(size, result.numel())
                transport.all_to_all(as_bytes(source), as_bytes(parts), [[result.nbytes] * size] * size)
                combine(list(parts), combining, result.view(-1))
            if op == "mean":
                result.div_(size)

        self._call(f"{name} ({describe(source)}, {op})", work, result)

    def all_reduce(self, tensor: Tensor, op: str, name: str) -> None:
        """In place."""
        combining = "sum" if op == "mean" else op

        def work(transport: Any) -> None:
            if isinstance(transport, Nccl) and combining == "sum":
                transport.lend("allreduce", [tensor], combining)
            else:
                transport.all_reduce(flat := tensor.view(-1), flat, combining)
            if op == "mean":
                tensor.div_(self.comm.size)

        self._call(f"{name} ({describe(tensor)}, {op})", work, tensor)

    def broadcast(self, tensor: Tensor, source: int, name: str) -> None:
        """In place."""

        def work(transport: Any) -> None:
            data = as_bytes(tensor)
            transport.all_gather([data if rank == source else data[:0] for rank in range(self.comm.size)])

        self._call(f"{name} ({describe(tensor)}, from {source})", work, tensor, needs_all=False)
