"""Injects seeded faults into real jobs: no hang, no wrong result, and the right rank named."""

import argparse
import atexit
import collections
import ctypes
import gc
import itertools
import json
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # optimizers import it; done once here, the forked ranks need not
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
# For each kind of fault: the error that the other ranks must get, and words that it must hold.
EXPECTED = {
    "kill": ("PeerLostError", "killed"),
    "raise": ("PeerLostError", "ZeroDivisionError: injected"),
    "finish": ("PeerLostError", "finished"),
    "freeze": ("CollectiveTimeoutError", "does not answer"),
    "stall": ("CollectiveTimeoutError", "is alive"),
    "mismatch": ("CollectiveMismatchError", "faults.py:"),
    "abort": ("CollectiveAbortedError", "injected"),
}
TIMEOUT = 3.0
HANG_SECONDS = 60.0
STEPS = 12


@dataclass
class Fault:
    kind: str
    ranks: int
    victim: int
    transport: str
    shard_update: bool
    point: int  # for a fault that the victim commits: at its nth chance
    delay: float  # for a signal: seconds after the victim has joined


def train(strategy: td.Strategy, shard_update: bool, chance: Any) -> Iterator[float]:
    """Yields a checksum after each step. `chance` is called wherever a rank might go wrong."""
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(30, 40).double(), torch.randint(5, (30,)))
    model = nn.Sequential(
        nn.Linear(40, 900, bias=False), nn.BatchNorm1d(900), nn.Tanh(), nn.Linear(900, 200)
    ).double()
    model[0].weight.register_hook(lambda gradient: chance())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    chance()
    strategy.prepare(model, optimizer, shard_update=shard_update)
    batches = strategy.distribute(DataLoader(dataset, batch_size=9, shuffle=True))
    for x, y in itertools.islice(itertools.chain.from_iterable(itertools.repeat(batches)), STEPS):
        chance()
        optimizer.zero_grad()
        logits = model(x)
        chance()
        strategy.backward(F.cross_entropy(logits, y))
        chance()
        optimizer.step()
        chance()
        total = strategy.gather(logits.detach()).square().sum()
        chance()
        ones = strategy.group.all_reduce(torch.ones(700_000)) / strategy.world_size
        yield float(total * ones.min() * ones.max() + model[0].weight.detach().sum())


