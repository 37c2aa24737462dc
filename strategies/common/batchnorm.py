"""Batch norm over the global batch, on any device. The modules keep their class and their code."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # the base of every kind, as torch's converter has it
from torch.overrides import TorchFunctionMode

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.numbering import numbers_in
from torchdist.data import Slice, SliceTracker
from torchdist.eager import eager
from torchdist.patches import Change, Patches
from torchdist.strategies.common import models
from torchdist.strategies.common.combining import Sum
from torchdist.strategies.common.weighting import is_stand_in

_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def _statistics(
    x: Tensor, dtype: torch.dtype, counts: bool, comm: Communicator, name: str
) -> tuple[Tensor, Tensor, int]:
    """The global mean, biased variance and number of values of each channel."""
    channels = x.shape[1]
    size = x.numel() // channels if counts and x.numel() else 0
    if size:
        scratch = x.new_zeros((2, channels), dtype=dtype)  # makes it compute in `dtype`
        mean, variance = torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0)
        mine = torch.cat([mean, variance, mean.new_full((1,), size)])[None]
    else:
        mine = x.new_zeros((1, 2 * channels + 1), dtype=dtype)
    everyones, known_sizes = comm.all_gather(mine, name, note=size)
    if (total := sum(known_sizes)) <= 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, but the global batch has {total}."
        )
    means, variances, sizes = everyones.split(channels, dim=1)
    mean = (means * sizes).sum(0) / total
    return mean, ((variances + (means - mean) ** 2) * sizes).sum(0) / total, total


def _differentiable(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    total: int,
    eps: float,
    counts: bool,
    comm: Communicator,
    name: str,
) -> Tensor:
    """The same in slow, plain operations, which can be differentiated twice."""
    others, shape = [0, *range(2, x.dim())], [1, -1] + [1] * (x.dim() - 2)
    mean = Sum.apply(x.sum(others, dtype=weight.dtype) * counts, comm, name) / total
    centred = x - mean.view(shape)
    variance = Sum.apply(centred.square().sum(others) * counts, comm, name) / total
    result: Tensor = centred * (weight * (variance + eps).rsqrt()).view(shape) + bias.view(shape)
    return result.to(x.dtype)


class _Normalise(torch.autograd.Function):
    """Batch norm with given global statistics. torch's kernels for evaluation do the heavy work."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        total: int,
        eps: float,
        counts: bool,
        comm: Communicator,
        name: str,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, mean, variance)
        ctx.settings = total, eps, counts, comm, name
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, variance = ctx.saved_tensors
        total, eps, counts, comm, name = ctx.settings
        if not counts:
            gradient = gradient * 0
        if torch.is_grad_enabled():
            inputs = [tensor for tensor in (x, weight, bias) if tensor.requires_grad]
            output = _differentiable(x, weight, bias, total, eps, counts, comm, name)
            found = iter(torch.autograd.grad(output, inputs, gradient, create_graph=True))
            return *(next(found) if tensor.requires_grad else None for tensor in (x, weight, bias)), *[
                None
            ] * 7
        if x.numel():  # torch's kernel divides by it
            fixed = mean, variance, mean, (variance + eps).rsqrt(), False, eps
            to_x, to_weight, to_bias = torch.ops.aten.native_batch_norm_backward(
                gradient, x, weight, *fixed, [ctx.needs_input_grad[0], True, True]
            )
        else:
            to_x, to_weight, to_bias = map(torch.zeros_like, (x, weight, bias))
        if ctx.needs_input_grad[0]:
            # What flows through the statistics is affine in the normalised input: one more batch norm.
            sums = comm.all_reduce(torch.stack([to_weight, to_bias]), "sum", f"backward through {name}")
            slope, shift = sums * (-weight * (variance + eps).rsqrt() / total)
            if counts:
                to_x += F.batch_norm(x, mean, variance, slope, shift, eps=eps)
        return to_x, to_weight, to_bias, *[None] * 7


