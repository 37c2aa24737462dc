"""Kills and signals a checkpointed job at seeded moments, and compares it with an undisturbed one."""

import argparse
import collections
import contextlib
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td
from tests import forkserver
from torchdist.strategies.launching import processes

RANKS = 2
FAULTS = (
    "SIGKILL to a rank",
    "SIGKILL to all",
    "SIGKILL during a save",
    "SIGTERM to a rank",
    "SIGTERM to all",
)


def train(folder: str, epochs: int) -> None:
    strategy = td.get_strategy(device="cpu", timeout=60)
    torch.manual_seed(0)
    rows = TensorDataset(torch.randn(100, 32), torch.randint(4, (100,)))
    model = nn.Sequential(nn.Linear(32, 4096), nn.BatchNorm1d(4096), nn.Dropout(), nn.Linear(4096, 4))
    model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters()), shard_update=True)
    loader = strategy.distribute(DataLoader(rows, 16, shuffle=True, num_workers=1))
    checkpointer = td.Checkpointer(folder, model=model, optimizer=optimizer, loader=loader, every=2, keep=2)
    checkpointer.restore()
    with checkpointer.watch():
        for _ in loader.epochs(epochs):
            for x, y in loader:
                print("at step", checkpointer.steps, flush=True)
                optimizer.zero_grad()
                strategy.backward(nn.functional.cross_entropy(model(x), y))
                optimizer.step()
                checkpointer.step()
        checkpointer.save("final")


def is_half_made(folder: Path) -> bool:
    return any(not (each / "manifest.json").exists() for each in folder.glob("0*"))


def attempt(folder: Path, epochs: int, fault: str | None, draw: random.Random) -> list[int]:
    """The ranks' exit codes."""
    store = processes.host_store()
    arguments, logs = [__file__, "--train", str(folder), "--epochs", str(epochs)], folder.with_suffix(".logs")
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir()
    ranks = [
        forkserver.start(
            arguments, processes.environment(rank, RANKS, store.port), ".", str(logs / str(rank))
        )
        for rank in range(RANKS)
    ]

    def wait_until(condition: Callable[[], object]) -> None:
        while not condition() and ranks[0].poll() is None:
            time.sleep(0.0002)

    try:
        if fault is not None:
            steps, log = draw.randint(1, 5), logs / "0"
            wait_until(lambda: log.exists() and log.read_text().count("at step") >= steps)
            time.sleep(draw.random() / 100)
            wait_until(lambda: "save" not in fault or is_half_made(folder))
            for rank in ranks if fault.endswith("all") else [draw.choice(ranks)]:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(rank.pid, signal.Signals[fault.split()[0]])  # its loader worker too
        return [rank.wait(100 + epochs) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("--epochs", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train(args.train, args.epochs)
    draw, epochs, counts = random.Random(args.seed), args.faults + 3, collections.Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        calm, troubled = Path(scratch, "calm"), Path(scratch, "troubled")
        for number in range(args.faults):
            fault = FAULTS[number % len(FAULTS)]
            codes = attempt(troubled, epochs, fault, draw)
            if (codes != [75] * RANKS) if "TERM" in fault else (-9 not in codes):
                sys.exit(f"Fault {number}, {fault}: the ranks exited with {codes}.")
            counts[fault] += 1
            counts["left a half-made checkpoint"] += is_half_made(troubled)
        if any(code for folder in (calm, troubled) for code in attempt(folder, epochs, None, draw)):
            sys.exit("A run without faults failed.")
        torch.testing.assert_close(
            *(td.load_weights(each, "final") for each in (calm, troubled)), rtol=0, atol=0
        )
    print(
        f"After {args.faults} faults the weights are bit-identical to the undisturbed run's: {dict(counts)}"
    )


if __name__ == "__main__":
    main()
