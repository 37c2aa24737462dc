"""How models and optimizers give up and take back their state. A strategy that spreads it subclasses this."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist.checkpoint.pieces import Region, Same, Spread, Stored
from torchdist.checkpoint.values import read_all
from torchdist.collectives.communicator import Communicator
from torchdist.embedding.shards import partial_shard_of, shard_of
from torchdist.embedding.tables import own_rows
from torchdist.parameters import parameters_of
from torchdist.variables import Variable

_PER_TENSOR_STATE = ("step", "mu_product", "eta", "mu")
_HOW_NOT_WHAT = ("fused", "foreach", "capturable")  # an optimizer's options that belong to the hardware


def is_per_element(key: str, value: Any) -> bool:
    """Whether this entry of an optimizer's state is cut as its parameter is."""
    return isinstance(value, Tensor | Stored) and key not in _PER_TENSOR_STATE


def whole_shape(parameter: Tensor) -> torch.Size:
    shard = shard_of(parameter)
    return parameter.shape if shard is None else torch.Size((shard.layout.rows, shard.width))


def table_rows(parameter: Tensor) -> Region | None:
    """This rank's rows, if it is a sharded table."""
    shard = partial_shard_of(parameter)
    return None if shard is None else Region(shard.layout.span(shard.store.rank), True)


class Keeper:
    """`team` is the ranks that save together."""

    writes = True  # False for a worker whose saves the chief makes
    rank_offset = 0  # of the team's first rank in the job

    def __init__(self, team: Communicator, device: torch.device) -> None:
        self.team, self.device = team, device
        self.before_closing: list[Callable[[], None]] = []

    def updates(self) -> tuple[Any, bool]:
        """Something that changes with each update, and whether gradients are waiting for the next."""
        return None, False

    def own_state(self) -> dict[str, Any]:
        return {}

    def load_own_state(self, state: dict[str, Any]) -> None:
        """What `own_state` gave, perhaps under another strategy."""

    def before_saving(self) -> None:
        """Bring what this process holds up to date."""

    def confirm(self, objects: list[Any]) -> None:
        """Raise if the values that these objects hold cannot be trusted."""

    def before_restoring(self) -> None:
        """At each `restore`, whether or not there is a checkpoint."""

    def restored(self) -> None:
        """Everything has been loaded, or there was nothing to load."""

    def load_variable(self, variable: Variable, value: Tensor) -> None:
        variable._cell.write(value.to(variable.device, variable.dtype))

    def _parameter(self, parameter: Tensor, value: Tensor) -> Same | Spread:
        rows = table_rows(parameter)
        return Same(value) if rows is None else Spread(whole_shape(parameter), value.dtype, [(rows, value)])

    def _read_parameter(self, parameter: Tensor, stored: Stored) -> Tensor:
        return stored.read(table_rows(parameter), into=parameter)

    def module_state(self, module: nn.Module) -> dict[str, Any]:
        with own_rows():
            state: dict[str, Any] = dict(module.state_dict(keep_vars=True))
        marked: dict[int, Same | Spread] = {}
        for name, value in state.items():
            if isinstance(value, nn.Parameter) and value.layout == torch.strided:
                if id(value) not in marked:
                    marked[id(value)] = self._parameter(value, value.detach())
                state[name] = marked[id(value)]
        return state

    def load_module(self, module: nn.Module, stored: dict[str, Any]) -> None:
        with own_rows():
            live = module.state_dict(keep_vars=True)
            state: Any = OrderedDict()
            state._metadata = getattr(live, "_metadata", None)
            for name, value in stored.items():
                own = live.get(name)
                is_weight = isinstance(own, nn.Parameter) and isinstance(value, Stored)
                state[name] = self._read_parameter(live[name], value) if is_weight else read_all(value)
            module.load_state_dict(state)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        state = dict(optimizer.state_dict())
        state["state"] = {
            position: {
                key: Same(value) if isinstance(value, Tensor) and not value.is_sparse else value
                for key, value in entries.items()
            }
            if isinstance(position, int)
            else entries  # state that belongs to no parameter
            for position, entries in state["state"].items()
        }
        return state

    def _regions(self, optimizer: Optimizer) -> dict[Tensor, Region]:
        """Of the parameters whose state this rank holds only in part."""
        return {each: rows for each in parameters_of(optimizer) if (rows := table_rows(each))}

    def load_optimizer(self, optimizer: Optimizer, stored: dict[str, Any]) -> None:
        parameters, regions = list(parameters_of(optimizer)), self._regions(optimizer)
        state: dict[Any, Any] = {}
        for position, entries in stored["state"].items():
            if not isinstance(position, int):
                state[position] = read_all(entries)
                continue
            parameter = parameters[position]
            live, region = optimizer.state.get(parameter, {}), regions.get(parameter)
            state[position] = {}
            for key, value in entries.items():
                if not is_per_element(key, value):
                    value = read_all(value)
                elif isinstance(value, Stored):
                    value = value.read(region, into=live[key] if isinstance(live.get(key), Tensor) else None)
                    if value.shape == parameter.shape and not parameter.is_contiguous():
                        # Fused kernels need the parameter's layout, as with channels_last.
                        value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                elif region is not None:  # a sparse one
                    flat = value.to_dense() if region.by_rows else value.to_dense().view(-1)
                    value = flat[region.span.start : region.span.stop : region.span.step].clone()
                state[position][key] = value
        optimizer.load_state_dict({**self.options(optimizer, stored), "state": state})

    def options(self, optimizer: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
        """All of an optimizer's stored state but that of its parameters."""
        options: dict[str, Any] = read_all({**stored, "state": {}})
        for saved, group in zip(options["param_groups"], optimizer.param_groups, strict=True):
            saved.update({key: group[key] for key in _HOW_NOT_WHAT if key in group})
        return options
