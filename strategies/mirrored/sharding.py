"""`shard_update=True`: each replica updates one range of every parameter, and keeps only its state.

Between steps the optimizer holds the real parameters, so schedulers and `zero_grad` need no help.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from torchdist.collectives import bulk
from torchdist.collectives.team import Team
from torchdist.eager import eager
from torchdist.strategies.common import models

# Each element's update depends on that element alone, so these can be cut anywhere.
_ELEMENTWISE = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam,
    optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop,
)  # fmt: skip
_PER_TENSOR_STATE = ("step", "mu_product", "eta", "mu")


def _step_function(kind: type[Optimizer]) -> Any:
    """Without the wrapper that torch puts on each class when it is first used."""
    step = kind.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__  # type: ignore[attr-defined]
    return step


def check_shardable(optimizer: Optimizer) -> None:
    if _step_function(type(optimizer)) not in map(_step_function, _ELEMENTWISE):
        raise ValueError(
            f"shard_update=True cannot shard {type(optimizer).__name__}: its update may need whole tensors. "
            f"Pass shard_update=False, or use one of: {', '.join(kind.__name__ for kind in _ELEMENTWISE)}."
        )


@functools.lru_cache(maxsize=65536)
def shares(elements: int, position: int, ranks: int) -> tuple[int, ...]:
    """Elements for each rank. The remainder goes round with the parameter's position, to even out."""
    return tuple(elements // ranks + ((rank - position) % ranks < elements % ranks) for rank in range(ranks))


def is_per_element(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and key not in _PER_TENSOR_STATE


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


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        "With shard_update=True this optimizer holds only one replica's share of its state. "
        "Call strategy.state_dict(optimizer) on every rank to get all of it."
    )


class ShardedUpdate:
    def __init__(self, optimizer: Optimizer, team: Team) -> None:
        self._team = team
        self._assembling = False
        self._keep_own_share(optimizer)
        optimizer.register_load_state_dict_post_hook(self._keep_own_share)
        optimizer.register_state_dict_pre_hook(lambda _: None if self._assembling else _refuse())
        vars(optimizer)["__getstate__"] = _refuse  # pickles and deep copies

    def spans(self, optimizer: Optimizer) -> dict[Tensor, range]:
        """This replica's elements of each parameter, counted in logical (row-major) order."""
        rank, spans = self._team.rank, {}
        for position, parameter in enumerate(models.parameters_of(optimizer)):
            counts = shares(parameter.numel(), position, self._team.size)
            spans[parameter] = range(sum(counts[:rank]), sum(counts[: rank + 1]))
        return spans

    def _keep_own_share(self, optimizer: Optimizer) -> None:
        for parameter, span in self.spans(optimizer).items():
            state = optimizer.state.pop(parameter, None)
            if state and span:
                optimizer.state[parameter] = {
                    key: _cut(value, span).clone() if is_per_element(key, value) else value
                    for key, value in state.items()
                }

    @contextlib.contextmanager
    def _holding(self, optimizer: Optimizer, pieces: dict[Tensor, Tensor]) -> Iterator[None]:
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

    @eager
    def step(self, optimizer: Optimizer, step: Callable[[], Any]) -> None:
        pieces, flats, counts = {}, {}, []
        for position, (parameter, span) in enumerate(self.spans(optimizer).items()):
            if parameter.grad is None:
                continue
            flats[parameter] = flat = parameter.detach().reshape(-1)  # a copy, for channels_last
            counts.append(shares(len(flat), position, self._team.size))
            if span:
                pieces[parameter] = piece = flat[span.start : span.stop]
                piece.grad = _cut(parameter.grad, span)
        with self._holding(optimizer, pieces):
            step()
        signature = f"optimizer.step() on {len(flats)} parameters, {sum(map(sum, counts))} elements"
        self._team.meet(
            signature, b"", lambda _, routes: bulk.share_in_place(list(flats.values()), counts, routes)
        )
        for parameter, flat in flats.items():
            if flat.data_ptr() != parameter.data_ptr():
                parameter.detach().copy_(flat.view_as(parameter))
        torch.autograd.graph.increment_version(list(flats))

    def whole_state(self, optimizer: Optimizer) -> dict[str, Any]:
        self._assembling = True
        try:
            whole = optimizer.state_dict()
        finally:
            self._assembling = False
        mine, team = whole["state"], self._team
        outline = {
            position: {
                key: [is_per_element(key, value), None if is_per_element(key, value) else value]
                for key, value in state.items()
            }
            for position, state in mine.items()
        }
        outlines = team.gather_values(outline, "state_dict(optimizer)")
        whole["state"] = {}
        for position, parameter in enumerate(models.parameters_of(optimizer)):
            entries: dict[str, Any] = next(
                (outline[position] for outline in outlines if outline.get(position)), {}
            )
            for key, (per_element, value) in entries.items():
                if per_element:
                    piece = mine.get(position, {}).get(key, parameter.new_empty(0))
                    value = team.all_gather(piece.to_dense(), "state_dict")[0].view(parameter.shape)
                whole["state"].setdefault(position, {})[key] = value
        return whole
