"""An optimizer's step as one unchanging program, with its state cut over the devices where that is asked."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchdist.eager import eager
from torchdist.parameters import parameters_of, takes_hooks
from torchdist.patches import Change, Patches
from torchdist.sharding import global_shape
from torchdist.strategies.common import sharded_updater
from torchdist.strategies.tpu import placing
from torchdist.strategies.tpu.recompiling import Recompilations
from torchdist.strategies.tpu.runtime import Runtime
from torchdist.strategies.tpu.scalars import ScalarsAsData
from torchdist.updater import Updater, is_per_element


def check(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ValueError(
            "SparseAdam needs sparse gradients, which XLA lacks. Use td.ShardedEmbedding with td.optim.Adam, "
            "which has the same rule."
        )


@contextlib.contextmanager
def _unfused(optimizer: Optimizer) -> Iterator[None]:
    """XLA has neither kind of kernel, and fuses by itself."""
    asked = [
        (group, option)
        for group in optimizer.param_groups
        for option in ("fused", "foreach")
        if group.get(option)
    ]
    for group, option in asked:
        group[option] = False
    try:
        yield
    finally:
        for group, option in asked:
            group[option] = True


class XlaUpdater(Updater):
    """Traces one optimizer's update, and then starts the step's program."""

    def __init__(
        self, optimizer: Optimizer, runtime: Runtime, recompilations: Recompilations, patches: Patches
    ) -> None:
        self._runtime, self._scalars, self._recompilations = runtime, ScalarsAsData(runtime), recompilations
        self.cuts_everything, self.takes_closure = False, isinstance(optimizer, torch.optim.LBFGS)
        if not takes_hooks(optimizer):
            return
        loading = optimizer.register_load_state_dict_post_hook(self.place_state)
        reading = optimizer.register_state_dict_post_hook(self._without_padding)
        patches.hook(Change.SHARDED_STATE, optimizer, loading, reading)

    def owns_state(self, optimizer: Optimizer) -> bool:
        return any(self._dim(parameter) is not None for parameter in parameters_of(optimizer))

    def _dim(self, parameter: Tensor) -> int | None:
        """Along which its state is cut: the first that divides, or else the longest."""
        if (dim := placing.cut_of(parameter)) is not None:
            return dim
        if not (self.cuts_everything and parameter.dim()):
            return None
        sizes = parameter.shape
        return next(
            (dim for dim, size in enumerate(sizes) if size % self._runtime.devices == 0),
            sizes.index(max(sizes)),
        )

    def _entries(self, parameter: Tensor, state: dict[str, Any]) -> Iterator[tuple[str, Tensor, int]]:
        if isinstance(parameter, Tensor) and (dim := self._dim(parameter)) is not None:
            for key, value in list(state.items()):
                if is_per_element(key, value) and value.dim() > dim:
                    yield key, value, dim

    def place_state(self, optimizer: Optimizer) -> None:
        for parameter, state in optimizer.state.items():
            for key, value, dim in self._entries(parameter, state):
                whole = placing.padded(value.cpu().to_dense(), dim, self._runtime.devices)
                (state[key],) = self._runtime.send([whole.contiguous()], dim)

    def _without_padding(self, optimizer: Optimizer, whole: dict[str, Any]) -> None:
        for position, parameter in enumerate(parameters_of(optimizer)):
            for key, value, dim in self._entries(parameter, whole["state"].get(position, {})):
                if value.shape[dim] != (size := global_shape(parameter)[dim]):
                    whole["state"][position] = {**whole["state"][position], key: value.narrow(dim, 0, size)}

    @contextlib.contextmanager
    def _cut(self, optimizer: Optimizer) -> Iterator[None]:
        """Inside, the optimizer holds padded copies that are cut as its state is."""
        runtime, pieces = self._runtime, {}
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None:
                pieces[parameter] = parameter
                if placing.cut_of(parameter) is None:
                    # Or the state's cut would spread back to indices that do not divide, and XLA abort.
                    runtime.shard(parameter.grad, None)
                if (dim := self._dim(parameter)) is not None and parameter.shape[dim] % runtime.devices:
                    pieces[parameter] = placing.padded(parameter.detach(), dim, runtime.devices)
                    pieces[parameter].grad = placing.padded(parameter.grad, dim, runtime.devices)
        with sharded_updater.holding(optimizer, pieces):
            yield
        for parameter, piece in pieces.items():
            if piece is not parameter:
                with torch.no_grad():
                    parameter.copy_(piece[tuple(map(slice, parameter.shape))])

    @eager
    def apply(self, optimizer: Optimizer, step: Callable[[], Any], overflow: Tensor | None) -> Any:
        result = step() if self.takes_closure else self._trace(optimizer, step)
        self._runtime.launch()
        self._recompilations.note_step()
        return result

    def _trace(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        cut = self._cut(optimizer) if self.cuts_everything else contextlib.nullcontext()
        with _unfused(optimizer), cut, self._scalars.afresh():
            result = step()
        for parameter in parameters_of(optimizer):
            if self._dim(parameter) is not None and parameter.grad is not None:
                placing.hold_in_place(parameter, self._runtime)
                for _, value, dim in self._entries(parameter, optimizer.state.get(parameter, {})):
                    self._runtime.shard(value, dim)
        return result