def be_rank(rank: int, fault: Fault, port: int, folder: Path, hosts: Any) -> None:
    """In a forked child, which then leaves through the interpreter's ordinary exit."""
    address = "127.0.0.1" if hosts is None else hosts.addresses[0]
    if hosts is not None:
        hosts.enter(rank * len(hosts.addresses) // fault.ranks)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(fault.ranks), MASTER_ADDR=address, MASTER_PORT=str(port))
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    chances, checksums = itertools.count(), []

    def chance() -> None:
        if rank != fault.victim or next(chances) != fault.point or fault.kind in SIGNALS:
            return
        (folder / "injected").write_text(str(time.monotonic()))
        if fault.kind == "raise":
            raise ZeroDivisionError("injected")
        elif fault.kind == "finish":
            sys.exit(0)
        elif fault.kind == "abort":
            td.abort("injected")
        elif fault.kind == "mismatch":
            strategy.group.all_reduce(torch.ones(3))
        time.sleep(HANG_SECONDS if fault.kind == "stall" else 0)

    try:
        strategy = td.get_strategy(transport=fault.transport, timeout=TIMEOUT, device="cpu")
        (folder / f"{rank}.joined").touch()
        for checksum in train(strategy, fault.shard_update, chance):
            checksums.append(checksum)  # those before an error count too
        while fault.kind in SIGNALS:
            strategy.barrier()
    except td.CollectiveError as error:
        report = {
            "kind": type(error).__name__,
            "ranks": error.ranks,
            "text": str(error),
            "when": time.monotonic(),
        }
        (folder / f"{rank}.json").write_text(json.dumps({**report, "checksums": checksums}))
        raise


def fork() -> int:
    sys.stdout.flush()
    parent, pid = os.getpid(), os.fork()
    if pid == 0:
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
        if os.getppid() != parent:
            os._exit(1)
    return pid


def oracle(folder: Path) -> list[float]:
    """In a child, so that this process stays free of threads and safe to fork."""
    if (pid := fork()) == 0:
        checksums = list(train(td.get_strategy("one_device", device="cpu"), False, lambda: None))
        (folder / "oracle").write_text(json.dumps(checksums))
        os._exit(0)
    os.waitpid(pid, 0)
    return json.loads((folder / "oracle").read_text())


def supervise(fault: Fault, pids: list[int], folder: Path) -> dict[int, int]:
    """Send the signal, if that is the fault. Returns the codes of the ranks that exit by themselves."""
    deadline, codes = time.monotonic() + HANG_SECONDS, {}
    if fault.kind in SIGNALS:
        while not (folder / f"{fault.victim}.joined").exists() and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(fault.delay)
        (folder / "injected").write_text(str(time.monotonic()))
        os.kill(pids[fault.victim], SIGNALS[fault.kind])
    awaited = set(range(fault.ranks)) - ({fault.victim} if fault.kind in ("freeze", "stall") else set())
    while not awaited <= codes.keys() and time.monotonic() < deadline:
        for rank in awaited - codes.keys():
            ended, status = os.waitpid(pids[rank], os.WNOHANG)
            if ended:
                codes[rank] = os.waitstatus_to_exitcode(status)
        time.sleep(0.005)
    for rank in set(range(fault.ranks)) - codes.keys():
        os.kill(pids[rank], signal.SIGKILL)
        os.waitpid(pids[rank], 0)
    return codes


def judge(fault: Fault, codes: dict[int, int], folder: Path, expected: list[float]) -> float:
    """Seconds until the last of the others had its error. Raises AssertionError for anything amiss."""
    kind, words = EXPECTED[fault.kind]
    slowest = 0.0
    if fault.kind not in ("kill", "freeze", "stall"):
        assert codes.get(fault.victim) == (0 if fault.kind == "finish" else 1), f"the victim's exit: {codes}"
    for rank in set(range(fault.ranks)) - {fault.victim}:
        assert rank in codes, f"rank {rank} hung"
        assert codes[rank] == 1 and (folder / f"{rank}.json").exists(), (
            f"rank {rank} exited with {codes[rank]}"
        )
        report = json.loads((folder / f"{rank}.json").read_text())
        # Of two ranks that disagree, neither can be cleared.
        culprits = [0, 1] if (fault.kind, fault.ranks) == ("mismatch", 2) else [fault.victim]
        assert (report["kind"], report["ranks"]) == (kind, culprits) and words in report["text"], report
        for found, right in zip(report["checksums"], expected, strict=False):
            assert abs(found - right) < 1e-8, f"rank {rank} computed {found}, not {right}"
        slowest = max(slowest, report["when"] - float((folder / "injected").read_text()))
    return slowest


def open_hosts(count: int) -> Any:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.jobs import Hosts

    hosts, owner = Hosts(count), os.getpid()
    atexit.register(lambda: os.getpid() == owner and hosts.close())
    hosts.open()
    return hosts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", choices=list(EXPECTED), help="inject only this kind")
    parser.add_argument("--hosts", type=int, default=1, help="network namespaces, which need root")
    args = parser.parse_args()
    hosts = None if args.hosts == 1 else open_hosts(args.hosts)
    torch.set_num_threads(1)
    draw, delays, failures = random.Random(args.seed), collections.defaultdict(list), 0
    root = Path(tempfile.mkdtemp(prefix="torchdist-faults-"))
    expected = oracle(root)
    gc.freeze()  # the ranks then exit in a fraction of the time
    for number, kind in zip(range(args.faults), itertools.cycle([args.kind] if args.kind else EXPECTED)):
        ranks, transport = draw.randint(2, 3 + args.hosts), draw.choice(["auto", "gloo"])
        fault = Fault(
            kind,
            ranks,
            draw.randrange(ranks),
            transport,
            draw.random() < 0.5,
            draw.randrange(6 * STEPS),
            draw.random() ** 2 / 2,
        )
        folder, pids = root / str(number), []
        folder.mkdir()
        with socket.socket() as reserved:  # bound but not listening, so that only rank 0 can take the port
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            for rank in range(ranks):
                if (pid := fork()) == 0:
                    return be_rank(rank, fault, reserved.getsockname()[1], folder, hosts)
                pids.append(pid)
            codes = supervise(fault, pids, folder)
        try:
            delays[kind].append(judge(fault, codes, folder, expected))
            shutil.rmtree(folder)
        except AssertionError as error:
            failures += 1
            print(f"FAILED {fault}: {error}\n  logs: {folder}")
    for kind, seconds in delays.items():
        print(f"{kind:9} {len(seconds):3} faults, the last rank told after {max(seconds):.2f} s at worst")
    print(f"{args.faults - failures} of {args.faults} faults were handled (timeout: {TIMEOUT:g} s)")
    if failures:
        sys.exit(1)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
