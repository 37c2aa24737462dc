"""How much of the global loss is this replica's, and backward with that weight."""

import functools
import math
import numbers
from typing import Any

import torch
from torch import Tensor

from torchdist.collectives.communicator import Communicator
from torchdist.data import Slice
from torchdist.strategies.common.soundness import Soundness

Count = int | float | Tensor | None
Weight = float | Tensor  # a tensor only on a GPU, where reading it would stall the host


def check_loss(loss: object, reduction: str) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"backward takes the loss as a tensor, not {type(loss).__name__}. Leave out .item().")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"Unknown reduction {reduction!r}. Use 'mean' or 'sum'.")


def is_stand_in(part: Slice | None) -> bool:
    return part is not None and part.rows == 0


def _check_count(count: float, where: str = "") -> None:
    if not 0 <= count < math.inf:
        raise ValueError(f"count is the number of items in the mean, so it cannot be {count}{where}.")


def _check_counts(are_constant: list[bool], counts: Tensor) -> None:
    for rank, (count, is_constant) in enumerate(zip(counts.tolist(), are_constant, strict=True)):
        _check_count(count, f" on rank {rank}")
        if count and is_constant:
            raise RuntimeError(
                f"The loss on rank {rank} does not require a gradient, though its count is not 0, so nothing "
                "was learnt from it. Look for a stray detach() or torch.no_grad()."
            )


def share(
    count: Count,
    part: Slice | None,
    comm: Communicator,
    device: torch.device,
    soundness: Soundness,
    loss: Tensor | None = None,
) -> Weight:
    """This replica's fraction of all the items, for `backward` on that loss or else for `reduce`."""
    if count is None:
        if part is None or len(part.sizes) >= comm.size:
            return 1 / comm.size if part is None else part.share_among(comm.size)
        count = part.rows  # of a stream whose other readers' sizes are not known here
    if not (count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, numbers.Real)):
        raise TypeError(f"count must be one number, such as mask.sum(), not {count!r:.80}.")
    if comm.size == 1 and isinstance(count, Tensor) and count.device.type == "xla":
        return 1.0  # reading it would run the program so far
    mine: Weight = count.detach().reshape(()) if isinstance(count, Tensor) else count
    if not (isinstance(mine, Tensor) and mine.is_cuda and device.type == "cuda"):
        _check_count(mine := float(mine))
    if is_stand_in(part):
        mine = 0.0
    call, of_nothing = ("reduce", math.nan) if loss is None else ("backward", 0.0)
    is_constant = loss is not None and not loss.requires_grad
    counts, are_constant = comm.all_gather_number(mine, is_constant, device, f"{call}'s count")
    if not isinstance(counts, Tensor):
        return mine / sum(counts) if any(counts) else of_nothing
    soundness.check(counts, functools.partial(_check_counts, are_constant), spoils=loss is not None)
    return (counts[comm.rank] / counts.sum()).nan_to_num(of_nothing)


def run_backward(loss: Tensor, factor: Weight, options: dict[str, Any]) -> None:
    """`(factor * loss).backward(**options)`, without growing the graph."""
    seed = options.get("gradient")
    # Where a loss of several elements has no seed, torch explains what is wrong.
    if (type(factor) is float and factor == 1) or (seed is None and loss.numel() != 1):
        loss.backward(**options)
        return
    if seed is not None:
        seed = seed * factor
    elif isinstance(factor, Tensor):
        seed = factor.to(loss).expand_as(loss)
    else:
        seed = torch.full_like(loss, factor)
    loss.backward(**{**options, "gradient": seed})
