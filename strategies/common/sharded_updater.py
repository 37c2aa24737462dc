"""An optimizer whose state is spread over the replicas: for tables, sharded weights and `shard_update`.

Each replica then updates one range of every parameter. Between steps the optimizer holds the real
parameters, so schedulers and `zero_grad` need no help.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from torchdist.callsite import warn
from torchdist.collectives.communicator import Communicator
from torchdist.eager import eager
from torchdist.optim.base import RowOptimizer, step_function
from torchdist.parameters import parameters_of
from torchdist.patches import Change, Patches
from torchdist.raw import is_dtensor, local
from torchdist.sharding import FlatRange, Placed, Sharding, global_shape, is_partial, sharding_of
from torchdist.updater import State, Updater, gathered, is_per_element

_MOST_IDLE_STEPS = 3

# Each element's update depends on that element alone, so these can be cut anywhere.
_ELEMENTWISE = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam,
    optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop, RowOptimizer,
)  # fmt: skip


def is_elementwise(optimizer: Optimizer) -> bool:
    return step_function(type(optimizer)) in map(step_function, _ELEMENTWISE)


def holds_dtensors(optimizer: Optimizer) -> bool:
    return any(map(is_dtensor, parameters_of(optimizer)))


def check_shardable(optimizer: Optimizer, what: str = "shard_update=True") -> None:
    if not is_elementwise(optimizer):
        advice = "Pass shard_update=False" if what == "shard_update=True" else "Leave the sharding out"
        raise ValueError(
            f"{what} cannot shard {type(optimizer).__name__}: its update may need whole tensors. "
            f"{advice}, or use one of: "
            f"{', '.join(kind.__name__ for kind in _ELEMENTWISE[:-1])}, or td.optim's."
        )


@functools.lru_cache(maxsize=65536)
def shares(elements: int, position: int, ranks: int) -> tuple[int, ...]:
    """Elements for each rank. The remainder goes round with the parameter's position, to even out."""
    return tuple(elements // ranks + ((rank - position) % ranks < elements % ranks) for rank in range(ranks))


def _cut(gradient: Tensor, span: range) -> Tensor:
    if not gradient.is_sparse:
        return gradient.detach().reshape(-1)[span.start : span.stop]
    gradient = gradient.coalesce()
    values, row_size = gradient.values(), gradient.shape[gradient.sparse_dim() :].numel()
    rows = torch.zeros_like(gradient.indices()[0])
    for indices, size in zip(gradient.indices(), gradient.shape, strict=False):
        rows = rows * size + indices
    places = (rows[:, None] * row_size + torch.arange(row_size, device=rows.device)).view(-1)
    mine = (places >= span.start) & (places < span.stop)
    return torch.sparse_coo_tensor(
        places[mine][None] - span.start, values.reshape(-1)[mine], (len(span),), check_invariants=False
    )


def _own_part(value: Tensor, parameter: Tensor) -> Tensor:
    """A DTensor's state is kept as a plain tensor, whether it came as that, whole, or as a DTensor."""
    if is_dtensor(value) and value.placements != parameter.placements:  # type: ignore[attr-defined]
        value = value.full_tensor()  # type: ignore[attr-defined]  # it was made before the weight was sharded
    if is_dtensor(value) or value.shape != parameter.shape or value.shape == local(parameter).shape:
        return local(value)
    region = sharding_of(parameter).region
    assert region is not None
    return region.cut(value.to_dense()).to(parameter.device, memory_format=torch.contiguous_format, copy=True)


def _plain(parameter: Tensor) -> Tensor:
    """What the optimizer steps in its place. DTensor's own operations are slower, and mix with no others."""
    if not is_dtensor(parameter) or parameter.grad is None:
        return parameter
    piece = local(parameter).detach()
    piece.grad = local(parameter.grad).detach()
    return piece


@contextlib.contextmanager
def holding(optimizer: Optimizer, pieces: dict[Tensor, Tensor]) -> Iterator[None]:
    """Inside, the optimizer has these pieces in place of its parameters, with the parameters' state."""
    state, groups = optimizer.state, [group["params"] for group in optimizer.param_groups]
    optimizer.state = type(state)(dict, {piece: state[parameter] for parameter, piece in pieces.items()})
    for group in optimizer.param_groups:
        group["params"] = [pieces[parameter] for parameter in group["params"] if parameter in pieces]
    try:
        yield
    finally:
        optimizer.state = state
        for group, parameters in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = parameters


class ShardedUpdater(Updater):
    """Each rank updates its own rows of the tables, and with `shard_update` its own range of the rest."""

    def __init__(self, optimizer: Optimizer, comm: Communicator, patches: Patches) -> None:
        self._comm = comm
        self._idle_steps: int | None = 0  # None once it has had a gradient
        self._by_shares = self.cuts_everything = False
        self.takes_closure, self._is_holding = not holds_dtensors(optimizer), False
        self._keep_own_share(optimizer)
        loading = optimizer.register_load_state_dict_post_hook(self._keep_own_share)
        reading = optimizer.register_state_dict_pre_hook(self._refuse_if_partial)
        patches.hook(Change.SHARDED_STATE, optimizer, loading, reading)
        patches.wrap(Change.SHARDED_STATE, optimizer, "__getstate__", self._pickled_state)

    def _pickled_state(self, get_state: Callable[[Optimizer], State], optimizer: Optimizer) -> State:
        self._refuse_if_partial(optimizer)
        return get_state(optimizer)

    def shard_update(self, optimizer: Optimizer) -> None:
        if not self.cuts_everything:
            self.cuts_everything, self.takes_closure = True, False
            self._keep_own_share(optimizer)

    def owns_state(self, optimizer: Optimizer) -> bool:
        return self.cuts_everything or any(map(is_partial, parameters_of(optimizer)))

    def _refuse_if_partial(self, optimizer: Optimizer) -> None:
        if self.owns_state(optimizer) and not self._by_shares:
            raise RuntimeError(
                "With shard_update=True, or sharded weights or tables, this optimizer holds only one "
                "replica's share of its state. Call strategy.state_dict(optimizer) on every rank to get "
                "all of it."
            )

    def spans(self, optimizer: Optimizer) -> dict[Tensor, range]:
        """This replica's elements of each parameter but the tables, counted in logical (row-major) order."""
        rank, spans = self._comm.rank, {}
        for position, parameter in enumerate(parameters_of(optimizer) if self.cuts_everything else ()):
            if not is_partial(parameter):
                counts = shares(parameter.numel(), position, self._comm.size)
                spans[parameter] = range(sum(counts[:rank]), sum(counts[: rank + 1]))
        return spans

    def _keep_own_share(self, optimizer: Optimizer) -> None:
        for parameter, span in self.spans(optimizer).items():
            state = optimizer.state.pop(parameter, None)
            is_held = span or not parameter.numel()
            if state and is_held and self._by_shares:
                optimizer.state[parameter] = state
            elif state and is_held:
                optimizer.state[parameter] = {
                    key: _cut(value, span).clone() if is_per_element(key, value) else value
                    for key, value in state.items()
                }
        for parameter, state in optimizer.state.items():
            if is_dtensor(parameter):
                state.update(
                    {
                        key: _own_part(value, parameter)
                        for key, value in state.items()
                        if is_per_element(key, value)
                    }
                )
            elif isinstance(parameter, Tensor) and (region := sharding_of(parameter).region):
                rows = global_shape(parameter)[0]
                for key, value in state.items():
                    if is_per_element(key, value) and value.dim() and len(value) == rows != len(parameter):
                        state[key] = region.cut(value.to_dense()).clone()

    def apply(self, optimizer: Optimizer, step: Callable[[], Any], overflow: Tensor | None) -> Any:
        if self.cuts_everything:
            return self._update_own_ranges(optimizer, step)
        return step() if self.takes_closure else self._update_own_blocks(optimizer, step)

    def _note_if_idle(self, optimizer: Optimizer) -> None:
        if self._idle_steps is not None:
            is_idle = all(each.grad is None for each in parameters_of(optimizer))
            self._idle_steps = self._idle_steps + 1 if is_idle else None
            if self._idle_steps == _MOST_IDLE_STEPS:
                warn(
                    "This optimizer's sharded weights have had no gradient in any step so far. If the loop "
                    "calls backward(inputs=...) or torch.autograd.grad on them, use "
                    "strategy.backward(loss) instead."
                )

    @contextlib.contextmanager
    def _holding_blocks(self, optimizer: Optimizer) -> Iterator[None]:
        self._is_holding = True
        self._note_if_idle(optimizer)
        try:
            with holding(
                optimizer, {each: _plain(each) for each in parameters_of(optimizer) if each.grad is not None}
            ):
                yield
        finally:
            self._is_holding = False

    @eager
    def _update_own_blocks(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        with self._holding_blocks(optimizer):
            return step()

    def follow_plain_steps(self, optimizer: Optimizer, patches: Patches) -> None:
        """Of an optimizer that was never prepared, and is in its `step` already."""
        stack = contextlib.ExitStack()

        def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if self._is_holding or self.cuts_everything:
                return None
            if (closure := kwargs.get("closure")) is not None:
                loss = closure()
                kwargs = {**kwargs, "closure": lambda: loss}
            stack.enter_context(self._holding_blocks(optimizer))
            return args, kwargs

        hooks = (
            optimizer.register_step_pre_hook(before),
            optimizer.register_step_post_hook(lambda *_: stack.close()),
        )
        patches.hook(Change.SHARDED_STATE, optimizer, *hooks)

    @eager
    def _update_own_ranges(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        pieces, flats, counts, spans = {}, {}, [], self.spans(optimizer)
        for position, parameter in enumerate(parameters_of(optimizer)):
            if parameter.grad is None:
                continue
            if (span := spans.get(parameter)) is None:
                pieces[parameter] = _plain(parameter)  # a shard is this replica's already
                continue
            flats[parameter] = flat = parameter.detach().reshape(-1)  # a copy, for channels_last
            counts.append(shares(len(flat), position, self._comm.size))
            if span or not len(flat):  # an empty parameter has state too
                pieces[parameter] = piece = flat[span.start : span.stop]
                piece.grad = _cut(parameter.grad, span)
        with holding(optimizer, pieces):
            result = step()
        signature = f"optimizer.step() on {len(flats)} parameters, {sum(map(sum, counts))} elements"
        self._comm.transfer(
            signature, lambda transfers, _: transfers.all_gather(list(flats.values()), counts)
        )
        for parameter, flat in flats.items():
            if flat.data_ptr() != parameter.data_ptr():
                parameter.detach().copy_(flat.view_as(parameter))
        torch.autograd.graph.increment_version(list(flats))
        return result

    @contextlib.contextmanager
    def _handling_shares(self) -> Iterator[None]:
        """Inside, `state_dict` gives this replica's share, and `load_state_dict` takes one."""
        self._by_shares = True
        try:
            yield
        finally:
            self._by_shares = False

    def state_shardings(self, optimizer: Optimizer) -> dict[Tensor, Sharding]:
        ranges = {
            each: FlatRange(each.shape, span, self._comm) for each, span in self.spans(optimizer).items()
        }
        return super().state_shardings(optimizer) | ranges

    def state(self, optimizer: Optimizer) -> State:
        if not self.owns_state(optimizer):
            return super().state(optimizer)
        with self._handling_shares():
            whole = optimizer.state_dict()
        # A rank with no element of a parameter has no state for it, and takes the outline from another.
        mine, shardings = whole["state"], self.state_shardings(optimizer)
        outline = {
            position: {
                key: [value.dtype, None] if is_per_element(key, value) else [None, value]
                for key, value in state.items()
            }
            for position, state in mine.items()
        }
        outlines = self._comm.gather_values(outline, "state_dict(optimizer)")
        whole["state"] = {}
        for position, parameter in enumerate(parameters_of(optimizer)):
            entries: State = next((each[position] for each in outlines if each.get(position)), {})
            for key, (dtype, value) in entries.items():
                own, sharding = mine.get(position, {}).get(key), shardings[parameter]
                if dtype is not None and sharding.is_partial:
                    value = Placed(
                        local(parameter).new_empty(0, dtype=dtype) if own is None else own.to_dense(),
                        sharding,
                    )
                elif own is not None:
                    value = Placed(own) if dtype is not None and not own.is_sparse else own
                whole["state"].setdefault(position, {})[key] = value
        return whole

    def full_state(self, optimizer: Optimizer) -> State:
        return gathered(self.state(optimizer)) if self.owns_state(optimizer) else optimizer.state_dict()

    def load(self, optimizer: Optimizer, stored: State) -> None:
        with self._handling_shares():
            super().load(optimizer, stored)
