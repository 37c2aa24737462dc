"""The `torchdist` command. Each module here adds one subcommand."""

import argparse
import sys
from collections.abc import Sequence

import torch

import torchdist
from torchdist.cli import check, checkpoints, env, memory, run, verify
from torchdist.errors import CheckpointError, CollectiveError
from torchdist.status import command as status

_MODULES = (run, status, verify, env, check, checkpoints, memory)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="torchdist", description="Start a distributed job, or look into one."
    )
    parser.add_argument(
        "--version", action="version", version=f"torchdist {torchdist.__version__}, torch {torch.__version__}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for module in _MODULES:
        module.add_to(commands)
    args = parser.parse_args(arguments)
    try:
        code: int = args.perform(args)
    except (ValueError, OSError, ImportError, CollectiveError, CheckpointError) as error:
        print(f"torchdist {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return code
