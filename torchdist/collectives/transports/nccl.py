"""Members with a GPU each. Calls are ordered on the CUDA stream; the host does not wait for them."""

import os
import threading
import time
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

from torchdist.collectives.transports.backend import NEVER, Backend
from torchdist.collectives.transports.base import Watch, off_thread

_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_environment = threading.Lock()


class Nccl(Backend):
    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, watch: Watch) -> None:
        kind: Any = dist.ProcessGroupNCCL
        options = kind.Options()
        options._timeout = NEVER
        # Read once, by the constructor. Left on, torch's watchdog would kill the process on a fault.
        with _environment:
            previous, os.environ[_HANDLING] = os.environ.get(_HANDLING), "0"
            try:
                super().__init__(kind(store, rank, size, options), watch)
            finally:
                del os.environ[_HANDLING]
                if previous is not None:
                    os.environ[_HANDLING] = previous

        def connect() -> None:
            """NCCL connects inside its first call, and blocks until every rank has made one."""
            with torch.cuda.device(device):
                torch.cuda.empty_cache()  # NCCL allocates for itself, and torch's cache may hold it all
                self._backend.allreduce([torch.zeros(1, device=device)]).wait()

        off_thread(connect, watch)
        self._running: deque[tuple[float, torch.cuda.Event]] = deque()
        self._device = device
        self._polling = threading.Lock()
        self._closing = threading.Event()
        self._sentry = threading.Thread(target=self._stand_guard, name="torchdist-nccl", daemon=True)
        self._sentry.start()

    def finish(self) -> None:
        for work in self._started:
            work.wait()  # only makes the current stream wait
        if self._started:  # an event, since a call that has failed also counts as completed
            self._running.append((time.monotonic(), torch.cuda.current_stream(self._device).record_event()))
        self._started.clear()

    def running_since(self) -> float | None:
        """When the oldest call that the GPU has not completed was started."""
        with self._polling:
            while self._running and self._running[0][1].query():
                self._running.popleft()
            return self._running[0][0] if self._running else None

    def _stand_guard(self) -> None:
        """The training thread may be stuck in CUDA behind a lost peer's call; only an abort frees it."""
        torch.cuda.set_device(self._device)  # or asking about an event would make a context on the first GPU
        while not self._closing.wait(0.1):
            since = self.running_since()
            if (since is not None or self._started) and self._watch.gpu_is_stuck(since or time.monotonic()):
                break
        self._backend.abort()  # unlike shutdown, it cannot wait for a peer

    def close(self) -> None:
        deadline = time.monotonic() + 10
        while self._sentry.is_alive() and self.running_since() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        self._closing.set()
        self._sentry.join(10)
