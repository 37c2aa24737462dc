"""`torchdist verify`: runs a script's first updates in one process and on several ranks, and compares them.

`replica.py` runs the script in each process, `taming.py` makes it repeatable, `sparing.py` keeps it off the
user's checkpoints, and `comparing.py` finds the first difference.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from torchdist.cli import command
from torchdist.strategies.launching import processes

_AGREES, _DIFFERS, _CANNOT_TELL = 0, 1, 2
_GRACE_SECONDS = 5.0  # after one rank has ended, for the others to


def add_to(commands: Any) -> None:
    add = command.add(commands, "verify", _verify).add_argument
    add(
        "-n",
        "--replicas",
        type=command.whole(2, processes.MAX_PROCESSES),
        default=3,
        help="ranks (default: 3)",
    )
    add("--steps", type=command.whole(1, 1000), default=5, help="updates to compare (default: 5)")
    add("-m", dest="module", action="store_true", help="the script is a module, as with python -m")
    add("script")
    add("arguments", nargs=argparse.REMAINDER)


def _run(args: argparse.Namespace, folder: Path, ranks: int) -> dict[str, Any]:
    """The report of the rank that has the most to say."""
    store, children = processes.host_store(), list[processes.Process]()
    program = ["-m"] * args.module + [args.script, *args.arguments]
    try:
        for rank in range(ranks):
            plan = {
                "folder": str(folder),
                "steps": args.steps,
                "ranks": args.replicas,
                "name": f"{ranks}-{rank}",
            }
            variables = {
                name: value
                for name, value in processes.environment(rank, ranks, store.port).items()
                if name not in ("TORCHDIST_STRATEGY", "TORCHDIST_NUM_PS")
            }
            replica = [
                sys.executable,
                "-m",
                f"{__name__}.replica",
                json.dumps({**plan, "parent": os.getpid()}),
                *program,
            ]
            with (folder / f"{plan['name']}.log").open("w") as log:
                children.append(
                    processes.Process(
                        replica, {**variables, "PYTHONHASHSEED": "0"}, stdout=log, stderr=subprocess.STDOUT
                    )
                )
        deadline = float("inf")
        while not all(ended := [child.has_exited() for child in children]) and time.monotonic() < deadline:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS) if any(ended) else deadline
            time.sleep(0.02)
    finally:
        codes = [child.end() for child in children]
    reports = []
    for rank, code in enumerate(codes):
        path, log_text = (
            folder / f"{ranks}-{rank}.json",
            (folder / f"{ranks}-{rank}.log").read_text(errors="replace"),
        )
        failure = f"{log_text[-3000:]}\nIt {processes.describe_exit(code)}.".strip()
        reports.append(
            json.loads(path.read_text())
            if path.exists()
            else {"failure": failure, "is_secondary": code < 0 and len(codes) > 1}
        )
    return min(
        reports,
        key=lambda each: (
            "difference" not in each,
            "failure" not in each,
            each.get("is_secondary", False),
            not each.get("warnings"),
        ),
    )


def _judge(args: argparse.Namespace, folder: Path) -> tuple[int, str, dict[str, Any]]:
    alone = _run(args, folder, 1)
    if "failure" in alone:
        return _CANNOT_TELL, f"{args.script} fails in one process:\n{alone['failure']}", {}
    if not alone["has_strategy"]:
        return (
            _CANNOT_TELL,
            f"{args.script} does not use torchdist: it never called td.get_strategy or td.launch.",
            {},
        )
    if not alone["steps"]:
        return (
            _CANNOT_TELL,
            f"{args.script} never steps an optimizer on a model that went through strategy.prepare.",
            {},
        )
    together = _run(args, folder, args.replicas)
    warnings = [f"It warned: {text}" for text in together.get("warnings", [])]
    if not alone["has_loader"]:
        warnings.append(
            "No batch was split between the ranks, since the script never called strategy.distribute."
        )
    if "failure" in together and "difference" not in together:
        return (
            _CANNOT_TELL,
            f"{args.script} runs in one process, but fails on {args.replicas} ranks:\n{together['failure']}",
            {},
        )
    if (found := together.get("difference")) is None and together["steps"] < alone["steps"]:
        found = {
            "step": together["steps"] + 1,
            "tensor": None,
            "what": "one process makes this update, but the ranks have finished",
            "causes": [],
        }
    if found is None:
        text = f"{args.replicas} ranks agree with one process in the first {alone['steps']} updates."
        return _AGREES, "\n".join([text, *warnings]), {"steps": alone["steps"]}
    lines = [
        f"{args.replicas} ranks differ from one process at step {found['step']}: {found['what']}.",
        *warnings,
        "Likely causes:",
    ]
    return _DIFFERS, "\n".join(lines + [f"- {cause}" for cause in found["causes"]]), found


def _verify(args: argparse.Namespace) -> int:
    """Check that a script trains the same model on several ranks as in one process. Exits with 1 if not."""
    code, text, facts = (
        _CANNOT_TELL,
        f"There is no script {args.script!r}. Put torchdist's flags before its name.",
        dict[str, Any](),
    )
    if args.module or Path(args.script).exists():
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to clean up
        try:
            with tempfile.TemporaryDirectory(prefix="torchdist-verify-") as folder:
                code, text, facts = _judge(args, Path(folder))
        finally:
            signal.signal(signal.SIGTERM, before)
    print(
        json.dumps({"code": code, "message": text, **facts}) if args.json else text,
        file=sys.stderr if code == _CANNOT_TELL and not args.json else sys.stdout,
    )
    return code
