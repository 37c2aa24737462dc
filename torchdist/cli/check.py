"""`torchdist check`: tests that the ranks reach each other."""

import argparse
import statistics
import time
from typing import Any

import torch

from torchdist import context
from torchdist.cli import command
from torchdist.errors import CollectiveError
from torchdist.strategies.base import Strategy
from torchdist.strategies.factory import get_strategy
from torchdist.strategies.setup import Setup

_LARGE_BYTES = 16 << 20


def _seconds(strategy: Strategy, elements: int, repeats: int) -> float:
    ones, laps = torch.ones(elements, device=strategy.device), []
    for _ in range(repeats):
        start = time.perf_counter()
        total = strategy.group.all_reduce(ones)
        laps.append(time.perf_counter() - start)
        if not bool((total == strategy.world_size).all()):
            raise CollectiveError(f"rank {strategy.rank} got a wrong sum. Suspect its memory or the network.")
    return float(strategy.reduce(statistics.median(laps), "max"))


def add_to(commands: Any) -> None:
    command.add(commands, "check", _check)


def _check(args: argparse.Namespace) -> int:
    """Run on every rank, under any launcher: test that they reach each other, and time an all_reduce."""
    with get_strategy() as strategy:
        found = {
            "launcher": strategy.cluster.launcher,
            "strategy": strategy.name,
            "world_size": strategy.world_size,
            "hosts": len(set(context.part(Setup, strategy).mesh.hosts())),
            "device": strategy.device.type,
            "latency_us": round(_seconds(strategy, 1, 101) * 1e6),
            "bandwidth_mb_per_s": round(_LARGE_BYTES / _seconds(strategy, _LARGE_BYTES // 4, 7) / 1e6),
        }
        if strategy.is_chief:
            command.show(found, args.json)
    return 0
