"""Picks a member's transport for each device, and connects it on first use."""

import json
import os
from collections.abc import Callable, Generator
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from torchdist.callsite import warn
from torchdist.collectives.control.wire import Message
from torchdist.collectives.matching import Payload
from torchdist.collectives.transports import segment as segments
from torchdist.collectives.transports.backend import Backend
from torchdist.collectives.transports.base import Transport, Watchdog
from torchdist.collectives.transports.gloo import Gloo
from torchdist.collectives.transports.hierarchy import Hierarchy
from torchdist.collectives.transports.nccl import Nccl
from torchdist.collectives.transports.shm import SharedMemory

TRANSPORTS = ("auto", "shm", "gloo", "nccl")

Exchange = Callable[[Payload], Generator[None, None, list[Payload]]]


class _Alone:
    """The transport of a group of one."""

    def all_reduce(self, source: Tensor, result: Tensor, op: str) -> None:
        result.copy_(source)

    def all_gather(self, pieces: list[Tensor]) -> None:
        """Its own piece is the only one."""

    def all_to_all(self, source: Tensor, result: Tensor, sizes: list[list[int]]) -> None:
        result.copy_(source)


class Transports:
    """One member's transports. Connecting is collective, so it happens inside a call that all have joined."""

    def __init__(
        self, formed: Message, rank: int, transport: str, store: dist.Store, watchdog: Watchdog
    ) -> None:
        self.rank, self.size = rank, len(formed["hosts"])
        self.hosts: list[int] = formed["hosts"]
        self.segment: segments.Segment | None = None
        self._transport, self.watchdog, self.address = transport, watchdog, formed["address"]
        self.store = dist.PrefixStore(f"torchdist/{formed['name']}", store)
        self._by_host: dict[int, list[int]] = {}
        for member, host in enumerate(self.hosts):
            self._by_host.setdefault(host, []).append(member)
        self._neighbours = self._by_host[self.hosts[rank]]
        self._leaders = [members[0] for members in self._by_host.values()]
        self._shared: Transport | None = _Alone() if self.size == 1 else None
        self._backends: dict[str, Backend] = {}

    @property
    def on_one_host(self) -> bool:
        return len(self._leaders) == 1

    @property
    def is_networked(self) -> bool:
        """Whether one of torch's back ends connects all the members."""
        return self.size > 1 and self.segment is None

    def share_memory(self, meet: Exchange) -> Generator[None, None, None]:
        """Map one segment on each host, or none on any. Yields whenever it would have to wait."""
        if self._transport == "gloo" or len(self._leaders) == self.size:
            return
        first, count = self._neighbours[0], len(self._neighbours)
        segment, descriptor, offer, trouble = None, None, [], ""
        try:
            if self.rank == first and count > 1:
                try:
                    segment, descriptor = segments.create(count)
                    offer = [os.getpid(), descriptor, os.fstat(descriptor).st_ino]
                except OSError as error:
                    needed = segments.bytes_needed(count) / 2**20
                    trouble = (
                        f"{segments.DIRECTORY} cannot supply {needed:.0f} MB ({error.strerror or error})"
                    )
            offer = json.loads((yield from meet(json.dumps(offer).encode()))[first])
            if offer and self.rank != first:
                try:
                    segment = segments.attach(offer[0], offer[1], offer[2], count)
                except OSError as error:
                    trouble = f"rank {first}'s shared memory cannot be opened ({error})"
            troubles = yield from meet(trouble.encode())
        finally:
            if descriptor is not None:
                os.close(descriptor)
        for rank, text in enumerate(troubles):
            if text:
                warn(
                    f"Using gloo, which is slower than shared memory: on rank {rank}, {text.decode()}. "
                    f"Enlarge {segments.DIRECTORY} (docker run --shm-size=1g), or pass transport='gloo'."
                )
                return
        host = (
            _Alone()
            if segment is None
            else SharedMemory(segment, self._neighbours.index(self.rank), self.watchdog)
        )
        if self.on_one_host:
            self.segment, self._shared = segment, host
        else:
            leaders, flat = partial(self._gloo, "leaders", self._leaders), partial(self._gloo, "all")
            self._shared = Hierarchy(self.rank, list(self._by_host.values()), host, leaders, flat)

    def is_direct(self, device: torch.device) -> bool:
        """Whether transfers are done by the calling thread, so that nothing is written after a failure."""
        return self.size == 1 or (self.segment is not None and device.type == "cpu")

    def is_backend(self, device: torch.device) -> bool:
        """Whether plain gloo or NCCL carries this device's tensors."""
        return self.size > 1 and (self._shared is None or device.type != "cpu")

    def to(self, device: torch.device) -> Transport:
        if self._shared is not None and not self.is_backend(device):
            return self._shared
        return self.backend("all", device)

    def for_messages(self) -> Backend | Hierarchy:
        """For an all-to-all of little data on the CPU, which is not worth connecting every pair for."""
        return self._shared if isinstance(self._shared, Hierarchy) else self._gloo("all")

    def backend(self, name: str, device: torch.device) -> Backend:
        if device.type == "cpu" or self._transport == "gloo":
            return self._gloo(name)
        name = f"{name}/nccl"
        if name not in self._backends:
            self._backends[name] = Nccl(
                dist.PrefixStore(name, self.store), self.rank, self.size, device, self.watchdog
            )
        return self._backends[name]

    def _gloo(self, name: str, members: list[int] | None = None) -> Gloo:
        if name not in self._backends:
            members = members or list(range(self.size))
            store = dist.PrefixStore(name, self.store)
            self._backends[name] = Gloo(
                store, members.index(self.rank), len(members), self.address, self.watchdog
            )
        return cast(Gloo, self._backends[name])

    def was_behind(self) -> bool:
        return any(backend.was_behind() for backend in list(self._backends.values()))

    def is_behind(self) -> bool:
        return any(backend.is_behind() for backend in list(self._backends.values()))

    def await_gpu(self) -> None:
        """Wait until NCCL has completed what was started, so that the call that met a fault raises it."""
        self.watchdog.end_turn()
        self.watchdog.wait_until(lambda: not self.is_behind())
        self.watchdog.check()

    def close(self) -> None:
        while self._backends:
            backend = self._backends.popitem()[1]
            backend.closed = True
            backend.close()
        self.segment = self._shared = None