class _Intercept(TorchFunctionMode):
    """Replaces F.batch_norm, and so leaves momentum, counters and a subclass's extras to the module."""

    def __init__(self, counts: bool, comm: Communicator, name: str) -> None:
        super().__init__()
        self._counts, self._comm, self._name = counts, comm, name

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
        dtype = torch.promote_types(input.dtype, torch.float32)
        with torch.no_grad():
            mean, variance, total = _statistics(input, dtype, self._counts, self._comm, self._name)
            for running, new in ((running_mean, mean), (running_var, variance * (total / (total - 1)))):
                if running is not None:
                    running.data.lerp_(new.to(running.dtype), momentum)  # like torch's, unseen by autograd
        weight = torch.ones_like(mean) if weight is None else weight.to(dtype)
        bias = torch.zeros_like(mean) if bias is None else bias.to(dtype)
        result: Tensor = _Normalise.apply(
            input, weight, bias, mean, variance, total, eps, self._counts, self._comm, self._name
        )
        return result


def keeps_statistics(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) or (
        isinstance(module, _INSTANCE_NORMS) and module.track_running_stats
    )


def plain_forward(layer: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """SyncBatchNorm's own would use the default group, and refuses the CPU."""
    return _BatchNorm.forward if isinstance(layer, nn.SyncBatchNorm) else forward


class GlobalBatchNorm:
    """Has the norm layers of a model take their statistics over all replicas."""

    def __init__(self, comm: Communicator, tracker: SliceTracker, patches: Patches) -> None:
        self._comm, self._tracker, self._patches = comm, tracker, patches
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._models = itertools.count()

    def regroup(self, term: int) -> None:
        """A joiner has not prepared the models that the loop did."""
        self._models = numbers_in(term)

    def local_layers(self, model: nn.Module) -> dict[str, nn.Module]:
        layers = ((name, module) for name, module in model.named_modules() if keeps_statistics(module))
        return {name: layer for name, layer in layers if not self._patches.has(Change.BATCH_NORM, layer)}

    def install(self, model: nn.Module) -> None:
        layers, number = self.local_layers(model), next(self._models)
        for name, layer in layers.items():
            self._names[layer] = f"batch norm {name[-200:]!r}" + f" of model {number}" * bool(number)
            around = self._around_layer if isinstance(layer, _BatchNorm) else self._around_instance_norm
            self._patches.wrap_forward(Change.BATCH_NORM, layer, around)
        for module in models.entry_points(model) if layers else ():
            self._patches.wrap_forward(Change.BATCH_NORM, module, self._around_model)

    def unsynchronised_buffers(self, model: nn.Module) -> list[str]:
        return [
            key for name, layer in self.local_layers(model).items() for key, _ in layer.named_buffers(name)
        ]

    @eager
    def _recognise(self, inputs: Any) -> Slice | None:
        before, self._tracker.known = self._tracker.known, self._tracker.find(inputs) or self._tracker.known
        return before

    def _around_model(
        self, forward: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A loop that looks ahead feeds the model another slice than the latest."""
        if self._comm.refusal:
            return forward(model, *args, **kwargs)
        before = self._recognise((args, kwargs))
        try:
            return forward(model, *args, **kwargs)
        finally:
            self._tracker.known = before

    def _around_layer(
        self, forward: Callable[..., Any], layer: _BatchNorm, /, *args: Any, **kwargs: Any
    ) -> Any:
        forward = plain_forward(layer, forward)
        # In eval mode the chief may be alone, so only a slice is normalised globally.
        uses_batch = layer.training or (layer.running_mean is None and self._tracker.known is not None)
        if self._comm.refusal or not uses_batch:
            return forward(layer, *args, **kwargs)
        return self._globally(forward, layer, *args, **kwargs)

    @eager
    def _globally(self, forward: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with _Intercept(
            not is_stand_in(self._tracker.known or self._tracker.latest), self._comm, self._names[layer]
        ):
            return forward(layer, *args, **kwargs)

    def _around_instance_norm(self, forward: Callable[..., Any], layer: nn.Module, /, input: Tensor) -> Any:
        output = forward(layer, input)
        if layer.training and not self._comm.refusal:
            self._average_statistics(layer, len(input))
        return output

    @eager
    def _average_statistics(self, layer: Any, rows: int) -> None:
        """Its output is each row's own affair, and its running statistics are means over rows."""
        mine = torch.stack(
            [layer.running_mean, layer.running_var, torch.ones_like(layer.running_var)]
        ).double()
        weight = 0 if is_stand_in(self._tracker.known or self._tracker.latest) else rows
        mean, variance, total = self._comm.all_reduce(mine * weight, "sum", self._names[layer])
        layer.running_mean.data.copy_(mean / total)
        layer.running_var.data.copy_(variance / total)
