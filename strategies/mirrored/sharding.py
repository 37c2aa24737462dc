"""An optimizer whose state is spread over the replicas: that of tables, and with `shard_update` all of it.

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

from torchdist.collectives import bulk
from torchdist.collectives.team import Team
from torchdist.eager import eager
from torchdist.embedding.shards import partial_shard_of
from torchdist.optim.base import RowOptimizer, step_function
from torchdist.strategies.common import models

# Each element's update depends on that element alone, so these can be cut anywhere.
_ELEMENTWISE = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam,
    optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop, RowOptimizer,
)  # fmt: skip
_PER_TENSOR_STATE = ("step", "mu_product", "eta", "mu")


def check_shardable(optimizer: Optimizer) -> None:
    if step_function(type(optimizer)) not in map(step_function, _ELEMENTWISE):
        raise ValueError(
            f"shard_update=True cannot shard {type(optimizer).__name__}: its update may need whole tensors. "
            "Pass shard_update=False, or use one of: "
            f"{', '.join(kind.__name__ for kind in _ELEMENTWISE[:-1])}, or td.optim's."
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


class ShardedState:
    def __init__(self, optimizer: Optimizer, team: Team) -> None:
        self._team = team
        self._assembling = self.cuts_everything = False
        self._keep_own_share(optimizer)
        optimizer.register_load_state_dict_post_hook(self._keep_own_share)
        optimizer.register_state_dict_pre_hook(self._refuse_if_partial)
        plain_state = optimizer.__getstate__

        def pickled_state() -> dict[str, Any]:
            self._refuse_if_partial(optimizer)
            return plain_state()

        vars(optimizer)["__getstate__"] = pickled_state

    def shard_update(self, optimizer: Optimizer) -> None:
        if not self.cuts_everything:
            self.cuts_everything = True
            self._keep_own_share(optimizer)

    def _is_partial(self, optimizer: Optimizer) -> bool:
        return self.cuts_everything or any(map(partial_shard_of, models.parameters_of(optimizer)))

    def _refuse_if_partial(self, optimizer: Optimizer) -> None:
        if self._is_partial(optimizer) and not self._assembling:
            raise RuntimeError(
                "With shard_update=True or sharded tables, this optimizer holds only one replica's share "
                "of its state. Call strategy.state_dict(optimizer) on every rank to get all of it."
            )

    def spans(self, optimizer: Optimizer) -> dict[Tensor, range]:
        """This replica's elements of each parameter but the tables, counted in logical (row-major) order."""
        rank, spans = self._team.rank, {}
        for position, parameter in enumerate(models.parameters_of(optimizer) if self.cuts_everything else ()):
            if not partial_shard_of(parameter):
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
        for parameter, state in optimizer.state.items():
            if isinstance(parameter, Tensor) and (shard := partial_shard_of(parameter)):
                for key, value in state.items():
                    if (
                        is_per_element(key, value)
                        and value.dim()
                        and len(value) == shard.layout.rows != len(parameter)
                    ):
                        state[key] = shard.layout.cut(value.to_dense(), self._team.rank).clone()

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
        pieces, flats, counts, spans = {}, {}, [], self.spans(optimizer)
        for position, parameter in enumerate(models.parameters_of(optimizer)):
            if parameter.grad is None:
                continue
            if (span := spans.get(parameter)) is None:
                pieces[parameter] = parameter  # a table's shard is this replica's already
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
        if not self._is_partial(optimizer):
            return whole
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
                own = mine.get(position, {}).get(key)
                if per_element and (shard := partial_shard_of(parameter)):
                    value = shard.store.gather(own.to_dense(), shard.layout)
                elif per_element and self.cuts_everything:
                    piece = parameter.new_empty(0) if own is None else own.to_dense()
                    value = team.all_gather(piece, "state_dict")[0].view(parameter.shape)
                elif own is not None:
                    value = own
                whole["state"].setdefault(position, {})[key] = value
        return whole
