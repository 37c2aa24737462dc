"""`torchdist env`: shows what the launcher's variables say."""

import argparse
import dataclasses
from typing import Any

from torchdist.cli import command
from torchdist.strategies import factory


def add_to(commands: Any) -> None:
    command.add(commands, "env", _env)


def _env(args: argparse.Namespace) -> int:
    """Say which launcher was detected and why, without connecting to anything."""
    command.show(dataclasses.asdict(factory.describe_cluster({})), args.json)
    return 0
