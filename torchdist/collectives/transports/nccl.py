"""Members with a GPU each. Calls are ordered on the CUDA stream; the host does not wait for them.

A sentry thread aborts the communicator once a transfer can no longer complete, since nothing else frees a
GPU that waits for a lost peer. An aborted transfer ends with its output unwritten, and no error from CUDA.
"""

import threading
from collections import deque
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchdist import clock, gpu
from torchdist.collectives.transports.backend import NEVER, Backend, reduce_options
from torchdist.collectives.transports.base import Watchdog, off_thread, settings_for_torch
from torchdist.memory.allocator import is_capturing
from torchdist.raw import as_one

SHARED_GPU = "NCCL needs a GPU for each rank"

# torch's own threads must only watch. Left alone, they answer a fault by killing or stalling the process.
_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}
_ALIGNMENT = 16  # bytes, which NCCL's fastest copies need
_POLL_SECONDS = 0.1
_SUCCESS = 0  # torch's WorkResult


class _Transfer(NamedTuple):
    """Work that the compute stream has been told to wait for."""

    call: int  # the member's count of completed calls when it was launched
    since: float
    done: torch.cuda.Event  # not the Work's own state, which also counts a failure as completed
    last: Any  # a Work

    def has_failed(self) -> bool:
        """NCCL reports a network fault only when asked. The transfer may hang, or end with any values."""
        self.last.is_completed()  # which asks
        verdict = self.last.get_future_result()
        return bool(verdict.done() and verdict.value() != _SUCCESS)


class Nccl(Backend):
    """An NCCL communicator of its own, with the sentry that aborts it."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, watchdog: Watchdog
    ) -> None:
        kind: Any = dist.ProcessGroupNCCL
        options = kind.Options()
        options._timeout = NEVER
        with settings_for_torch(_SETTINGS):
            super().__init__(kind(store, rank, size, options), watchdog)
        self._device = device
        off_thread(self._connect, watchdog)
        self._running: deque[_Transfer] = deque()
        self._polling = threading.RLock()
        self._closing = threading.Event()
        self._aborted = False
        self._crash: Exception | None = None
        self._sentry = threading.Thread(target=self._stand_guard, name="torchdist-nccl", daemon=True)
        self._sentry.start()

    def _connect(self) -> None:
        """NCCL connects inside its first call, and blocks until every rank has made one."""
        with torch.cuda.device(self._device):
            torch.cuda.empty_cache()  # NCCL allocates for itself, and torch's cache may hold it all
            try:
                self.backend.allreduce([torch.zeros(1, device=self._device)]).wait()
            except dist.DistError as error:
                if "Duplicate GPU" not in str(error):
                    raise
                raise ValueError(
                    f"{SHARED_GPU}, but two members of this group are on one. Give each its own, or pass "
                    "transport='gloo'."
                ) from None

    # Transfers

    def finish(self) -> None:
        try:
            for work in self.started:
                work.wait()  # only makes the current stream wait
        except dist.DistError as error:
            self.watchdog.explain(error)
        if self.started and not is_capturing():  # an event in a CUDA graph cannot be queried
            done = torch.cuda.current_stream(self._device).record_event()
            with self._polling:  # so that the sentry either sees this transfer, or has said that it aborts
                self._running.append(_Transfer(self.watchdog.completed, clock.now(), done, self.started[-1]))
                if self._aborted:
                    self.watchdog.check()
        self.started.clear()

    def all_gather(self, pieces: list[Tensor]) -> None:
        own, longest = pieces[self.rank], max(map(len, pieces))
        if 2 * sum(map(len, pieces)) <= longest * self.size:  # padding would be most of the traffic
            self.broadcast_each(pieces)
            return
        view = as_one(pieces) if min(map(len, pieces)) == longest else None
        if view is not None:
            everyone = view.view(self.size, longest)
        else:
            everyone = own.new_empty(self.size, longest + -longest % _ALIGNMENT)
            everyone[self.rank, : len(own)] = own
        self.start("_allgather_base", everyone.view(-1), everyone[self.rank])
        self.finish()
        others = [rank for rank, piece in enumerate(pieces) if len(piece) and rank != self.rank]
        if others and view is None:
            torch._foreach_copy_(
                [pieces[rank] for rank in others], [everyone[rank, : len(pieces[rank])] for rank in others]
            )

    def lend(self, collective: str, tensors: list[Tensor], op: str | None = None) -> None:
        """Make that call on aliases, which are emptied afterwards.

        A Work holds its outputs until the sentry drops it, by when the host may have gathered a whole model.
        """
        aliases: list[Any] = [tensor.data for tensor in tensors]
        if collective == "allreduce":
            self.start_all_reduce(aliases[0], op or "sum")
        else:
            self.start(collective, *aliases, *([reduce_options(dist.ReduceScatterOptions, op)] if op else []))
        self.finish()
        for alias in aliases:
            alias.set_()

    def reduce_scatter(self, source: Tensor, rows: list[int], op: str) -> Tensor:
        """This member's `rows` of the result. They fall with the rank, by one at most."""
        if rows[-1] != rows[0]:
            parts, source = source.split(rows), source.new_zeros(self.size, rows[0], *source.shape[1:])
            for padded, part in zip(source, parts, strict=True):
                padded[: len(part)] = part
            source = source.flatten(0, 1)
        result = source.new_empty(rows[0], *source.shape[1:])
        self.start("_reduce_scatter_base", result, source, reduce_options(dist.ReduceScatterOptions, op))
        self.finish()
        return result[: rows[self.rank]]

    # Watching the GPU

    def _oldest(self) -> _Transfer | None:
        with self._polling:
            try:
                while self._running and self._running[0].done.query() and not self._running[0].has_failed():
                    self._running.popleft()
            except torch.AcceleratorError as error:  # as after a kernel's assert; the GPU is of no more use
                self._crash = error
            return self._running[0] if self._running else None

    def was_behind(self) -> bool:
        return bool(self._running)

    def is_behind(self) -> bool:
        """Whether the GPU has transfers to complete, which it still may."""
        return not self._aborted and self._oldest() is not None

    def _is_doomed(self) -> bool:
        oldest = self._oldest()
        if oldest is None and not self.started:
            return False
        if self._crash is not None:
            self.watchdog.give_up("a transfer between GPUs", self._crash)
            return True
        # With no transfer to ask, rely on torch's watchdog, which asks ten times a second.
        if (oldest is not None and oldest.has_failed()) or self.backend.get_error().name != "SUCCESS":
            self.watchdog.blame(
                dist.DistBackendError("NCCL reports an error. Run with NCCL_DEBUG=WARN for more.")
            )
            return True
        if oldest is None:
            return self.watchdog.should_abort(self.watchdog.completed, self.last_start)
        return self.watchdog.should_abort(oldest.call, oldest.since)

    def _stand_guard(self) -> None:
        torch.cuda.set_device(self._device)  # or asking about an event would make a context on the first GPU
        gpu.ignore_other_threads_captures()
        while not self._closing.wait(_POLL_SECONDS) and not self._is_doomed():
            pass
        with self._polling:
            if self._oldest() is not None:
                self.watchdog.note_unfinished(self._running[0].call)
            self._aborted = True
        self.backend.abort()  # unlike shutdown, it cannot wait for a peer

    def close(self) -> None:
        self._closing.set()
        self._sentry.join(10)
