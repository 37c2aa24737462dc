"""Kills, freezes, splits and joins a job with min_replicas at seeded moments, and checks its answer."""

import argparse
import collections
import contextlib
import os
import random
import re
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.elastic import loop
from tests.elastic.runs import SECRET, Run
from tests.jobs import Hosts, Jobs, finish, wait_for

FEWEST, MOST = 3, 6  # ranks
STEPS_IN_AN_EPOCH, SPARE_STEPS = 6, 60
SETUPS: list[dict[str, Any]] = [
    {},
    {"options": {"transport": "gloo"}},
    {"prepare": {"shard_weights": 2}},
    {"loader": "drawing sampler"},
    {"prepare": {"shard_update": True}, "table": {}},
    {"loader": "stream"},
    {"loader": "workers"},
]


class Trial:
    """One job, which is disturbed for as long as it lasts."""

    def __init__(
        self, jobs: Jobs, hosts: Hosts | None, setup: dict[str, Any], epochs: int, seed: str
    ) -> None:
        self._draw, self._hosts, self._last_step = (
            random.Random(seed),
            hosts,
            epochs * STEPS_IN_AN_EPOCH - SPARE_STEPS,
        )
        count = self._draw.choice([4, 6] if "prepare" in setup else range(FEWEST, MOST + 1))
        self._members = {str(rank): rank % 3 if hosts else None for rank in range(count)}  # and their hosts
        self._run = Run(
            jobs,
            count,
            hosts=hosts and (hosts, list(self._members.values())),
            variables={**SECRET, "TORCHDIST_SILENCE_LIMIT": 4},
            epochs=epochs,
            pause=0.02,
            shows_steps=True,
            crawls_from=self._last_step,  # so that it outlasts the last fault
            **setup,
        )
        self._await_a_step()

    def _progress(self, name: str) -> tuple[int, int]:
        """Its latest step, and the number of ranks that made it."""
        step, ranks = (re.findall(r"step (\d+) on (\d+)\n", self._run[name].output()) or [(0, 0)])[-1]
        return int(step), int(ranks)

    @property
    def is_ending(self) -> bool:
        return max(self._progress(name)[0] for name in self._members) >= self._last_step

    def _await_a_step(self) -> None:
        def has_stepped(name: str) -> bool:
            assert self._run[name].poll() in (None, 0), self._run.output()
            return self._progress(name)[1] == len(self._members) or self._run[name].poll() == 0

        wait_for(lambda: all(map(has_stepped, self._members)), self._run.output)

    def _remove(self, number: int) -> Any:
        del self._members[name := self._draw.choice(sorted(self._members))]
        self._run[name].send_signal(number)
        return self._run[name]

    def _kill(self, count: int = 1) -> None:
        for _ in range(count):
            self._remove(signal.SIGKILL)
            time.sleep(self._draw.random() / 10)  # so a second one lands while the group re-forms

    def _freeze(self) -> None:
        frozen = self._remove(signal.SIGSTOP)
        self._await_a_step()
        frozen.send_signal(signal.SIGCONT)
        finish(frozen, 1)

    def _minorities(self) -> list[int]:
        sizes = collections.Counter(self._members.values())
        return [host for host in (1, 2) if 0 < 2 * sizes[host] < len(self._members)]

    def _split(self) -> None:
        assert self._hosts is not None
        host = self._draw.choice(self._minorities())
        losers = [name for name, each in self._members.items() if each == host]
        with self._hosts.outage(host):
            for name in losers:
                del self._members[name]
            self._await_a_step()
            if self._draw.random() < 0.5:  # or else the network heals while they are still trying
                wait_for(lambda: all(self._run[name].poll() is not None for name in losers), self._run.output)
        for name in losers:
            finish(self._run[name], 1)

    def _join(self) -> None:
        self._members[name := f"joiner {len(self._run.processes)}"] = host = (
            self._hosts and self._draw.randrange(3)
        )
        self._run.join(name, host)

    def disturb(self, counts: collections.Counter[str]) -> None:
        """With a fault that is possible now. The kinds that have been rare are likelier."""
        actions: dict[str, Callable[[], object]] = {"join": self._join} if len(self._members) < MOST else {}
        if len(self._members) >= FEWEST:
            actions |= {"kill": self._kill, "two kills": lambda: self._kill(2), "freeze": self._freeze}
            actions |= {"leave": lambda: finish(self._remove(signal.SIGTERM), 75)}
            actions |= {"split": self._split} if self._minorities() else {}
        (kind,) = self._draw.choices(list(actions), [(1 + counts[each]) ** -4 for each in actions])
        time.sleep(self._draw.random() / 5)
        actions[kind]()
        self._await_a_step()
        counts[kind] += 1

    def check(self) -> None:
        self._run.release()
        for name in self._members:
            finish(self._run[name])
        self._run.survive(*(name for name in self._members if self._progress(name)[0]))


def processes_in(folder: Path) -> list[Path]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [process] * ((process / "cwd").readlink() == folder)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=100, help=f"of {loop.ROWS} rows, in each job")
    parser.add_argument("--one-host", action="store_true", help="no splits, which need root and iproute2")
    args = parser.parse_args()
    counts, number, shared_memory = collections.Counter[str](), args.seed, set(os.listdir("/dev/shm"))
    while counts.total() < args.faults:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
            hosts = None if args.one_host or number % 2 else stack.enter_context(contextlib.closing(Hosts()))
            if hosts is not None:
                hosts.open()
            jobs, setup = stack.enter_context(contextlib.closing(Jobs(folder))), SETUPS[number % len(SETUPS)]
            print(
                f"Seed {number}, on {3 if hosts else 1} hosts, {setup}, after {counts.total()} faults",
                flush=True,
            )
            trial = Trial(jobs, hosts, setup, args.epochs, str(number))
            while counts.total() < args.faults and not trial.is_ending:
                trial.disturb(counts)
            trial.check()
            wait_for(lambda: not processes_in(folder), lambda: f"Left running: {processes_in(folder)}")  # noqa: B023
        number += 1
    left = {name for name in set(os.listdir("/dev/shm")) - shared_memory if not name.startswith("sem.")}
    assert not left, f"Left in /dev/shm: {left}"
    print(f"After {counts.total()} faults every survivor is within 1e-9 of the plain loop: {dict(counts)}")


if __name__ == "__main__":
    main()
