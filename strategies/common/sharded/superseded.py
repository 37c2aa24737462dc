"""Sharding puts a new object in each parameter's place. What was made before, such as an optimizer, follows.

Otherwise it would train, clip or average tensors that the model no longer uses, and say nothing.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree

_SUCCESSOR = "_torchdist_successor"


class Superseded(nn.Parameter):
    """A parameter from before the sharding. Whatever is done with it is done with the sharded one."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _pytree.tree_map_only(Superseded, current, (args, kwargs or {}))
        return function(*args, **kwargs)


def supersede(old: Tensor, new: Tensor) -> None:
    """It also frees the old one's memory."""
    for name, value in vars(old).items():
        if not name.startswith("_torchdist"):  # such as where its values are
            vars(new).setdefault(name, value)
    old.grad = None
    if hasattr(old, "_local_tensor"):  # a DTensor has slots, so no other class can take it over
        old._local_tensor.data = old._local_tensor.new_empty(0)
    else:
        old.data, old.__class__ = old.new_empty(0), Superseded
    vars(old)[_SUCCESSOR] = new


def current(parameter: Tensor) -> Tensor:
    found: Tensor = vars(parameter).get(_SUCCESSOR, parameter)
    return found


def repoint(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if (new := current(old)) is not old:
                group["params"][place] = new
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)


def refuse_in(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if current(parameter) is not parameter:
            raise ValueError(
                f"{name} is shared with a model whose weights are sharded. Prepare the two as one, in an "
                "nn.ModuleDict."
            )
