"""Leaves gradients local, for the servers to sum, unless something needs their total."""

import json
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchdist.collectives.matching import Payload
from torchdist.collectives.transfers import Transfers
from torchdist.data.slices import Slice
from torchdist.eager import eager
from torchdist.strategies.common.gradients.all_reduce import AllReduceSync, decode_report
from torchdist.strategies.setup import Setup

_HARMLESS = {
    "__get__", "__set__", "zero_", "_foreach_zero_", "detach_", "requires_grad_", "size", "dim", "numel",
    "__len__", "sparse_dim", "is_floating_point", "is_complex", "_has_compatible_shallow_copy_type",
    "to", "cpu", "cuda", "float", "double", "half", "bfloat16", "is_contiguous", "element_size",
}  # fmt: skip
_SCALINGS = {"mul_", "div_", "__imul__", "__idiv__", "__itruediv__", "_foreach_mul_", "_foreach_div_"}


class LocalGradient(Tensor):
    """A gradient's class while it is one replica's part. It allows what is alike for part and whole."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if not (
            name in _HARMLESS or (name in _SCALINGS and isinstance(args[-1], numbers.Real) and not kwargs)
        ):
            raise RuntimeError(
                f"{name} would see only this replica's part of a gradient, which the parameter servers sum. "
                "Clip with strategy.clip_grad_norm_, and scale losses with prepare(..., precision='fp16'). "
                "To have whole gradients, call strategy.clip_grad_norm_(model.parameters(), math.inf) "
                "first."
            )
        with torch._C.DisableTorchFunctionSubclass():  # as torch's own subclasses do
            result = func(*args, **(kwargs or {}))
        if type(result) is Tensor:  # from `.data`, or a conversion
            result.__class__ = cls
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<one replica's part of a gradient of shape {list(self.shape)}>"

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of a parameter has no gradient."""


def _plain(gradient: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return gradient.detach()


class ServerSync(AllReduceSync):
    """Sums gradients only for what needs their total, such as clipping, and guards the others."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        super().__init__(setup, device)
        self.sees_any_step = True
        self.has_rows = True  # whether the gradients come from more than stand-in rows

    def is_syncing(self) -> bool:
        return self.is_scaled and not self.in_no_sync  # the loss scaler must judge whole gradients

    def begin_backward(self, part: Slice | None, accumulates: bool) -> None:
        self.has_rows = (self.has_rows and accumulates) or part is None or part.rows_among(self.comm.size) > 0
        self.release()

    def end_backward(self) -> None:
        super().end_backward()
        self.guard()

    def _unsummed(self) -> Iterable[Tensor]:
        for gradients in self.registry.all() if self.comm.size > 1 else ():
            if gradients.partial:
                yield from (parameter for parameter in gradients.parameters if parameter.grad is not None)

    def guard(self) -> None:
        for parameter in self._unsummed():
            parameter.grad.__class__ = LocalGradient

    def release(self) -> None:
        """Before our own code works on the local gradients. One without a guard was assigned by the loop."""
        for parameter in self._unsummed():
            if type(parameter.grad) is LocalGradient:
                parameter.grad.__class__ = Tensor  # type: ignore[assignment]
            else:
                parameter.grad = self.weighted(parameter, self.own_weight())

    def after_bare_backward(self, is_pending: bool = False) -> None:
        if self.is_syncing():
            self.guard()
            self.release()
        super().after_bare_backward(is_pending)
        self.guard()

    @eager
    def finalize(self, parameters: Iterable[Tensor], stepping: Optimizer | None = None) -> bool:
        if not self.is_aside:
            self.release()
        try:
            return super().finalize(parameters, stepping)
        finally:
            self.guard()

    def for_step(self, optimizer: Optimizer) -> Callable[[Tensor], Tensor | None]:
        """Returns a function that gives this replica's part of a parameter's gradient."""
        self.refuse_within_pass()
        rewritten = optimizer in self.stepped  # with no backward pass since its last step
        self.stepped.add(optimizer)

        def local_gradient(parameter: Tensor) -> Tensor | None:
            gradient = parameter.grad
            if gradient is None or self.comm.size == 1 or type(gradient) is LocalGradient:
                return None if gradient is None else _plain(gradient)
            gradients, index = self.registry.owners[id(parameter)]
            if gradients.is_summed(index) and not (gradients.partial or rewritten):
                return gradient.detach() if self.comm.rank == 0 else None
            return self.weighted(parameter, self.own_weight())

        return local_gradient

    def agree(self, signature: str) -> None:
        """Wait for the other replicas, and compare learning rates with them."""
        mine = self.rates.report()

        def compare(transfers: Transfers, differing: list[Payload] | None) -> Any:
            reports = list(map(decode_report, differing or ())) or [({}, mine, self.notes)]
            return self.rates.compare([each[1] for each in reports], transfers) or [
                each[2] for each in reports
            ]

        self.hear(
            self.comm.transfer(
                signature + self.subject, compare, json.dumps([{}, mine, self.notes]).encode()
            ),
            list,
        )
