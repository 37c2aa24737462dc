"""`torchdist run`: starts a job on this host."""

import argparse
import sys
from pathlib import Path
from typing import Any

from torchdist.cli import command
from torchdist.cli.supervisor import Supervisor
from torchdist.strategies.launching.processes import MAX_PROCESSES


def add_to(commands: Any) -> None:
    add = command.add(commands, "run", _run, has_facts=False).add_argument
    add(
        "-n",
        "--replicas",
        type=command.whole(1, MAX_PROCESSES),
        default=1,
        help="training processes (default: 1)",
    )
    add("--ps", type=command.whole(0, MAX_PROCESSES), default=0, help="parameter servers, besides those")
    add(
        "--max-restarts",
        type=command.whole(0, 10**6),
        metavar="K",
        help="restarts after failures (default: none of the whole job, and 3 of single tasks with --ps)",
    )
    add(
        "--grace",
        type=command.whole(0, 86400),
        default=30,
        help="seconds from SIGTERM to SIGKILL (default: 30)",
    )
    add("-m", dest="module", action="store_true", help="the script is a module, as with python -m")
    add("script")
    add("arguments", nargs=argparse.REMAINDER)


def _run(args: argparse.Namespace) -> int:
    """Run a script in several processes on this host."""
    if not args.module and not Path(args.script).exists():
        raise FileNotFoundError(f"There is no script {args.script!r}. Put torchdist's flags before its name.")
    program = [sys.executable, "-u", "-m" if args.module else "--", args.script, *args.arguments]
    return Supervisor(program, args.replicas, args.ps, args.max_restarts, args.grace).run()
