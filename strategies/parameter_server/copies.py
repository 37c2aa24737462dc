"""A worker's copies of the tensors that the servers hold: placing them, refreshing them, noticing edits."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchdist import gpu
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.numbering import numbers_in
from torchdist.collectives.operations import describe
from torchdist.embedding.shards import shard_of
from torchdist.parameters import is_persistent
from torchdist.raw import is_writable, memory_of
from torchdist.strategies.parameter_server.placement import Need, Piece, Planner
from torchdist.strategies.parameter_server.servers import Servers

_SAMPLED = 1024  # elements


@dataclass(eq=False)
class Copy:
    """One parameter or buffer, and the pieces that the servers have of it."""

    name: str
    find: Callable[[], Tensor | None]
    pieces: list[Piece]
    mark: Any = None  # of the value that the servers last agreed with


class Inbox(NamedTuple):
    """Where the servers' values arrive: in the tensors themselves, or for a GPU's in pinned memory."""

    tensors: list[tuple[Copy, Tensor, Tensor]]
    targets: dict[str, Tensor]  # by piece


def _buffer_finder(module: nn.Module, name: str) -> Callable[[], Tensor | None]:
    """By name, since a module may assign a new tensor to its buffer."""
    owner = weakref.ref(module)
    return lambda: getattr(owner(), name, None)


class Copies:
    """Keeps a worker's tensors and the servers' pieces the same."""

    def __init__(self, servers: Servers, in_step: bool, replicas: Communicator) -> None:
        """`in_step` is whether only these replicas change the servers' values. The first of them leads."""
        self._servers, self._in_step, self._replicas = servers, in_step, replicas
        self._planner, self._numbers = Planner(servers.count), itertools.count()
        self._parameters = WeakIdKeyDictionary()
        self._buffers: dict[tuple[int, str], Copy] = {}

    @property
    def _leads(self) -> bool:
        return self._replicas.rank == 0

    def regroup(self, term: int) -> None:
        """The servers may be a step ahead, or have half of one. The next update sends them every weight."""
        self._planner, self._numbers = Planner(self._servers.count, term), numbers_in(term)
        for copy in self._all():
            copy.mark = None

    def knows(self, parameter: Tensor) -> bool:
        return parameter in self._parameters

    def pieces(self, parameter: Tensor) -> list[Piece]:
        shard = shard_of(parameter)
        found: list[Piece] = self._parameters[parameter].pieces if shard is None else shard.place.pieces
        return found

    def _all(self) -> list[Copy]:
        return [*self._parameters.values(), *self._buffers.values()]

    # Placing

    def add(self, model: nn.Module, needs: list[tuple[Need, list[Tensor]]]) -> None:
        """`needs` has each optimizer's parameters."""
        for name, parameter in model.named_parameters():
            if not shard_of(parameter) and not self.knows(parameter):
                self._parameters[parameter] = Copy(name, weakref.ref(parameter), [])
        placed = [copy for need, parameters in needs for copy in self._plan(need, parameters)]
        placed += self._plan(Need.ANY, model.parameters())
        for prefix, module in () if self._in_step else model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                known = self._buffers.get((id(module), name))
                persistent = is_persistent(module, name)
                if persistent and is_writable(buffer) and (known is None or known.find() is None):
                    copy = Copy(f"{prefix}.{name}", _buffer_finder(module, name), self._planner.whole(buffer))
                    self._buffers[id(module), name] = copy
                    placed.append(copy)
        self._upload(placed)

    def require(self, need: Need, parameters: list[Tensor]) -> None:
        """For an optimizer that has gained parameters."""
        self._upload(self._plan(need, parameters))

    def _plan(self, need: Need, parameters: Iterable[Tensor]) -> list[Copy]:
        """Place those that have no place yet, or not one that meets the need, largest first."""
        pairs = [(each, self._parameters[each]) for each in parameters if not shard_of(each)]
        home = None
        if need == Need.ALL_TENSORS:
            home = next((copy.pieces[0].server for _, copy in pairs if copy.pieces), self._planner.lightest())
        moved = []
        for parameter, copy in sorted(pairs, key=lambda pair: -pair[0].nbytes):
            is_whole = len(copy.pieces) == 1 and home in (None, copy.pieces[0].server)
            if not copy.pieces or not (need == Need.ANY or is_whole):
                copy.pieces = (
                    self._planner.spread(parameter)
                    if need == Need.ANY
                    else self._planner.whole(parameter, home)
                )
                moved.append(copy)
        return moved

    def _upload(self, copies: list[Copy]) -> None:
        if not copies:
            return
        form, values = [], {server: dict[str, Tensor]() for server in range(self._servers.count)}
        for copy, tensor, on_host in self._download(copies, gpu.Downloads()):
            form.append(
                f"{copy.name} {describe(tensor).partition(' on ')[0]} on "
                f"{[piece.server for piece in copy.pieces]}"
            )
            for piece in copy.pieces:
                values[piece.server][piece.key] = piece.of(on_host)
            copy.mark = self._mark(tensor, on_host)
        arguments = {server: {"pieces": pieces} for server, pieces in values.items()}
        self._servers.declare(f"model {next(self._numbers)}", form, "make_pieces", arguments)
        self._fetch(copies, {})

    # Keeping up

    def _living(self, copies: Iterable[Copy]) -> list[tuple[Copy, Tensor]]:
        return [(copy, tensor) for copy in copies if (tensor := copy.find()) is not None]

    def _download(
        self, copies: Iterable[Copy], downloads: gpu.Downloads
    ) -> list[tuple[Copy, Tensor, Tensor]]:
        """Each with its tensor, and that tensor's values on the host."""
        found = [(copy, tensor, downloads.start(tensor.detach())) for copy, tensor in self._living(copies)]
        downloads.wait()
        return found

    def _mark(self, tensor: Tensor, on_host: Tensor) -> Any:
        """Changes through `.data` leave the version alone, so values count too: all, or a sample."""
        step = 1 if self._in_step else tensor.numel() // _SAMPLED | 1
        if not on_host.is_contiguous():
            on_host, step = on_host.reshape(-1)[::step].contiguous(), 1
        values = np.frombuffer(memory_of(on_host), f"V{tensor.itemsize}")[::step]
        return tensor._version, xxhash.xxh3_64_intdigest(np.ascontiguousarray(values).data)

    def edits(
        self, parameters: Iterable[Tensor] | None, downloads: gpu.Downloads
    ) -> dict[int, dict[str, Tensor]]:
        """By server, what the loop has changed in these parameters, or in all, and in the buffers.

        The downloads that the caller has started share its one wait for a GPU.
        """
        edits: dict[int, dict[str, Tensor]] = {}
        chosen = self._parameters.values() if parameters is None else self._of(parameters)
        for copy, tensor, on_host in self._download(
            [*chosen, *self._buffers.values()] if self._leads else [], downloads
        ):
            if (mark := self._mark(tensor, on_host)) != copy.mark:
                copy.mark = mark
                for piece in copy.pieces:
                    edits.setdefault(piece.server, {})[piece.key] = piece.of(on_host)
        return edits

    def _of(self, parameters: Iterable[Tensor]) -> list[Copy]:
        return list(filter(None, map(self._parameters.get, parameters)))

    def inbox(self, parameters: Iterable[Tensor]) -> Inbox:
        return self._inbox(self._of(parameters))

    def _inbox(self, copies: Iterable[Copy]) -> Inbox:
        tensors = [
            (copy, tensor, gpu.pinned_like(tensor) if tensor.is_cuda else tensor.detach())
            for copy, tensor in self._living(copies)
        ]
        return Inbox(
            tensors, {piece.key: piece.of(on_host) for copy, _, on_host in tensors for piece in copy.pieces}
        )

    def receive(self, inbox: Inbox, results: Iterable[Any]) -> None:
        arrived: Mapping[str, Tensor] = {
            key: value for result in results for key, value in result["weights"].items()
        }
        for key, value in arrived.items():
            if value is not inbox.targets[key]:
                inbox.targets[key].copy_(value)
        for copy, tensor, on_host in inbox.tensors:
            if copy.pieces[0].key in arrived:
                if tensor.is_cuda:
                    tensor.detach().copy_(on_host, non_blocking=True)
                torch.autograd.graph.increment_version(tensor)
                copy.mark = self._mark(tensor, on_host) if self._leads else None

    def _fetch(self, copies: list[Copy], edits: dict[int, dict[str, Tensor]]) -> None:
        if self._in_step:
            return
        arguments: dict[int, dict[str, Any]] = {}
        for copy, _ in self._living(copies):
            for piece in copy.pieces:
                asked = arguments.setdefault(piece.server, {"keys": [], "edits": edits.get(piece.server, {})})
                asked["keys"].append(piece.key)
        inbox = self._inbox(copies)
        self.receive(inbox, self._servers.call_each("read", arguments, inbox.targets).values())

    def refresh(self, keeping_edits: bool = True) -> None:
        """Take what other workers have done."""
        if not self._in_step:
            self._fetch(self._all(), self.edits(None, gpu.Downloads()) if keeping_edits else {})
