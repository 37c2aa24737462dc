"""Each takes the arguments of its namesake in torch.optim, and is that optimizer for ordinary parameters."""

import math
from typing import Any

import torch
from torch import Tensor

from torchdist.embedding.kernels.forms import Rule, UpdateArgs
from torchdist.optim.base import Group, RowOptimizer, count_step, table_state


class SGD(RowOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, whose momentum and weight decay act only on the used rows of a table.

        optimizer = td.optim.SGD(model.parameters(), lr=0.1)

    Raises ValueError for `dampening` on a table.
    """

    _dense = torch.optim.SGD
    _not_for_tables = ("differentiable", "dampening")

    def _plan(self, group: Group, table: Tensor) -> tuple[Rule, UpdateArgs, list[Tensor]]:
        step = UpdateArgs(float(group["lr"]), decay=float(group["weight_decay"]), first=group["momentum"])
        if not group["momentum"]:
            return Rule.SGD, step, []
        return (
            Rule.NESTEROV if group["nesterov"] else Rule.MOMENTUM,
            step,
            [table_state(self, table, "momentum_buffer", table.shape)],
        )


class Adagrad(RowOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, whose weight decay acts only on the used rows of a table."""

    _dense = torch.optim.Adagrad
    _rule = Rule.ADAGRAD

    def __init__(self, params: Any, *args: Any, **options: Any) -> None:
        # torch's constructor would fill a state of each table's size, so it only checks the arguments.
        defaults = torch.optim.Adagrad([torch.zeros(1, device="cpu")], *args, **options).defaults
        torch.optim.Optimizer.__init__(self, params, defaults)

    def _first_state(self, group: Group) -> float:
        return float(group["initial_accumulator_value"])

    def _step_dense(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and not self.state[parameter]:
                    start = group["initial_accumulator_value"] * (1 + 1j if parameter.is_complex() else 1)
                    step = torch.zeros(
                        (), dtype=torch.float32, device=parameter.device if group["fused"] else "cpu"
                    )
                    self.state[parameter].update(step=step, sum=torch.full_like(parameter, start))
        super()._step_dense()

    def _plan(self, group: Group, table: Tensor) -> tuple[Rule, UpdateArgs, list[Tensor]]:
        shape = table.shape[:1] if self._rule == Rule.ROWWISE_ADAGRAD else table.shape
        squares = table_state(self, table, "sum", shape, self._first_state(group))
        rate = float(group["lr"]) / (1 + (count_step(self, table) - 1) * group["lr_decay"])
        return self._rule, UpdateArgs(rate, decay=group["weight_decay"], eps=group["eps"]), [squares]


class RowwiseAdagrad(Adagrad):
    """Adagrad that keeps one number for each row of a table: the sum of its gradients' mean squares."""

    _rule = Rule.ROWWISE_ADAGRAD


class Adam(RowOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, which on tables is `SparseAdam`: the moments of unused rows stand still."""

    _dense = torch.optim.Adam
    _not_for_tables = ("differentiable", "amsgrad")

    def _plan(self, group: Group, table: Tensor) -> tuple[Rule, UpdateArgs, list[Tensor]]:
        moments = [table_state(self, table, key, table.shape) for key in ("exp_avg", "exp_avg_sq")]
        rate, decay, count = float(group["lr"]), group["weight_decay"], count_step(self, table)
        beta1, beta2 = map(float, group["betas"])
        step = UpdateArgs(
            rate * math.sqrt(1 - beta2**count) / (1 - beta1**count),
            eps=group["eps"],
            first=1 - beta1,
            second=1 - beta2,
        )
        step = (
            step._replace(shrink=1 - rate * decay)
            if group["decoupled_weight_decay"]
            else step._replace(decay=decay)
        )
        return Rule.ADAM, step, moments
