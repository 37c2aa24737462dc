"""How much of the global loss is this replica's, and backward with that weight."""

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchdist.collectives.team import Team
from torchdist.data import Slice

Count = int | float | Tensor | None
Weight = float | Tensor  # a tensor only on a GPU, where reading it would stall the host

# On a GPU the host cannot know that a weight is 0, so only the loss's last operations are guarded.
_GUARDED_ON_GPU = 24


def check_loss(loss: object, reduction: str) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"backward takes the loss as a tensor, not {type(loss).__name__}. Leave out .item().")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"Unknown reduction {reduction!r}. Use 'mean' or 'sum'.")


def is_stand_in(part: Slice | None) -> bool:
    return part is not None and part.rows == 0


def share(
    count: Count, part: Slice | None, team: Team, device: torch.device, call: str, of_nothing: float
) -> Weight:
    """This replica's fraction of all the items. Where no replica has any, it is `of_nothing`."""
    if count is None:
        if part is None or len(part.sizes) >= team.size:
            return 1 / team.size if part is None else part.share_among(team.size)
        count = part.rows  # of a stream whose other readers' sizes are not known here
    if not (count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, numbers.Real)):
        raise TypeError(f"count must be one number, such as mask.sum(), not {count!r:.80}.")
    if not isinstance(count, Tensor) or count.is_cpu:
        number = float(count.detach() if isinstance(count, Tensor) else count)
        if not 0 <= number < math.inf:
            raise ValueError(f"count is the number of items in the mean, so it cannot be {number}.")
        mine = torch.full((), number, dtype=torch.float64, device=device)
    else:
        mine = count.detach().to(device, torch.float64).reshape(())
    if is_stand_in(part):
        mine = torch.zeros_like(mine)
    total = team.all_reduce(mine, "sum", f"{call}'s count")
    fraction = (mine / total).nan_to_num(of_nothing)
    return float(fraction) if fraction.is_cpu else fraction


def nodes(loss: Tensor) -> Iterator[Node]:
    """The loss's graph, nearest first."""
    found = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(found)
    for node in found:
        yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)


@contextlib.contextmanager
def guarding_weightless(loss: Tensor, weight: Weight) -> Iterator[None]:
    """A mean over no items has NaN gradients even at weight 0: stop them where they arise.

    Zeroing the replica's gradients afterwards would be wrong. Its rows may still matter through batch
    norm or `gather`, which would also have spread the NaN to the other replicas.
    """
    weightless = weight == 0

    def clean(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse:
            return gradient
        if isinstance(weightless, Tensor):
            return torch.where(weightless.to(gradient.device), gradient.nan_to_num(0.0, 0.0, 0.0), gradient)
        return gradient.nan_to_num(0.0, 0.0, 0.0)

    guarded = list(nodes(loss)) if weightless is True else []
    if isinstance(weightless, Tensor):
        guarded = [node for _, node in zip(range(_GUARDED_ON_GPU), nodes(loss), strict=False)]
    hooks = [node.register_hook(lambda gradients, _: tuple(map(clean, gradients))) for node in guarded]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def run_backward(loss: Tensor, factor: Weight, options: dict[str, Any]) -> None:
    """`(factor * loss).backward(**options)`, without growing the graph."""
    seed = options.get("gradient")
    if seed is None and loss.numel() != 1:  # torch explains what is wrong
        loss.backward(**options)
        return
    if seed is not None:
        seed = seed * factor
    elif isinstance(factor, Tensor):
        seed = factor.to(loss).expand_as(loss)
    else:
        seed = torch.full_like(loss, factor)
    loss.backward(**{**options, "gradient": seed})
