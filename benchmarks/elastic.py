"""Losing and gaining ranks with min_replicas, beside a restart by torchrun and beside torchft."""

import contextlib
import itertools
import json
import os
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, interleave, show, show_ratios
from benchmarks.workloads import WORKLOADS

KILLS, SECONDS_BETWEEN_KILLS = 4, 30
TORCHFT = ["torchft==0.2.0", "opentelemetry-sdk==1.39.0", "opentelemetry-exporter-otlp-proto-http==1.39.0"]

Step = dict[str, Any]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _ours(ranks: int, *flags: object) -> list[object]:
    return ["-m", "torchdist", "run", "-n", ranks, "--grace", 0, *flags]


def _torchrun(ranks: int) -> list[object]:
    flags = f"--nproc-per-node={ranks}", "--max-restarts=99", f"--master-port={_free_port()}"
    return ["-m", "torch.distributed.run", *flags]


class Job:
    """The processes that share one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.processes, self._token = (
            folder,
            list[subprocess.Popen[bytes]](),
            secrets.token_hex(),
        )
        (folder / "steps").touch()

    def start(self, launcher: list[object], function: str, *arguments: object, **variables: str) -> None:
        command = [
            sys.executable,
            *launcher,
            "-m",
            "benchmarks.elastic_jobs",
            function,
            self.folder,
            *arguments,
        ]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "TORCHDIST_TOKEN": self._token, **variables}
        with open(self.folder / "log", "a") as log:
            self.processes.append(
                subprocess.Popen(
                    list(map(str, command)), env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            )

    def steps(self) -> list[Step]:
        return list(map(json.loads, (self.folder / "steps").read_text().split("\n")[:-1]))

    def await_step(self, is_wanted: Callable[[Step], bool]) -> Step:
        deadline = time.monotonic() + 120
        while not (found := list(filter(is_wanted, self.steps()))):
            if time.monotonic() > deadline:
                raise TimeoutError((self.folder / "log").read_text()[-3000:])
            time.sleep(0.5)
        return found[0]

    def kill_a_rank(self, turn: int) -> tuple[float, int]:
        """When it was killed, and its pid. Turn 0 takes the oldest, which is the chief."""
        pids = sorted({each["pid"] for each in self.steps()[-8:]})
        os.kill(pid := pids[turn % len(pids)], signal.SIGKILL)
        return time.time(), pid


@contextlib.contextmanager
def _job() -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        try:
            yield job
        finally:
            for process in job.processes:
                process.terminate()
            for process in job.processes:
                process.wait()


def _seconds_to_the_next_step(launcher: list[object], is_elastic: bool) -> list[float]:
    seconds, since = [], 0.0
    with _job() as job:
        job.start(launcher, "train", "digits MLP", 4)
        for turn in range(5):
            job.await_step(lambda each, since=since: each["ranks"] == 4 and each["time"] > since + 1)
            time.sleep(1)
            old = {each["pid"] for each in job.steps()}
            killed_at, _ = job.kill_a_rank(turn)
            since = job.await_step(
                lambda each, at=killed_at, old=old: (
                    each["time"] > at and (each["ranks"] == 3 if is_elastic else each["pid"] not in old)
                )
            )["time"]
            seconds.append(since - killed_at)
    return seconds


def time_recovery() -> None:
    ours = _seconds_to_the_next_step(_ours(4, "--min-replicas", 2), True)
    theirs = _seconds_to_the_next_step(_torchrun(4), False)
    row = Row("digits MLP, 4 ranks", ours, theirs, 10, f"ours at worst {max(ours):.2f} s; the target is 1")
    show_ratios("From a kill to the next finished step", "torchrun", [row])


def time_joining() -> None:
    rows = []
    for transport in ("auto", "gloo"):
        stalls, sendings = [], []
        for _ in range(3):
            with _job() as job:
                job.start(_ours(2, "--min-replicas", 1), "be_joined", TORCHDIST_TRANSPORT=transport)
                job.await_step(bool)
                job.start(_ours(1, "--join", job.folder / "run"), "be_joined", TORCHDIST_TRANSPORT=transport)
                job.processes[0].wait(120)
                times = {n: [each["time"] for each in job.steps() if each.get("ranks") == n] for n in (2, 3)}
                stalls.append(max(times[3]) - max(times[2]))
                sendings.append(
                    statistics.median(each["sending"] for each in job.steps() if "sending" in each)
                )
        rows.append(Row(f"transport={transport}", stalls, sendings, 0.5))
    show_ratios("The stall when a third rank joins, with 500 MB of state", "gloo's send", rows)


def _overheads(name: str, target: float) -> list[Row]:
    setups = {"min_replicas": (["--min-replicas", 1], "yes"), "run": ([], "yes"), "neither": ([], "")}
    peaks = {}
    with contextlib.ExitStack() as stack:
        jobs = {key: stack.enter_context(_job()) for key in setups}
        for key, (flags, is_watched) in setups.items():
            os.mkfifo(jobs[key].folder / "turn")
            jobs[key].start(_ours(2, *flags), "take_turns", name, is_watched)

        def turn(key: str) -> None:
            (jobs[key].folder / "turn").write_text(str(WORKLOADS[name].steps))
            peaks[key] = float((jobs[key].folder / "turn").read_text())

        times = interleave({key: lambda key=key: turn(key) for key in jobs}, 60, 1)
    steps = {key: [each / WORKLOADS[name].steps for each in found] for key, found in times.items()}
    return [
        Row(
            f"{name}, beside {what}",
            steps["min_replicas"],
            steps[key],
            target if key == "run" else None,
            f"peaks of {peaks['min_replicas']:.0f} and {peaks[key]:.0f} MB",
        )
        for key, what in (("run", "run() alone"), ("neither", "no run() or watch()"))
    ]


def time_calm_steps() -> None:
    rows = [*_overheads("MLP", 0.98), *_overheads("digits MLP", 0.95)]
    show_ratios("A step on 2 ranks with min_replicas, and no fault", "without", rows)


def _useful_share(job: Job, replace: Callable[[], None] = lambda: None) -> float:
    """The new steps, each at the time that one takes with both ranks, over the time that has passed."""
    job.await_step(lambda each: each["ranks"] == 2 and each["step"] > 20)
    start = time.time()
    for turn in range(KILLS):
        time.sleep(start + turn * SECONDS_BETWEEN_KILLS + 5 - time.time())
        job.kill_a_rank(turn)
        replace()
    time.sleep(start + KILLS * SECONDS_BETWEEN_KILLS - time.time())
    steps = sorted((each for each in job.steps() if each["time"] > start), key=lambda each: each["pid"])
    laps = [
        later["time"] - earlier["time"]
        for earlier, later in itertools.pairwise(steps)
        if earlier["pid"] == later["pid"] and earlier["ranks"] == later["ranks"] == 2
    ]
    usual = statistics.mean(each for each in laps if each < 3 * statistics.median(laps))
    first, last = (choose(steps, key=lambda each: each["time"]) for choose in (min, max))
    return (last["step"] - first["step"]) * usual / (last["time"] - first["time"])


def _torchfts_share() -> float:
    with _job() as job:
        pip, site = [sys.executable, "-m", "pip", "install", "--quiet"], job.folder / "site"
        subprocess.run([*pip, "--target", site, "--no-deps", TORCHFT[0]], check=True)
        subprocess.run([*pip, "--target", site, *TORCHFT[1:]], check=True, capture_output=True)
        address = f"127.0.0.1:{_free_port()}"
        variables = {"PYTHONPATH": str(site), "TORCHFT_LIGHTHOUSE": f"http://{address}"}
        flags = [
            "--bind",
            address,
            "--min_replicas=1",
            "--join_timeout_ms=1000",
            "--heartbeat_timeout_ms=1000",
        ]
        lighthouse = [site / "bin/torchft_lighthouse", *flags]
        job.processes.append(
            subprocess.Popen(lighthouse, env=os.environ | variables, stderr=subprocess.DEVNULL)
        )

        def start() -> None:
            job.start([], "train_with_torchft", "transformer", **variables)

        for _ in range(2):
            start()
        share = _useful_share(job, start)
        assert all(each.poll() in (None, -signal.SIGKILL) for each in job.processes), "a survivor has failed"
        return share


def measure_useful_time() -> None:
    cells = []
    for name, launcher in {"min_replicas=1": _ours(2, "--min-replicas", 1), "torchrun": _torchrun(2)}.items():
        with _job() as job:
            job.start(launcher, "train", "transformer", 2)
            cells.append([name, f"{_useful_share(job):.1%}"])
    cells.append(["torchft", f"{_torchfts_share():.1%}"])
    title = f"The transformer on 2 ranks, with a kill every {SECONDS_BETWEEN_KILLS} s; the target is 90%"
    show(title, ["recovery by", "useful time"], cells)


def main() -> None:
    time_recovery()
    time_joining()
    time_calm_steps()
    measure_useful_time()
