"""A step on XLA's devices, beside a hand-written SPMD loop. It needs the XLA environment."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch import Tensor
from torch_xla.debug import metrics

import torchdist as td
from benchmarks.harness import Row, interleave, megabytes, show, show_ratios
from benchmarks.workloads import WORKLOADS, Workload

ROUNDS = 9
Step = Callable[[], None]


def _batches(workload: Workload, devices: int) -> Iterator[list[Tensor]]:
    return itertools.repeat(
        [torch.cat(parts) for parts in zip(*map(workload.batch, range(devices)), strict=True)]
    )


def _ours(strategy: td.Strategy, workload: Workload) -> tuple[Step, torch.nn.Module]:
    model = workload.model()
    model, optimizer = strategy.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5))
    batches = iter(strategy.distribute(_batches(workload, strategy.num_replicas)))

    def step() -> None:
        x, y = next(batches)
        optimizer.zero_grad()
        strategy.backward(F.cross_entropy(model(x), y))
        optimizer.step()

    return step, model


def _by_hand(devices: int, workload: Workload) -> tuple[Step, torch.nn.Module]:
    """With the step count on the device, or Adam would compile in every step."""
    device, mesh = torch_xla.device(), xs.Mesh(np.arange(devices), (devices,), ("data",))
    model = workload.model().to(device)
    optimizer, batches = (
        torch.optim.AdamW(model.parameters(), 1e-5, capturable=True),
        _batches(workload, devices),
    )
    specs = [xs.ShardingSpec(mesh, ("data", *[None] * dims)) for dims in (len(workload.row_shape), 0)]

    def step() -> None:
        x, y = (
            xm.send_cpu_data_to_device(each, device, spec)[0]
            for each, spec in zip(next(batches), specs, strict=True)
        )
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        torch_xla.sync()

    return step, model


def _compilations(step: Step) -> int:
    before = metrics.counter_value("UncachedCompile") or 0
    for _ in range(6):
        step()
    return metrics.counter_value("UncachedCompile") - before


def _repeated(step: Step, count: int) -> Step:
    def steps() -> None:
        for _ in range(count):
            step()
        xm.wait_device_ops()

    return steps


def main() -> None:
    strategy, rows = td.get_strategy("tpu"), []
    for name in ("MLP", "digits MLP"):
        workload = WORKLOADS[name]
        ours, model = _ours(strategy, workload)
        counts = [_compilations(ours)]
        theirs, other = _by_hand(strategy.num_replicas, workload)
        counts.append(_compilations(theirs))
        times = interleave(
            {"ours": _repeated(ours, workload.steps), "peer": _repeated(theirs, workload.steps)}, ROUNDS, 1
        )
        start, mine, peers = (
            torch.cat([p.detach().cpu().view(-1) for p in each.parameters()])
            for each in (workload.model(), model, other)
        )
        if (mine - peers).norm() > 0.01 * (peers - start).norm():
            raise RuntimeError("The two loops ended in different weights.")
        by_step = [[each / workload.steps for each in times[who]] for who in ("ours", "peer")]
        rows.append(Row(name, *by_step, 1 / 1.05, f"compilations: {counts[0]} and {counts[1]}"))
    show_ratios(f"A step on {strategy.num_replicas} XLA devices", "by hand", rows)
    sizes = []
    for _ in range(4):
        _repeated(ours, 500)()
        sizes.append(f"{megabytes('VmRSS'):.1f} MB")
    show("Resident memory, digits MLP", [f"{500 * number} more steps" for number in range(1, 5)], [sizes])
