"""Looking into the user's models and optimizers."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim import Optimizer


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, which has no public accessor."""
    inner: nn.Module = getattr(model, "_orig_mod", model)
    return inner


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def takes_hooks(optimizer: Optimizer) -> bool:
    """False of a wrapper, such as Lookahead, that derives from Optimizer but never runs its constructor."""
    return hasattr(optimizer, "_optimizer_state_dict_pre_hooks")


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether that buffer of its own is in its `state_dict`. torch has no public accessor."""
    return buffer not in module._non_persistent_buffers_set
