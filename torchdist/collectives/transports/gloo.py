"""Members anywhere, over TCP. A gloo call cannot be interrupted, so none is ever awaited for long."""

import contextlib
import ctypes
import os
import time
from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchdist.collectives.buffers import fresh
from torchdist.collectives.transports.backend import NEVER, Backend
from torchdist.collectives.transports.base import Watchdog, off_thread

_GLANCE = timedelta(milliseconds=50)
_CONNECT = timedelta(seconds=120)
_CHUNK_BYTES = 8 << 20
_UNUSED_TAG = 0x7D15


class _PatientStore(dist.Store):
    """Waits in Python, so that a thread waiting for a dead peer's address can be called off."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        super().__init__()
        self._store, self._rank, self._size = store, rank, size
        self._addresses: dict[str, bytes] = {}
        self.called_off = False

    def set(self, key: str, value: Any) -> None:
        """gloo sets its address under its rank, and then asks for each peer's. All are read at once."""
        self._store.set(key, value)
        if key.endswith(f"/{self._rank}"):
            self.wait(keys := [f"{key.rpartition('/')[0]}/{rank}" for rank in range(self._size)])
            self._addresses.update(zip(keys, self._store.multi_get(keys), strict=True))

    def check(self, keys: list[str]) -> bool:
        return all(key in self._addresses for key in keys) or self._store.check(keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pause = 0.001
        while not self.check(keys):
            if self.called_off:
                raise RuntimeError("called off")
            time.sleep(pause)
            pause = min(2 * pause, 0.05)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._addresses.get(key) or self._store.get(key)


class Gloo(Backend):
    """A gloo connection of its own, whose waits can be given up."""

    def __init__(self, store: dist.Store, rank: int, size: int, address: str, watchdog: Watchdog) -> None:
        self._store = _PatientStore(store, rank, size)
        kind: Any = dist.ProcessGroupGloo

        def connect() -> Any:
            # Private, but the public constructor binds to whatever the host name resolves to.
            options = kind._Options()
            interfaces = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
            devices = [kind.create_device(interface=name) for name in interfaces]
            options._devices = devices or [kind.create_device(hostname=address)]
            options._threads = 2 * len(options._devices)
            options._timeout = _CONNECT
            backend = kind(self._store, rank, size, options)
            backend._set_default_timeout(NEVER)
            return backend

        try:
            super().__init__(off_thread(connect, watchdog), watchdog)
        except BaseException:
            self._store.called_off = True
            raise
        try:  # or a rank that never uses it could close it while another is still connecting
            self.start("barrier", dist.BarrierOptions())
            self.finish()
        except BaseException:
            self.close()
            raise

    def finish(self) -> None:
        self.finish_first(len(self.started))

    def finish_first(self, count: int) -> None:
        for work in self.started[:count]:
            while not self._glance(work):
                self.watchdog.check()
        del self.started[:count]

    def all_reduce_copy(self, source: Tensor, result: Tensor, op: str, is_users: bool) -> None:
        """Copies each chunk while the one before it travels.

        gloo may write after a failure, so a result that `is_users` is filled from two scratch chunks.
        """
        length, copies = _CHUNK_BYTES // source.element_size(), deque[tuple[Tensor, Tensor]]()
        scratch = fresh(source, (min(2 * length, len(source)),)).split(length) if is_users else ()
        for number, (part, target) in enumerate(zip(source.split(length), result.split(length), strict=True)):
            if len(copies) == 2:
                self.finish_first(len(self.started) - 1)
                Tensor.copy_(*copies.popleft())
            room = scratch[number % 2][: len(part)] if is_users else target
            self.start_all_reduce(room.copy_(part), op)
            copies += [(target, room)] * is_users
        self.finish()
        for target, room in copies:
            target.copy_(room)

    def _glance(self, work: dist.Work) -> bool:
        try:
            return work.wait(_GLANCE)
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return work.wait()
        except RuntimeError as error:
            self.watchdog.explain(error)

    def _idle(self) -> bool:
        return all(work.is_completed() for work in self.started)

    def close(self) -> None:
        backend, self.backend = self.backend, None
        if not self._idle():
            # A receive that times out closes the connections, which wakes the calls stuck on them.
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(
                        timedelta(milliseconds=1)
                    )
            deadline = time.monotonic() + 0.1
            while not self._idle() and time.monotonic() < deadline:
                time.sleep(0.002)
        if self._idle():
            del backend  # joins its threads while the works, and so their tensors, are still held here
            self.started.clear()
        else:
            # That misses now and then, and the destructor would wait for ever: never run it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((backend, self.started, self._store)))
