"""`torchdist memory`: reads an allocator snapshot."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

from torchdist.cli import command
from torchdist.memory import snapshots


def add_to(commands: Any) -> None:
    command.add(commands, "memory", _memory).add_argument("snapshot")


def _memory(args: argparse.Namespace) -> int:
    """Say whether an allocator snapshot shows fragmentation or real exhaustion, and draw its segments."""
    devices = snapshots.read(Path(args.snapshot))
    if args.json:
        print(json.dumps({"devices": [device.facts() for device in devices]}))
        return 0
    width = min(max(shutil.get_terminal_size().columns - 26, 20), 100)
    for device in devices:
        print(
            f"cuda:{device.number}",
            device.heap.report(),
            "",
            *device.draw(width),
            "",
            device.explain(),
            sep="\n",
        )
    if not devices:
        print("The snapshot has no segments: nothing had been allocated on a GPU.")
    return 0
