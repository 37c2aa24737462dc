"""Splits a step in two: torch's own optimizer for ordinary parameters, and a row kernel for tables."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchdist.eager import eager
from torchdist.embedding import kernels
from torchdist.embedding.gradients import RowGradient
from torchdist.embedding.kernels.reference import Rule, SparseRows, UpdateArgs
from torchdist.embedding.shards import shard_of

Group = dict[str, Any]
State = dict[str, Any]


def step_function(kind: type[Optimizer]) -> Any:
    """Without the wrapper that torch puts on each class when it is first used."""
    step = kind.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__  # type: ignore[attr-defined]
    return step


def _terms_of(gradient: Tensor) -> SparseRows:
    if isinstance(gradient, RowGradient):
        return gradient.terms()
    # From before this optimizer was made, or assigned by the loop.
    sparse = (gradient if gradient.is_sparse else gradient.to_sparse(1)).coalesce()
    rows = sparse.indices()[0].contiguous()
    return SparseRows.of(rows, sparse.values().contiguous())


def table_state(
    optimizer: Optimizer, table: Tensor, key: str, shape: torch.Size, value: float = 0.0
) -> Tensor:
    """At least float32, since a sum of squares stalls in fewer bits."""
    state, dtype = optimizer.state[table], torch.promote_types(table.dtype, torch.float32)
    if state.get(key) is None:
        state[key] = torch.full(shape, value, dtype=dtype, device=table.device)
    if state[key].shape != shape:
        raise ValueError(
            f"The optimizer's {key} has shape {list(state[key].shape)} where this rank's shard needs "
            f"{list(shape)}. Load a state from strategy.state_dict(optimizer), after strategy.prepare."
        )
    tensor: Tensor = state[key].to_dense().to(dtype).contiguous()
    state[key] = tensor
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

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def keep_precision(_: Optimizer) -> None:
            """torch has just rounded the state to each parameter's dtype."""
            for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
                for number, table in zip(saved["params"], group["params"], strict=True):
                    if shard_of(table) and table.element_size() < 4:
                        for key, value in state_dict["state"].get(number, {}).items():
                            if isinstance(value, Tensor) and value.dim():
                                self.state[table][key] = value.to(table.device, copy=True)

        with self.register_load_state_dict_post_hook(keep_precision, prepend=True):
            # SparseAdam's groups, say, lack some of the options.
            groups = [{**self.defaults, **group} for group in state_dict["param_groups"]]
            super().load_state_dict({**state_dict, "param_groups": groups})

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
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is not None and (shard := shard_of(table)):
                    shard.check_shape(table)
                    rule, step, states = self._plan(group, table)
                    step = step._replace(factor=-1.0) if group["maximize"] else step
                    if table.device.type == "xla":
                        used = (table.grad != 0).any(1)
                        used, shard.uses = used if shard.uses is None else used | (shard.uses > 0), None
                        with torch.no_grad():
                            kernels.reference.update_where(used, rule, step, table.grad, table, states)
                    elif len((terms := _terms_of(table.grad)).ids):
                        kernels.for_tensor(table).update(rule, step, terms, table.detach(), states)
                        torch.autograd.graph.increment_version(table)
