"""Several hosts with several members each: only one member of each host, its leader, uses the network."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from torchdist.collectives.transports.base import Transport
from torchdist.collectives.transports.gloo import Gloo
from torchdist.raw import as_bytes, as_one, split_into

_AT_ONCE = 4  # tensors on the network


def _reorder(data: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    """`data` is pieces of those sizes. The result has them in that order, which gives their numbers."""
    sizes, order = sizes.flatten(), order.flatten()
    if sizes.min() == sizes.max():
        return data.view(len(sizes), int(sizes[0]))[order].view(-1)
    order = order[sizes[order] > 0]  # most are empty when the chief deals out a batch
    ends, lengths = sizes.cumsum(0)[order].tolist(), sizes[order].tolist()
    return torch.cat([data[end - length : end] for end, length in zip(ends, lengths, strict=True)])


class Hierarchy:
    """Transfers go to each host's leader through shared memory, between the leaders, and out again."""

    def __init__(
        self,
        rank: int,
        hosts: list[list[int]],
        host: Transport,
        leaders: Callable[[], Gloo],
        flat: Callable[[], Transport],
    ) -> None:
        """`hosts` has each one's members. `flat` connects every pair of members."""
        self._rank, self._hosts, self._host, self._leaders, self._flat = rank, hosts, host, leaders, flat
        self._here = next(number for number, members in enumerate(hosts) if rank in members)
        self._neighbours = hosts[self._here]
        self._is_leader = rank == self._neighbours[0]
        self._by_host = [member for members in hosts for member in members]

    def _spread(self, data: Tensor) -> None:
        """From the leader to the rest of its host."""
        self._host.all_gather([data] + [data[:0]] * (len(self._neighbours) - 1))

    def all_reduce(self, source: Tensor, result: Tensor, op: str) -> None:
        self._host.all_reduce(source, result, op)
        if self._is_leader:
            self._leaders().all_reduce(result, result, op)
        self._spread(result.view(torch.uint8))

    def sum_each(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        """In place, yielding each when it is done. Some travel while later ones are summed here."""
        travelling: deque[Tensor] = deque()
        for tensor in itertools.chain(tensors, [None] * _AT_ONCE):
            if tensor is not None:
                self._host.all_reduce(tensor, tensor, "sum")
                if self._is_leader:
                    self._leaders().start_all_reduce(tensor)
                travelling.append(tensor)
            if len(travelling) > _AT_ONCE * (tensor is not None):
                if self._is_leader:
                    self._leaders().finish_first(1)
                self._spread((done := travelling.popleft()).view(torch.uint8))
                yield done

    def all_gather(self, pieces: list[Tensor]) -> None:
        if not (filled := [pieces[member] for member in self._by_host if len(pieces[member])]):
            return
        view = as_one(filled)
        whole = torch.cat(filled) if view is None else view
        blocks = whole.split([sum(len(pieces[member]) for member in members) for members in self._hosts])
        self._host.all_gather(
            list(blocks[self._here].split([len(pieces[each]) for each in self._neighbours]))
        )
        if self._is_leader:
            self._leaders().all_gather(list(blocks))
        start = sum(map(len, blocks[: self._here]))
        self._spread(whole[:start])
        self._spread(whole[start + len(blocks[self._here]) :])
        if view is None:
            split_into(whole, filled)

    def all_to_all(self, source: Tensor, result: Tensor, sizes: list[list[int]]) -> None:
        """Directly, since a leader would have to hold and pass on all of its host's data."""
        self._flat().all_to_all(source, result, sizes)

    def swap(self, source: Tensor, result: Tensor, outgoing: list[int], incoming: list[int]) -> None:
        """An all-to-all of bytes through the leaders, where each member knows only its own sizes."""
        count = len(self._neighbours)
        sizes = torch.tensor([outgoing, incoming], device="cpu").repeat(count, 1, 1)
        self._host.all_gather(list(as_bytes(sizes).view(count, -1)))
        sent, wanted = sizes.sum(2).T.tolist()
        held = source.new_empty(sum(sent) * self._is_leader)
        self._host.all_to_all(source, held, [[each] + [0] * (count - 1) for each in sent])
        if self._is_leader:
            held = self._swap_between_hosts(held, *sizes.unbind(1))
        self._host.all_to_all(held, result, [wanted] + [[0] * count] * (count - 1))

    def _swap_between_hosts(self, held: Tensor, outgoing: Tensor, incoming: Tensor) -> Tensor:
        """Both sizes are by neighbour and then by member, and so are the pieces of `held` and the result."""
        numbers = torch.arange(outgoing.numel(), device="cpu").view(outgoing.shape)
        # On the wire, a host's pieces are by sender and then by receiver.
        sending = torch.cat([numbers[:, members].flatten() for members in self._hosts])
        arriving = numbers.T[self._by_host].flatten()
        came = held.new_empty(int(incoming.sum()))
        self._leaders().swap(
            _reorder(held, outgoing, sending), came, self._sum_by_host(outgoing), self._sum_by_host(incoming)
        )
        return _reorder(came, incoming.flatten()[arriving], arriving.argsort())

    def _sum_by_host(self, sizes: Tensor) -> list[int]:
        totals = sizes.sum(0).tolist()
        return [sum(totals[member] for member in members) for members in self._hosts]
