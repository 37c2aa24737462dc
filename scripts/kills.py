"""Kills and signals a checkpointed job at seeded moments, and compares it with an undisturbed one."""

import argparse
import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td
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
                print(checkpointer.steps, flush=True)
                optimizer.zero_grad()
                strategy.backward(nn.functional.cross_entropy(model(x), y))
                optimizer.step()
                checkpointer.step()
        checkpointer.save("final")


def attempt(folder: Path, epochs: int, fault: str | None, draw: random.Random) -> list[int]:
    """The ranks' exit codes."""
    store = processes.host_store()
    command = [sys.executable, __file__, "--train", str(folder), "--epochs", str(epochs)]
    quiet = {"stdout": subprocess.PIPE, "stderr": fault and subprocess.DEVNULL}
    ranks = [
        processes.Process(command, processes.environment(rank, RANKS, store.port), **quiet)
        for rank in range(RANKS)
    ]
    try:
        if fault is not None:
            for _ in range(draw.randint(1, 5)):
                ranks[0].popen.stdout.readline()
            time.sleep(draw.random() / 100)
            while "save" in fault and not list(folder.glob(".partial*")) and not ranks[0].has_exited():
                time.sleep(0.0002)
            number = signal.Signals[fault.split()[0]]
            for rank in ranks if fault.endswith("all") else [draw.choice(ranks)]:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(rank.popen.pid, number)  # its loader worker too
        for rank in ranks if fault is None else ():
            rank.popen.stdout.read()
        deadline = time.monotonic() + 100
        while not all(rank.has_exited() for rank in ranks) and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        codes = [rank.end() for rank in ranks]
    return codes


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
            counts["left a half-made checkpoint"] += bool(list(troubled.glob(".partial*")))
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
