"""The training scripts that `benchmarks.elastic` starts. Each appends its steps to `steps` in a folder."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import megabytes
from benchmarks.workloads import WORKLOADS, optimizer_for

JOINED_BYTES = 500_000_000


def _note(folder: Path, **facts: object) -> None:
    with open(folder / "steps", "a") as log:
        log.write(json.dumps({"time": time.time(), "pid": os.getpid(), **facts}) + "\n")


def _set_up(
    folder: Path, name: str, ranks: int, every: int | None
) -> tuple[Any, Any, Callable[[], Iterator[None]]]:
    """The strategy, the checkpointer, and a generator of steps on batches for that many ranks."""
    import torchdist as td

    strategy, workload = td.get_strategy(device="cpu"), WORKLOADS[name]
    model = workload.model()
    model, optimizer = strategy.prepare(model, optimizer_for(model))
    rows = TensorDataset(*map(torch.cat, zip(*map(workload.batch, range(50 * ranks)), strict=True)))
    loader = strategy.distribute(DataLoader(rows, workload.rows * ranks, shuffle=True))
    checkpointer = td.Checkpointer(
        folder / "run", model=model, optimizer=optimizer, loader=loader, every=every
    )

    def steps() -> Iterator[None]:
        for _ in loader.epochs(10**9):
            for x, y in loader:
                optimizer.zero_grad()
                strategy.backward(F.cross_entropy(model(x), y))
                optimizer.step()
                checkpointer.step()
                yield

    return strategy, checkpointer, steps


def train(folder: Path, name: str, ranks: str) -> None:
    strategy, checkpointer, steps = _set_up(folder, name, int(ranks), every=100)

    def loop() -> None:
        for _ in steps():
            _note(folder, step=checkpointer.steps, ranks=strategy.world_size)

    checkpointer.run(loop)


def take_turns(folder: Path, name: str, is_watched: str) -> None:
    """Makes as many steps as the chief reads from a pipe, and answers with its peak memory."""
    strategy, checkpointer, steps = _set_up(folder, name, 2, every=None)

    def loop() -> None:
        stream = steps()
        while count := strategy.broadcast(strategy.is_chief and int((folder / "turn").read_text())):
            for _ in range(count):
                next(stream)
            if strategy.is_chief:
                (folder / "turn").write_text(str(megabytes("VmHWM")))

    checkpointer.run(loop) if is_watched else loop()


def be_joined(folder: Path) -> None:
    """A third of the state is weights, and the rest Adam's moments. The steps themselves take no time."""
    import torchdist as td

    strategy = td.get_strategy(device="cpu")
    model = nn.ParameterList(torch.zeros(JOINED_BYTES // 3 // 4 // 40) for _ in range(40))
    model, optimizer = strategy.prepare(model, optimizer_for(model))
    checkpointer = td.Checkpointer(folder / "run", model=model, optimizer=optimizer)

    def loop() -> None:
        if checkpointer.steps == 0:
            strategy.backward(sum(each.sum() for each in model))
            optimizer.step()
        while True:
            checkpointer.step()
            _note(folder, ranks=strategy.world_size)
            if strategy.world_size == 3:
                break
            time.sleep(0.01)
        source = torch.ones(JOINED_BYTES // 4)
        for _ in range(3):  # into new memory, as a joiner's is
            strategy.barrier()
            start = time.perf_counter()
            if strategy.rank == 0:
                dist.send(source, 2)
            elif strategy.rank == 2:
                dist.recv(torch.empty_like(source), 0)
                _note(folder, sending=time.perf_counter() - start)

    checkpointer.run(loop)


def train_with_torchft(folder: Path, name: str) -> None:
    """One replica group of one rank. Its batch stays the same, so the job's shrinks when one is lost."""
    from datetime import timedelta

    import torchft

    workload, store = WORKLOADS[name], dist.TCPStore("127.0.0.1", 0, is_master=True)
    model, (x, y) = workload.model(), workload.batch(0)
    optimizer = optimizer_for(model)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=5)),
        lambda state: (model.load_state_dict(state[0]), optimizer.load_state_dict(state[1])),
        lambda: (model.state_dict(), optimizer.state_dict()),
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
    )
    # Its DistributedDataParallel fails an assertion in the survivor when a transfer over gloo breaks.
    stepper, parameters = torchft.Optimizer(manager, optimizer), list(model.parameters())
    while True:
        stepper.zero_grad()
        F.cross_entropy(model(x), y).backward()
        manager.allreduce(flat := torch.cat([each.grad.view(-1) for each in parameters])).wait()
        for parameter, gradient in zip(
            parameters, flat.split([each.numel() for each in parameters]), strict=True
        ):
            parameter.grad = gradient.view_as(parameter)
        stepper.step()
        _note(folder, step=manager.batches_committed() / 2, ranks=manager.num_participants())


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
