"""Evictables for the usual cases."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from torchdist.memory import allocator, moving
from torchdist.memory.evictables import Evictable

Held = TypeVar("Held", nn.Module, Optimizer)

_WARM_UP_CALLS = 3

_parked_tensors = 0  # so far. Each comes back at a new address, which no earlier CUDA graph knows


def _tensors(held: nn.Module | Optimizer) -> Iterator[Tensor]:
    if isinstance(held, Optimizer):
        yield from (
            value for state in held.state.values() for value in state.values() if isinstance(value, Tensor)
        )
    else:
        for parameter in held.parameters():
            yield from (parameter,) if parameter.grad is None else (parameter, parameter.grad)
        yield from held.buffers()


def _on_host(tensor: Tensor) -> Tensor:
    strides = torch.empty_like(tensor, device="meta").stride()
    return moving.host_bytes(tensor.nbytes).view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)


def parked(held: Held, *, name: str | None = None) -> Evictable[Held]:
    """A handle to a module, or to an optimizer's state, that waits in host memory while it is unloaded."""
    if not isinstance(held, nn.Module | Optimizer):
        raise TypeError(f"parked takes a module or an optimizer, not {type(held).__name__}.")
    homes = WeakIdKeyDictionary()

    @torch.inference_mode(False)
    @torch.no_grad()
    def unload() -> None:
        global _parked_tensors
        for tensor in _tensors(held) if allocator.is_in_use() else ():
            if (
                type(tensor) in (Tensor, nn.Parameter)
                and tensor.layout == torch.strided
                and tensor.numel()
                and tensor not in homes
            ):
                homes[tensor], tensor.data = tensor.device, _on_host(tensor)
                _parked_tensors += 1

    @torch.inference_mode(False)
    @torch.no_grad()
    def load() -> Held:
        try:
            for tensor, device in list(homes.items()):
                tensor.data = tensor.to(device, copy=True)
                del homes[tensor]
        except BaseException:
            unload()
            raise
        return held

    handle = Evictable(load, name or type(held).__name__, unload)
    with handle:
        return handle


class _Replay:
    """Replays `fn` as a CUDA graph, which it captures again if tensors have been parked since."""

    def __init__(self, fn: Callable[..., Any], examples: tuple[Tensor, ...]) -> None:
        self._fn, self._inputs = fn, [example.clone() for example in examples]
        self._capture()

    def _capture(self) -> None:
        self._graph, self._outputs, side = torch.cuda.CUDAGraph(), None, torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):
                self._fn(*self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        # Other threads, such as the one that watches NCCL, go on calling CUDA.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._outputs = self._fn(*self._inputs)
        self._parked_before = _parked_tensors

    def __call__(self, *values: Tensor) -> Any:
        shapes = [each.shape for each in self._inputs]
        if [value.shape for value in values] != shapes:
            raise ValueError(f"This graph was captured for shapes {list(map(list, shapes))}. Pad to those.")
        for each, value in zip(self._inputs, values, strict=True):
            each.copy_(value)
        if self._parked_before != _parked_tensors:
            self._capture()
        self._graph.replay()
        return self._outputs


def cuda_graph(
    fn: Callable[..., Any], *examples: Tensor, name: str | None = None
) -> Evictable[Callable[..., Any]]:
    """A handle to `fn`, captured for inputs like these. Each replay overwrites the last one's result.

    Loading calls `fn` a few times, so it must change nothing. Without CUDA inputs, the value is `fn` itself.
    """

    def load() -> Callable[..., Any]:
        return _Replay(fn, examples) if any(example.is_cuda for example in examples) else fn

    return Evictable(load, name or f"CUDA graph of {getattr(fn, '__name__', type(fn).__name__)}")
