"""Real processes in network namespaces that stand for hosts. It needs root and iproute2."""

import contextlib
import functools
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import torchdist as td
from benchmarks.harness import Row, interleave, show, show_ratios
from benchmarks.workloads import WORKLOADS, optimizer_for
from tests.jobs import Hosts, Jobs, finish
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same

LOOPS = ("shuffled", "iterable_dataset", "batch_norm_2d")


def many(strategy: td.Strategy) -> Any:
    """The same answer and a save, and then how long it takes to hear that the last rank was killed."""
    for name in LOOPS:
        assert_same(loops.run_loop(strategy, name, False), loops.run_loop(Plain(), name, False), TOLERANCE)
    model = strategy.prepare(torch.nn.Linear(300, 300))
    checkpointer = td.Checkpointer("run", model=model)
    checkpointer.save()
    assert checkpointer.restore()
    descriptors = len(os.listdir("/proc/self/fd"))
    strategy.barrier()
    start, victim = strategy.broadcast(time.time()), strategy.world_size - 1
    if strategy.rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        strategy.barrier()
    except td.PeerLostError as error:
        return [list(error.ranks) == [victim], time.time() - start, descriptors]
    raise AssertionError("the barrier ended without the killed rank")


def race(strategy: td.Strategy) -> Any:
    found = {}
    for name in ("digits MLP", "MLP", "transformer"):
        workload, steps = WORKLOADS[name], {}
        for way in ("ours", "DDP"):
            optimizer = optimizer_for(model := workload.model())
            model = (
                strategy.prepare(model, optimizer)[0]
                if way == "ours"
                else DistributedDataParallel(model, gradient_as_bucket_view=True)
            )
            backward = strategy.backward if way == "ours" else torch.Tensor.backward
            steps[way] = functools.partial(_step, model, optimizer, backward, *workload.batch(strategy.rank))
        found[name] = interleave(steps, 9, workload.steps, strategy.barrier)
    return found


def _step(model: Any, optimizer: Any, backward: Any, x: torch.Tensor, y: torch.Tensor) -> None:
    optimizer.zero_grad()
    backward(F.cross_entropy(model(x), y))
    optimizer.step()


def _rank(work: str, rank: int) -> None:
    os.environ["RANK"] = str(rank)
    with td.get_strategy(device="cpu", timeout=300) as strategy:
        Path(f"{rank}.json").write_text(json.dumps(globals()[work](strategy)))


def _host(work: str, host: int, ranks: int) -> None:
    """Forks them, since 32 imports of torch would take minutes."""
    import torch._dynamo  # noqa: F401

    fork = multiprocessing.get_context("fork").Process
    for process in (
        processes := [fork(target=_rank, args=(work, host * ranks + each)) for each in range(ranks)]
    ):
        process.start()
    for process in processes:
        process.join()


def run(work: str, hosts: int, ranks: int) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Hosts(hosts)) as network:
        network.open()
        with contextlib.closing(Jobs(Path(folder))) as jobs:
            shared = {"WORLD_SIZE": hosts * ranks, "MASTER_ADDR": network.addresses[0], "MASTER_PORT": 2222}
            started = [
                jobs.start("-m", __spec__.name, work, host, ranks, prefix=prefix, **shared)
                for host, prefix in enumerate(network.prefixes)
            ]
            outputs = [finish(each, patience=600) for each in started]
        found = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]
    assert len(found) >= hosts * ranks - (work == "many"), "\n".join(outputs)
    return found


def main() -> None:
    cells = []
    for hosts in (4, 12):
        named, seconds, descriptors = zip(*run("many", hosts, 8), strict=True)
        held = f"{max(descriptors)}, {statistics.median(descriptors):.0f}"
        cells.append([f"{hosts} of 8", f"{sum(named)} of {len(named)}", f"{max(seconds):.2f}", held])
    columns = ["hosts", "named the killed rank", "seconds", "descriptors: most, median"]
    show(f"Real processes, within 1e-9 in {', '.join(LOOPS)}", columns, cells)
    rows = [
        Row(f"{name}, 2 hosts of {ranks}", times["ours"], times["DDP"], 1.0 if ranks == 1 else 1.1)
        for ranks in (1, 2)
        for name, times in run("race", 2, ranks)[0].items()
    ]
    show_ratios("A step between hosts", "DDP", rows)


if __name__ == "__main__":
    _host(sys.argv[1], *map(int, sys.argv[2:]))
