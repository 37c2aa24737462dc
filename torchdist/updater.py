"""Who applies an optimizer's updates, and so who holds its state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchdist.parameters import parameters_of
from torchdist.raw import is_dtensor
from torchdist.regions import Stored
from torchdist.sharding import Placed, Sharding, sharding_of
from torchdist.values import read_all

State = dict[str, Any]

_PER_TENSOR_STATE = ("step", "mu_product")
_ASGD_SCALARS = ("eta", "mu")  # other optimizers give these names to their moments
_HARDWARE_OPTIONS = ("fused", "foreach", "capturable")  # a checkpoint does not bring these along


def is_per_element(key: str, value: Any) -> bool:
    """Whether this entry of an optimizer's state is cut as its parameter is."""
    is_tensor = isinstance(value, Tensor | Stored) and key not in _PER_TENSOR_STATE
    return is_tensor and (key not in _ASGD_SCALARS or len(value.shape) > 0)


def has_usual_form(state: Any) -> bool:
    """Whether an optimizer's `state_dict` is laid out as torch's are. Any other is saved as it comes."""
    if not (isinstance(state, dict) and isinstance(state.get("state"), dict) and "param_groups" in state):
        return False
    held = sum(len(group.get("params", ())) for group in state["param_groups"])
    return all(
        isinstance(each, dict) and key < held for key, each in state["state"].items() if isinstance(key, int)
    )


def as_replicated(entries: State) -> State:
    """One parameter's state, with its dense tensors marked as the same on every rank."""
    return {
        key: Placed(value) if isinstance(value, Tensor) and not value.is_sparse else value
        for key, value in entries.items()
    }


def gathered(state: State) -> State:
    """What `Updater.state` gave, changed in place to hold whole tensors."""
    for position, entries in state["state"].items():
        for key, value in entries.items() if isinstance(position, int) else ():
            if isinstance(value, Placed):
                entries[key] = value.sharding.full(value.tensor)
    return state


def in_key_order(optimizer: Optimizer, state: State) -> State:
    """A whole state, with the rows of growing tables sorted by key, as on any number of ranks."""
    for position, parameter in enumerate(parameters_of(optimizer)):
        if sharding_of(parameter).is_keyed and (entries := state["state"].get(position)):
            order = entries["keys"].argsort()
            state["state"][position] = {
                key: value.to(parameter.device)[order.to(parameter.device)]
                if is_per_element(key, value)
                else value
                for key, value in entries.items()
            }
    return state


def stored_options(optimizer: Optimizer, stored: State) -> State:
    """All of an optimizer's stored state but that of its parameters."""
    options: State = read_all({**stored, "state": {}})
    for saved, group in zip(options["param_groups"], optimizer.param_groups, strict=True):
        saved.update({key: group[key] for key in _HARDWARE_OPTIONS if key in group})
    return options


class Updater:
    """Runs one optimizer's updates. In this base class every rank runs all of them, and has all the state.

    The methods take the optimizer, because an updater that held it would keep it from being freed.
    """

    takes_closure = True  # False: a closure is called once, before `apply`
    needs_global_gradients = True  # False: `apply` sums the replicas' gradients itself

    def apply(self, optimizer: Optimizer, step: Callable[[], Any], overflow: Tensor | None) -> Any:
        """Update the weights. `step` is the optimizer's own, which already skips an `overflow` of fp16."""
        return step()

    def owns_state(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer's own state is cut, padded or elsewhere, and so useless without this."""
        return False

    def state_shardings(self, optimizer: Optimizer) -> dict[Tensor, Sharding]:
        """How each parameter's state is spread."""
        return {parameter: sharding_of(parameter) for parameter in parameters_of(optimizer)}

    def state(self, optimizer: Optimizer) -> State:
        """Its `state_dict`, with each tensor `Placed`. All ranks call it, and get the same keys."""
        if not has_usual_form(state := optimizer.state_dict()):
            return state
        state = dict(state)
        state["state"] = {
            position: as_replicated(entries) if isinstance(position, int) else entries
            for position, entries in state["state"].items()
        }
        return state

    def full_state(self, optimizer: Optimizer) -> State:
        """Its `state_dict` as one process would have it."""
        return optimizer.state_dict()

    def load(self, optimizer: Optimizer, stored: State) -> None:
        """Take this rank's part of a checkpoint's state."""
        if not has_usual_form(stored):
            optimizer.load_state_dict(read_all(stored, optimizer.state_dict()))
            return
        parameters, shardings = list(parameters_of(optimizer)), self.state_shardings(optimizer)
        state: dict[Any, Any] = {}
        for position, entries in stored["state"].items():
            if not isinstance(position, int):  # state that belongs to no parameter
                state[position] = read_all(entries)
                continue
            parameter = parameters[position]
            if shardings[parameter].is_keyed:
                state[position] = read_all(shardings[parameter].own_rows(entries))
                continue
            live, region = optimizer.state.get(parameter, {}), shardings[parameter].region
            state[position] = {}
            for key, value in entries.items():
                if not is_per_element(key, value):
                    value = read_all(value)
                elif isinstance(value, Stored):
                    value = value.read(
                        None if is_dtensor(parameter) and not value.shape else region,
                        into=live[key] if isinstance(live.get(key), Tensor) else None,
                    )
                    if value.shape == parameter.shape and not parameter.is_contiguous():
                        # Fused kernels need the parameter's layout, as with channels_last.
                        value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                elif region is not None:  # a sparse one
                    value = region.cut(value.to_dense()).clone()
                state[position][key] = value
        optimizer.load_state_dict({**stored_options(optimizer, stored), "state": state})
