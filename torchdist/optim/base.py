"""Splits a step in two: torch's own optimizer for ordinary parameters, and a row kernel for tables."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchdist.eager import eager
from torchdist.embedding import kernels
from torchdist.embedding.allocation import prefer_huge_pages, resized
from torchdist.embedding.gradients import RowGradient
from torchdist.embedding.growing.admission import Learner, admit, naming_if_full
from torchdist.embedding.growing.rows import KEYS, by_row
from torchdist.embedding.kernels.forms import Rule, Terms, Update, UpdateArgs
from torchdist.embedding.shards import Shard, shard_of, table_shard
from torchdist.parameters import parameters_of

Group = dict[str, Any]
State = dict[str, Any]


def step_function(kind: type[Optimizer]) -> Any:
    """Without the wrapper that torch puts on each class when it is first used."""
    step = kind.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__  # type: ignore[attr-defined]
    return step


def _terms_of(gradient: Tensor) -> list[Terms]:
    if isinstance(gradient, RowGradient):
        return gradient.parts
    # From before this optimizer was made, or assigned by the loop.
    sparse = (gradient if gradient.is_sparse else gradient.to_sparse(1)).coalesce()
    return [Terms.of(sparse.indices()[0].contiguous(), sparse.values().contiguous())]


def _new_state(table: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if (keyed := table_shard(table).keyed) is None:
        return prefer_huge_pages(table.new_empty(shape, dtype=dtype))
    with naming_if_full(keyed):
        return resized(table.new_empty(0, *shape[1:], dtype=dtype), shape[0])


def table_state(
    optimizer: Optimizer, table: Tensor, key: str, shape: torch.Size, value: float = 0.0
) -> Tensor:
    """At least float32, since a sum of squares stalls in fewer bits."""
    state, dtype = optimizer.state[table], torch.promote_types(table.dtype, torch.float32)
    if state.get(key) is None:
        state[key] = _new_state(table, shape, dtype).fill_(value)
    if state[key].shape != shape:
        raise ValueError(
            f"The optimizer's {key} has shape {list(state[key].shape)} where this rank's shard needs "
            f"{list(shape)}. Load a state from strategy.state_dict(optimizer), after strategy.prepare."
        )
    tensor: Tensor = state[key]
    if (
        tensor.is_sparse
        or tensor.dtype != dtype
        or tensor.device != table.device
        or not tensor.is_contiguous()
    ):
        tensor = state[key] = tensor.to_dense().to(table.device, dtype).contiguous()
    return tensor


def count_step(optimizer: Optimizer, table: Tensor) -> float:
    state = optimizer.state[table]
    state["step"] = torch.tensor(float(state.get("step", 0)) + 1, dtype=torch.float64, device="cpu")
    return float(state["step"])


class RowOptimizer(Optimizer):
    """The base of td.optim: a torch optimizer that updates only the used rows of sharded tables."""

    _dense: ClassVar[type[Optimizer]]
    _not_for_tables: ClassVar[tuple[str, ...]] = ("differentiable",)

    def _plan(self, group: Group, table: Tensor) -> tuple[Rule, UpdateArgs, list[Tensor]]:
        """How to update this table now, and its state."""
        raise NotImplementedError

    def _first_state(self, group: Group) -> float:
        """What a new row's state starts as."""
        return 0.0

    def _follow_growing_tables(self) -> None:
        for group in self.param_groups:
            for shard in map(shard_of, group["params"]):
                if shard is not None and shard.keyed is not None:
                    shard.keyed.add_optimizer(self, self._first_state(group))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_growing_tables()

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        shards = [shard for parameter in group["params"] if (shard := shard_of(parameter))]
        if shards and (refused := [option for option in self._not_for_tables if group.get(option)]):
            self.param_groups.pop()
            raise ValueError(
                f"td.optim has no {refused[0]} for tables. Put them in a parameter group without it."
            )
        for shard in shards:
            shard.updater = weakref.ref(self)
        self._follow_growing_tables()

    def state_dict(self) -> dict[str, Any]:
        whole = super().state_dict()
        for position, table in enumerate(parameters_of(self)):
            if (shard := shard_of(table)) and shard.keyed is not None and whole["state"].get(position):
                whole["state"][position] = {KEYS: shard.keyed.admitted.keys, **whole["state"][position]}
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states, exact = dict(state_dict["state"]), {}
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=False):
            for number, table in zip(saved["params"], group["params"], strict=False):
                shard = shard_of(table)
                if shard and states.get(number) and (shard.is_keyed or table.element_size() < 4):
                    entries = shard.own_rows(states[number]) if shard.is_keyed else states[number]
                    exact[table] = {
                        key: entries[key] for key in entries if key == KEYS or key in by_row(entries)
                    }
                    states[number] = {key: entries[key] for key in entries if key not in exact[table]}

        def keep_dtypes(_: Optimizer) -> None:
            """torch would round keys, and the state of a table of 16 bits, to the table's dtype."""
            for table, entries in exact.items():
                self.state[table].update(
                    {key: each.to(table.device, copy=True) for key, each in entries.items()}
                )

        with self.register_load_state_dict_post_hook(keep_dtypes, prepend=True):
            # SparseAdam's groups, say, lack some of the options.
            groups = [{**self.defaults, **group} for group in state_dict["param_groups"]]
            super().load_state_dict({**state_dict, "state": states, "param_groups": groups})

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        everything = [group["params"] for group in self.param_groups]
        try:
            for group in self.param_groups:
                group["params"] = [parameter for parameter in group["params"] if not shard_of(parameter)]
            self._step_dense()
        finally:
            for group, parameters in zip(self.param_groups, everything, strict=True):
                group["params"] = parameters
        if not getattr(self, "found_inf", False):  # an overflow that a fused optimizer is told of
            self._step_tables()
        return loss

    def _step_dense(self) -> None:
        step_function(self._dense)(self)

    def _step_tables(self) -> None:
        tables = [
            (group, table, shard)
            for group in self.param_groups
            for table in group["params"]
            if table.grad is not None and (shard := shard_of(table))
        ]
        for group, table, shard in tables:
            shard.check_shape(table)
            if shard.keyed is not None:
                shard.keyed.add_optimizer(self, self._first_state(group))
        growing = [(shard, table) for _, table, shard in tables if shard.is_keyed]
        admitted, updates = _admit(growing), dict[Any, list[Update]]()
        for group, table, shard in tables:
            assert table.grad is not None
            rule, step, states = self._plan(group, table)
            step = step._replace(factor=-1.0) if group["maximize"] else step
            if table.is_xla:
                used = (table.grad != 0).any(1)
                used, shard.uses = used if shard.uses is None else used | (shard.uses > 0), None
                with torch.no_grad():
                    kernels.reference.update_where(used, rule, step, table.grad, table, states)
            elif terms := admitted[table] if shard.is_keyed else _terms_of(table.grad):
                update = Update(rule, step, terms, table.detach(), states)
                if shard.keyed is not None:
                    update = update._replace(uses=shard.keyed.admitted.uses, stamp=shard.keyed.history.clock)
                elif shard.padding_row is not None:
                    update = update._replace(padding=shard.padding_row)
                updates.setdefault(kernels.for_tensor(table), []).append(update)
        for module, alike in updates.items():
            module.update(alike)
            torch.autograd.graph.increment_version([each.weight for each in alike])
        for store in dict.fromkeys(shard.store for shard, _ in growing):
            store.key_store().after_update([each for each in growing if each[0].store is store])


def _admit(tables: list[tuple[Shard, Tensor]]) -> dict[Tensor, list[Terms]]:
    """Give rows to the keys that are due. Returns each table's gradient, with rows in place of keys."""
    alike: dict[Any, list[Learner]] = {}
    for shard, table in tables:
        if not isinstance(table.grad, RowGradient):
            raise RuntimeError(
                f"{shard.keys.name} has no dense gradient, so its .grad can only be set to None."
            )
        shard.keys.history.tick(shard.store.step_now(shard.keys), shard.store.may_lag)
        shard.keys.order_states(table)
        alike.setdefault((table.dtype, table.device), []).append(Learner(table, shard.keys, table.grad.parts))
    return {
        learner.weight: terms
        for learners in alike.values()
        for learner, terms in zip(learners, admit(learners), strict=True)
    }
