"""`torchdist run`: starts a job on this host."""

import argparse
import sys
from pathlib import Path
from typing import Any

from torchdist.cli import command
from torchdist.cluster import tokens
from torchdist.strategies import settings
from torchdist.strategies.launching import processes
from torchdist.strategies.launching.processes import MAX_PROCESSES
from torchdist.strategies.launching.supervisor import Supervisor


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
        "--min-replicas",
        type=command.whole(1, MAX_PROCESSES),
        metavar="M",
        help="train on through lost ranks while this many are left, and replace them",
    )
    add("--join", metavar="DIR", help="add these ranks to the live job whose checkpoints are in DIR")
    add(
        "--max-restarts",
        type=command.whole(0, 10**6),
        metavar="K",
        help="restarts after failures (default: none of the whole job, 3 of single tasks with --ps, and 10 "
        "replacements with min_replicas)",
    )
    add(
        "--grace",
        type=command.whole(0, 86400),
        default=30,
        help="seconds from SIGTERM to SIGKILL (default: 30)",
    )
    add(
        "--log-dir",
        type=Path,
        metavar="DIR",
        help="also append each process's output to DIR/rank-0.log and so on",
    )
    add(
        "--tag",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="start each line on the console with its rank",
    )
    add("-m", dest="module", action="store_true", help="the script is a module, as with python -m")
    add("script")
    add("arguments", nargs=argparse.REMAINDER)


def _run(args: argparse.Namespace) -> int:
    """Run a script in several processes on this host."""
    if not args.module and not Path(args.script).exists():
        raise FileNotFoundError(f"There is no script {args.script!r}. Put torchdist's flags before its name.")
    program = [sys.executable, "-u", "-m" if args.module else "--", args.script, *args.arguments]
    if (log_dir := args.log_dir and args.log_dir.expanduser()) is not None:
        try:
            log_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(
                f"--log-dir cannot be made ({error}). Name a directory that can be written."
            ) from None
    if args.min_replicas and args.min_replicas > args.replicas and not args.join:
        raise ValueError(f"--min-replicas {args.min_replicas} is more than -n {args.replicas}. Lower it.")
    if args.ps and args.join:
        raise ValueError("--join adds workers to a job, which has its servers already. Leave out --ps.")
    if args.join and not tokens.users():
        raise ValueError(f"--join needs the job's secret. Set {tokens.VARIABLE} to one value, for both.")
    options = {"min_replicas": args.min_replicas, "join": args.join}
    variables = processes.secret() | {
        settings.variable(name): str(each) for name, each in options.items() if each
    }
    limits = args.replicas, args.ps, args.max_restarts, args.grace
    return Supervisor(program, *limits, tags=args.tag, log_dir=log_dir, variables=variables).run()
