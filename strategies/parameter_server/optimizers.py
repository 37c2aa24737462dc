"""An optimizer as plain data, from which a server builds its own. No code travels."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from torchdist.parameters import parameters_of, takes_hooks
from torchdist.strategies.parameter_server.rpc import wire
from torchdist.trees import class_name, find_subclass
from torchdist.updater import has_usual_form, is_per_element

Group = dict[str, Any]

_ADDED_BY_WRAPPERS = {"step", "__getstate__", "_opt_called"}


@functools.cache
def _common_attributes() -> set[str]:
    return {*vars(Optimizer([torch.zeros(1, device="cpu")], {})), *_ADDED_BY_WRAPPERS}


def options_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def has_rows(key: str, value: Any, rows: int) -> bool:
    """Whether this entry of a parameter's state is cut as its rows are."""
    return is_per_element(key, value) and value.shape[:1] == (rows,)


def attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    common = _common_attributes()
    return {key: value for key, value in vars(optimizer).items() if key not in common}


def shared_state(state: dict[Any, Any]) -> dict[Any, Any]:
    """What some optimizers keep under a key that is no parameter."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def describe(optimizer: Optimizer) -> dict[str, Any]:
    return {
        "class": class_name(type(optimizer)),
        "defaults": optimizer.defaults,
        "attributes": attributes_of(optimizer),
        "dtype": torch.get_default_dtype(),  # decides that of step counts
    }


def why_unsendable(optimizer: Optimizer) -> str | None:
    if isinstance(optimizer, LBFGS):
        return "it evaluates the loss several times in a step"
    if not takes_hooks(optimizer):
        return "it wraps another optimizer"
    if callable(getattr(optimizer, "eval", None)):
        return "its eval() works out the weights from optimizer.state"
    if type(optimizer).state_dict is not Optimizer.state_dict and not has_usual_form(optimizer.state_dict()):
        return "its state_dict has a form of its own"
    found = wire.encoder()
    try:
        found.encode([describe(optimizer), list(map(options_of, optimizer.param_groups))], "")
    except TypeError as error:
        return (
            f"its {str(error).partition(', which')[0].rpartition('/')[2]}, and only plain values can be sent"
        )
    if {id(leaf) for leaf in found.tensors.values()} & set(map(id, parameters_of(optimizer))):
        return "it keeps parameters outside param_groups"
    return None


def build(description: dict[str, Any], groups: list[Group]) -> Optimizer:
    """As unpickling would, without the constructor, whose arguments are unknown."""
    kind = find_subclass(Optimizer, description["class"])
    if kind is None:
        raise ValueError(
            f"the optimizer class {description['class']:.200} is unknown. Servers run the script only as far "
            "as get_strategy(), so define or import the class before that call."
        )
    optimizer: Optimizer = object.__new__(kind)
    vars(optimizer).update(description["attributes"])
    # torch compares each new group with all the earlier ones, which takes minutes for thousands.
    at_once = 1 if kind.add_param_group is Optimizer.add_param_group else len(groups)
    Optimizer.__init__(optimizer, groups[:at_once], defaults := dict(description["defaults"]))
    optimizer.param_groups += [Optimizer([group], defaults).param_groups[0] for group in groups[at_once:]]
    return optimizer


def differs(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return not torch.equal(first, second)
    try:
        return bool(first != second)
    except (RuntimeError, ValueError):  # containers of tensors or arrays
        return True
