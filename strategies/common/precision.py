"""Mixed precision: autocast around the model, and loss scaling for fp16."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from torchdist import trees
from torchdist.callsite import warn
from torchdist.parameters import parameters_of
from torchdist.patches import Change, Patches
from torchdist.sharding import by_owners
from torchdist.strategies.common import models
from torchdist.strategies.common.clipping import local_norm, multiply_gradients

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_INITIAL_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


def check(
    precision: str | None, offered: Collection[str], model: nn.Module, optimizers: Iterable[Optimizer]
) -> torch.dtype | None:
    if precision is None:
        return None
    if not isinstance(precision, str) or precision not in offered:
        raise ValueError(
            f"Unknown precision {precision!r} for this strategy. Use {', '.join(map(repr, offered))} or None."
        )
    if precision == "fp16":
        if any(
            parameter.requires_grad and parameter.dtype == torch.float16 for parameter in model.parameters()
        ):
            raise ValueError(
                "precision='fp16' trains float32 weights, but these are float16. Remove .half()."
            )
        if any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
            raise ValueError(
                "LBFGS cannot skip a step that overflows, as precision='fp16' needs. Use 'bf16'."
            )
    return _DTYPES[precision]


def _in_its_own_dtype(forward: Callable[..., Any], rnn: nn.RNNBase, /, *args: Any, **kwargs: Any) -> Any:
    """Under any autocast, cuDNN's RNNs run in fp16, whose small gradients are lost without a loss scale."""
    dtype = next(rnn.parameters()).dtype
    args, kwargs = trees.map_tensors(
        lambda each: each.to(dtype) if each.is_floating_point() else each, (args, kwargs)
    )
    with torch.autocast("cuda", enabled=False):
        return forward(rnn, *args, **kwargs)


def autocast(model: nn.Module, device: torch.device, dtype: torch.dtype, patches: Patches) -> None:
    def widen(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == dtype else tensor

    def around(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, dtype):
            output = forward(*args, **kwargs)
        return trees.map_tensors(widen, output)  # the loss is computed outside autocast

    for module in model.modules() if (device.type, dtype) == ("cuda", torch.bfloat16) else ():
        if isinstance(module, nn.RNNBase):
            patches.wrap_forward(Change.AUTOCAST, module, _in_its_own_dtype)
    for module in models.entry_points(model):
        patches.wrap_forward(Change.AUTOCAST, module, around)


class LossScaler:
    """Scales the loss for fp16. Gradients are scaled only during `backward`, so the loop sees plain ones.

    Replicas judge the same summed gradients, so only an optimizer with sharded parameters has them confer.
    """

    def __init__(self, device: torch.device, prepared: models.Prepared) -> None:
        self._models = prepared
        self.scale = torch.full((), _INITIAL_SCALE, dtype=torch.float32, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int64, device=device)
        self._overflows: weakref.WeakKeyDictionary[Optimizer, Tensor] = weakref.WeakKeyDictionary()

    def resume(self, scale: float = _INITIAL_SCALE, good_steps: int = 0) -> None:
        self.scale, self.good_steps = self.scale.new_tensor(scale), self.good_steps.new_tensor(good_steps)

    def _in_use(self, parameters: set[Tensor]) -> list[Optimizer]:
        """Without those that have outlived their model."""
        return [each for each in self._models.optimizers if not parameters.isdisjoint(parameters_of(each))]

    @contextlib.contextmanager
    def scaling(self) -> Iterator[Tensor]:
        parameters = set(self._models.parameters())
        if not (optimizers := self._in_use(parameters)):
            raise ValueError(
                "precision='fp16' must skip steps that overflow. Pass the optimizer to strategy.prepare."
            )
        parameters.update(*map(parameters_of, optimizers))
        multiply_gradients(parameters, self.scale)  # a power of two, so what has accumulated comes back exact
        try:
            yield self.scale
        finally:
            multiply_gradients(parameters, 1 / self.scale)
        self._overflows.update({each: self._overflowed_here(each) for each in optimizers})

    def _overflowed_here(self, optimizer: Optimizer) -> Tensor:
        return ~local_norm(parameters_of(optimizer)).isfinite().to(self.scale.device)

    def inspect(self) -> None:
        """Look for overflows now, since clipping by value would hide them."""
        for optimizer in self._in_use(set(self._models.parameters())):
            self._overflows[optimizer] = self._overflowed_here(optimizer)

    def overflowed(self, optimizer: Optimizer) -> Tensor:
        """Whether this optimizer's gradients overflowed on any rank, as a flag on the device."""
        if (found := self._overflows.get(optimizer)) is None:
            warn(
                "With precision='fp16', small gradients vanish unless they come from strategy.backward(loss)."
            )
            found = self._overflowed_here(optimizer)
        return self._on_any_rank(found, optimizer)

    def guard_unprepared(self, optimizer: Optimizer, *_: object) -> None:
        """Before any optimizer's step. An unprepared one skips an overflow by losing its gradients."""
        if optimizer in self._models.optimizers or set(self._models.parameters()).isdisjoint(
            parameters_of(optimizer)
        ):
            return
        if overflow := self._on_any_rank(self._overflowed_here(optimizer), optimizer):
            optimizer.zero_grad()
            self.adjust(optimizer, overflow)

    def _on_any_rank(self, found: Tensor, optimizer: Optimizer) -> Tensor:
        for comm in by_owners(parameters_of(optimizer)):
            if comm is not None and comm.size > 1:
                found = comm.all_reduce(found.float(), "max", "the overflow of sharded gradients").to(found)
        return found

    def adjust(self, optimizer: Optimizer, overflow: Tensor) -> None:
        """Halve the scale after an overflow, and double it after many steps without one."""
        self._overflows.pop(optimizer, None)
        self.good_steps = (self.good_steps + 1) * ~overflow
        grows = self.good_steps >= _GROWTH_INTERVAL
        self.good_steps = self.good_steps * ~grows
        factor = torch.where(overflow, 0.5, torch.where(grows, 2.0, 1.0))
        self.scale = (self.scale * factor).clamp(2.0**-24, 2.0**40).float()
