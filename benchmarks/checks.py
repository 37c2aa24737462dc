"""What the checks for the same answer cost, and keeping the figures for `torchdist status`."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td
from benchmarks.harness import interleave, show
from benchmarks.workloads import WORKLOADS, optimizer_for
from torchdist import activity

STEPS_BETWEEN_AUDITS = 500
FIVE_STEPS = """
import torch, torchdist as td
strategy = td.get_strategy(device="cpu")
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for x in strategy.distribute(torch.utils.data.DataLoader(torch.randn(30, 8), 6)):
    optimizer.zero_grad()
    strategy.backward(model(x).square().mean())
    optimizer.step()
"""


def _shares(strategy: td.Strategy, name: str) -> list[str]:
    """Each as a part of the step."""
    workload = WORKLOADS[name]
    model, optimizer = strategy.prepare(model := workload.model(), optimizer_for(model))
    dataset = TensorDataset(*(torch.cat([tensor] * 64) for tensor in workload.batch(0)))
    loader = strategy.distribute(DataLoader(dataset, 2 * workload.rows))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step() -> None:
        x, y = next(batches)
        optimizer.zero_grad()
        strategy.backward(F.cross_entropy(model(x), y))
        optimizer.step()

    def step_that_reads_no_count() -> None:
        with mock.patch.object(counts, "weigh", lambda loss, part, share, can_rescale: share):
            step()

    def step_that_reads_it() -> None:
        with mock.patch.object(counts, "weigh", counts.weigh):
            step()

    counts, audit = strategy._step._counts, strategy._parts.gradients.audit
    contenders = {"step": step, "with": step_that_reads_it, "without": step_that_reads_no_count}
    times = interleave({**contenders, "audit": audit.compare}, 21, workload.steps, strategy.barrier)
    seconds = statistics.median(times["step"])
    reading = statistics.median(a - b for a, b in zip(times["with"], times["without"], strict=True))
    with mock.patch.object(activity.Activity, "switch", autospec=True, return_value=0) as switch:
        step()
    keeping = switch.call_count * timeit.timeit(lambda: activity.current.switch(0), number=10_000) / 10_000
    costs = reading, statistics.median(times["audit"]) / STEPS_BETWEEN_AUDITS, keeping
    return [name, f"{seconds * 1e3:.2f} ms", *(f"{cost / seconds:.2%}" for cost in costs)]


def _seconds(*arguments: str) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return f"{time.perf_counter() - start:.1f} s"


def main() -> None:
    cells = [td.launch(_shares, name, device="cpu")[0] for name in ("digits MLP", "MLP")]
    show("2 ranks with a loader", ["model", "step", "reading the count", "the audit", "status"], cells)
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(FIVE_STEPS)
        commands = [], ["-m", "torchdist", "run", "-n", "3"], ["-m", "torchdist", "verify"]
        times = [_seconds(*command, str(script)) for command in commands]
    show("A script of five steps", ["alone", "on 3 ranks", "verify"], [times])
