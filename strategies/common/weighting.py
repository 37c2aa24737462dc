"""How much of the global loss is this replica's, and backward with that weight."""

import math
import numbers
import struct
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchdist.collectives.matching import Payload
from torchdist.collectives.team import Team
from torchdist.collectives.transports.routes import Routes
from torchdist.data import Slice
from torchdist.strategies.common.soundness import Soundness

Count = int | float | Tensor | None
Weight = float | Tensor  # a tensor only on a GPU, where reading it would stall the host

_NUMBER = struct.Struct("<d")


def check_loss(loss: object, reduction: str) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"backward takes the loss as a tensor, not {type(loss).__name__}. Leave out .item().")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"Unknown reduction {reduction!r}. Use 'mean' or 'sum'.")


def is_stand_in(part: Slice | None) -> bool:
    return part is not None and part.rows == 0


def refuse_constant_loss(weight: Tensor) -> None:
    if weight != 0:
        raise RuntimeError(
            "The loss does not require a gradient, though its count is not 0, so nothing was learnt from it. "
            "Look for a stray detach() or torch.no_grad()."
        )


def _check_count(count: Any) -> None:
    if not 0 <= float(count) < math.inf:
        raise ValueError(f"count is the number of items in the mean, so it cannot be {float(count)}.")


def share(
    count: Count,
    part: Slice | None,
    team: Team,
    device: torch.device,
    call: str,
    of_nothing: float,
    soundness: Soundness,
) -> Weight:
    """This replica's fraction of all the items. Where no replica has any, it is `of_nothing`."""
    if count is None:
        if part is None or len(part.sizes) >= team.size:
            return 1 / team.size if part is None else part.share_among(team.size)
        count = part.rows  # of a stream whose other readers' sizes are not known here
    if not (count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, numbers.Real)):
        raise TypeError(f"count must be one number, such as mask.sum(), not {count!r:.80}.")
    mine: Weight
    if isinstance(count, Tensor) and count.is_cuda:
        soundness.check(count, _check_count)
        mine = count.detach().to(device, torch.float64).reshape(())
        mine = float(mine) if mine.is_cpu else mine
    else:
        _check_count(mine := float(count.detach() if isinstance(count, Tensor) else count))
    if is_stand_in(part):
        mine = 0.0

    def divide(payloads: list[Payload], routes: Routes) -> Weight:
        """The GPUs are involved only if some replica's count is on one."""
        if all(payloads):
            everyones = sum(_NUMBER.unpack(payload)[0] for payload in payloads)
            return mine / everyones if everyones else of_nothing
        own = mine if isinstance(mine, Tensor) else torch.full((), mine, dtype=torch.float64, device=device)
        total = torch.empty_like(own)
        routes.to(device).all_reduce(own.view(1), total.view(1), "sum")
        return (own / total).nan_to_num(of_nothing)

    return team.meet(f"{call}'s count", b"" if isinstance(mine, Tensor) else _NUMBER.pack(mine), divide)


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
