"""`torchdist status`: what each rank of this user's jobs is doing."""

import argparse
import contextlib
import itertools
import json
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torchdist.status import protocol

Job = dict[str, Any]

_PATIENCE_SECONDS, _LONGEST_SECONDS = 1.2, 1.8  # for a process's own news, and for the whole job's
_MOST_ROWS = 16  # of a job, before ranks that are alike share one
_WATCH_SECONDS = 2.0


def add_to(commands: Any) -> None:
    parser = commands.add_parser("status", help=_status.__doc__, description=_status.__doc__)
    parser.set_defaults(perform=_status)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--watch", action="store_true", help="repeat until Ctrl-C")


def main() -> int:
    """For a process that is to run only this subcommand."""
    parser = argparse.ArgumentParser(prog="torchdist")
    add_to(parser.add_subparsers())
    return _status(parser.parse_args())


def _ask(address: protocol.Address) -> Job | None:
    """As much as that process says in time. None if it has gone, or is another user's."""
    deadline = time.monotonic() + _LONGEST_SECONDS
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_PATIENCE_SECONDS)
        try:
            connection.connect(address.name)
            pid, is_own = protocol.peer_of(connection)
        except BlockingIOError:  # it is frozen, and earlier callers fill its queue
            pid, is_own = 0, True
        except OSError:
            return None
        silent = {"rank": address.rank, "host": socket.gethostname(), **protocol.unknown("not answering")}
        job = {"script": _script_of(pid), "pid": pid, "slowest": None, "ranks": [silent]}
        with contextlib.suppress(OSError, ValueError), connection.makefile("rb") as lines:
            for line in itertools.islice(lines, 2 * is_own):
                job |= json.loads(line)
                connection.settimeout(max(deadline - time.monotonic(), 0.01))
        return job if is_own else None


def _script_of(pid: int) -> str:
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
        return next((Path(word).name for word in words if word.endswith(".py")), "")
    return ""


def _merge(views: list[Job]) -> Job:
    """Of one job, from each of its processes here. Whichever of them has heard from a rank counts."""
    fullest = max(views, key=lambda view: len(view["ranks"]))
    rows = sorted((row for view in views for row in view["ranks"]), key=lambda row: row["step"] is not None)
    by_rank = {row["rank"]: row for row in rows}
    return {**fullest, "ranks": [by_rank[rank] for rank in sorted(by_rank)]}


def jobs() -> list[Job]:
    addresses = protocol.addresses()
    with ThreadPoolExecutor(max(1, len(addresses))) as pool:
        views = [
            (address.job, view)
            for address, view in zip(addresses, pool.map(_ask, addresses), strict=True)
            if view
        ]
    return [_merge([view for _, view in own]) for _, own in itertools.groupby(views, lambda pair: pair[0])]


def _as_text(value: object) -> str:
    return protocol.printable("-" if value is None else str(value)[:200])


def _span(values: list[Any], form: str) -> str | None:
    if None in values:
        return None
    return " to ".join(dict.fromkeys(format(each, form) for each in (min(values), max(values))))


def _cells(alike: list[Job]) -> list[object]:
    first, hosts = alike[0], {row["host"] for row in alike}
    more = f" and {len(alike) - _MOST_ROWS} more" * (len(alike) > _MOST_ROWS)
    spent = [sum(row["spent"][phase] for row in alike) for phase in protocol.PHASES] if first["spent"] else []
    return [
        ", ".join(str(row["rank"]) for row in alike[:_MOST_ROWS]) + more,
        first["host"] if len(hosts) == 1 else f"{len(hosts)} hosts",
        _span([row["step"] for row in alike], "d"),
        first["phase"],
        _span([row["seconds"] for row in alike], ".1f"),
        first["where"],
        _span([row["rows_a_second"] for row in alike], ".0f"),
        *([f"{each / (sum(spent) or 1):.0%}" for each in spent] or ["-"] * len(protocol.PHASES)),
    ]


def describe(job: Job, shows_pid: bool = False) -> str:
    ranks, slowest, groups = job["ranks"], job["slowest"], dict[Any, list[Job]]()
    for row in ranks:
        is_apart = len(ranks) <= _MOST_ROWS or row["rank"] == slowest
        groups.setdefault(row["rank"] if is_apart else (row["phase"], row["where"]), []).append(row)
    header = ["rank", "host", "step", "phase", "seconds", "where", "rows/s", *protocol.PHASES]
    table = [header, *(list(map(_as_text, _cells(alike))) for alike in groups.values())]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    name = _as_text(job["script"]) + (f" (pid {job['pid']})" if shows_pid else "")
    title = f"{name.strip()}: {len(ranks)} rank{'s' * (len(ranks) != 1)}"
    stalled = (row.get("awaited") for row in ranks if (row["seconds"] or 0) > 1)
    if awaited := f"rank {slowest}" if slowest is not None else next(filter(None, stalled), None):
        title += f", waiting for {_as_text(awaited)}"
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
    return "\n".join([title, *lines])


def _status(args: argparse.Namespace) -> int:
    """Show your jobs on this host, with each rank's step, phase and line, and whom they wait for."""
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        while True:
            found = jobs()
            names = Counter(["", *(job["script"] for job in found)])
            tables = [describe(job, shows_pid=names[job["script"]] > 1) for job in found]
            text = "\n\n".join(tables) or "No torchdist job of yours is running on this host."
            clearing = "\x1b[H\x1b[2J" * (args.watch and sys.stdout.isatty())
            print(json.dumps({"jobs": found}) if args.json else clearing + text, flush=True)
            if not args.watch:
                break
            time.sleep(_WATCH_SECONDS)
    return 0
