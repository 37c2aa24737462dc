"""The private parts of torch's autograd engine and of DDP that torchdist needs, all in one place."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node


def current_pass() -> int:
    """Identifies the backward pass that is running; a reentrant one has its own number."""
    return torch._C._current_graph_task_id()


def after_pass(callback: Callable[[], None]) -> None:
    """From a hook: call this when the running backward pass is done. DDP ends its reduction the same way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulator(parameter: Tensor) -> Node:
    """The node that adds to `.grad`. As long as it is held, it outlasts freezing and unfreezing."""
    trainable = parameter.requires_grad
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    finally:
        parameter.requires_grad_(trainable)


class Reducer:
    """DDP's Reducer without its wrapper class, which would hide the user's model.

    It copies gradients into flat buckets during the backward pass, calls `on_full` with each as it
    fills, and leaves `.grad` as views of them. It would wait in C++, where nothing can end the
    wait, so it is told that each bucket is done at once: the caller waits instead.
    """

    def __init__(
        self, parameters: list[Tensor], buckets: list[list[int]], on_full: Callable[[dist.GradBucket], None]
    ) -> None:
        def hook(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
            on_full(bucket)
            done: torch.futures.Future[Tensor] = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

        frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_()
        kind: Any = dist.Reducer
        try:
            # With a hook, and no search for unused parameters, it never uses the process group.
            self._reducer = kind(
                parameters, buckets, [0] * len(buckets), dist.group.WORLD, gradient_as_bucket_view=True
            )
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
        dist._register_comm_hook(self._reducer, None, hook)

    def arm(self) -> None:
        self.disarm()  # also clears its list of arrivals, which would grow for ever
        self._reducer.prepare_for_backward([])

    def disarm(self) -> None:
        self._reducer._reset_state()

    def mark_ready(self, indices: Iterable[int]) -> None:
        """Act as if these gradients had just arrived. It insists on being inside a backward pass."""

        def drive(_: Tensor) -> None:
            for index in indices:
                self._reducer._autograd_hook(index)

        with torch.inference_mode(False):
            trigger = torch.zeros((), requires_grad=True, device="cpu")
            trigger.register_hook(drive)
            trigger.backward()

    def close(self) -> None:
        self._reducer._remove_autograd_hooks()
