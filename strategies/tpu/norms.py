"""Keeps running statistics as torch does. XLA's own have the biased variance."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchdist.eager import eager
from torchdist.patches import Change, Patches
from torchdist.strategies.common.batchnorm import keeps_statistics, plain_forward
from torchdist.strategies.tpu.runtime import Runtime
from torchdist.strategies.tpu.scalars import ScalarsAsData


class _Intercept(TorchFunctionMode):
    """Takes the running statistics out of XLA's batch and instance norm, and updates them itself."""

    def __init__(self, scalars: ScalarsAsData) -> None:
        super().__init__()
        self._scalars = scalars

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm or func is F.instance_norm:
            given = dict(zip(("input", "running_mean", "running_var"), args, strict=False)) | kwargs
            uses_batch = given.get("training") or given.get("use_input_stats")
            if uses_batch and given["running_mean"] is not None and given["input"].device.type == "xla":
                self._track(given, across_rows=func is F.batch_norm)
                given.update(running_mean=None, running_var=None)
                return func(**given)
        return func(*args, **kwargs)

    @torch.no_grad()
    def _track(self, given: dict[str, Any], across_rows: bool) -> None:
        x: Tensor = given["input"].to(given["running_mean"].dtype)
        dims = [0] * across_rows + list(range(2, x.dim()))
        mean = x.mean(dims, keepdim=True)
        count = x.numel() // mean.numel()
        variance = (x - mean).square().sum(dims, keepdim=True) / max(count - 1, 1)
        with self._scalars.afresh():  # a cumulative average has another momentum in each step
            for name, value in (("running_mean", mean), ("running_var", variance)):
                given[name].lerp_(value.mean(0).view(-1), given["momentum"])


class RunningStatistics:
    """Has the norm layers of a model update their statistics through `_Intercept`."""

    def __init__(self, runtime: Runtime, patches: Patches) -> None:
        self._scalars, self._patches = ScalarsAsData(runtime), patches

    def install(self, model: nn.Module) -> None:
        for layer in model.modules():
            if keeps_statistics(layer) and not self._patches.has(Change.BATCH_NORM, layer):
                self._patches.wrap_forward(Change.BATCH_NORM, layer, self._around)

    @eager
    def _around(self, forward: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with _Intercept(self._scalars):
            return plain_forward(layer, forward)(layer, *args, **kwargs)
