"""A training step beside tuned DistributedDataParallel, and one_device beside the plain loop."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td
from benchmarks.harness import Row, interleave, megabytes, show, show_ratios
from benchmarks.workloads import WORKLOADS, Workload, optimizer_for

ROUNDS = {2: 21, 4: 9}  # by ranks
# Of the distance that the weights travelled. Summing in another order costs this much in float32.
MAX_DRIFT = 0.01

Settings = dict[str, Any]
CASES: list[tuple[str, int, list[tuple[Settings, float | None]]]] = [
    ("MLP", 2, [({}, 1.25), ({"shard_update": True}, 1.5), ({"transport": "gloo"}, 0.97)]),
    ("digits MLP", 2, [({}, 1.5), ({"transport": "gloo"}, None)]),
    ("convnet", 2, [({"sync_batchnorm": False}, 1.0), ({}, None)]),
    ("transformer", 2, [({}, 1.0), ({"shard_update": True}, None)]),
    ("MLP", 4, [({}, 1.0), ({"shard_update": True}, None)]),
    ("digits MLP", 4, [({}, 1.0)]),
]


def _step(
    model: nn.Module, optimizer: torch.optim.Optimizer, backward: Callable[[Tensor], object], batches: Any
) -> Callable[[], None]:
    def step() -> None:
        x, y = next(batches)
        optimizer.zero_grad()
        backward(F.cross_entropy(model(x), y))
        optimizer.step()

    return step


def _contender(strategy: td.Strategy, workload: Workload, settings: Settings | None) -> tuple[Any, ...]:
    """The model, its optimizer and its step: ours with those settings, or with None tuned DDP's."""
    model = workload.model().to(strategy.device)
    optimizer = optimizer_for(model)
    batches = itertools.repeat([tensor.to(strategy.device) for tensor in workload.batch(strategy.rank)])
    if settings is None:
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        step = _step(wrapped, optimizer, Tensor.backward, batches)
    else:
        options = dict(settings)
        ours = td.MirroredStrategy(transport=options.pop("transport", "auto"))
        ours.prepare(model, optimizer, **options)
        step = _step(model, optimizer, ours.backward, batches)
    if strategy.device.type == "cuda":
        return model, optimizer, lambda: (step(), torch.cuda.synchronize())
    return model, optimizer, step


def _weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def _describe(settings: Settings) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items()) or "defaults"


def _race(strategy: td.Strategy, name: str, entries: list[tuple[Settings, float | None]]) -> list[Row]:
    workload = WORKLOADS[name]
    racers = {_describe(settings): _contender(strategy, workload, settings) for settings, _ in entries}
    racers["peer"] = _contender(strategy, workload, None)
    times = interleave(
        {key: racer[2] for key, racer in racers.items()},
        ROUNDS[strategy.world_size],
        workload.steps,
        strategy.barrier,
    )
    peers, rows = _weights(racers["peer"][0]), []
    for settings, target in entries:
        key = _describe(settings)
        drift = float((_weights(racers[key][0]) - peers).norm() / (peers - _weights(workload.model())).norm())
        normalises = any(isinstance(module, nn.BatchNorm2d) for module in racers[key][0].modules())
        if normalises and settings.get("sync_batchnorm", True):
            note = "DDP's statistics are local"
        elif drift > MAX_DRIFT:
            raise AssertionError(
                f"{name}, {key}: the weights differ from DDP's by {drift:.2g} of their travel"
            )
        else:
            note = f"weights within {drift:.0e}"
        rows.append(
            Row(f"{name}, {strategy.world_size} ranks, {key}", times[key], times["peer"], target, note)
        )
    return rows


def _race_alone(strategy: td.Strategy, name: str) -> Row:
    workload, steps, models = WORKLOADS[name], {}, {}
    dataset = TensorDataset(*(torch.cat([tensor] * 32) for tensor in workload.batch(0)))
    for key in ("ours", "peer"):
        model = models[key] = workload.model()
        optimizer, loader = optimizer_for(model), DataLoader(dataset, workload.rows)
        if key == "ours":
            strategy.prepare(model, optimizer)
        passes = itertools.repeat(strategy.distribute(loader) if key == "ours" else loader)
        backward = strategy.backward if key == "ours" else Tensor.backward
        steps[key] = _step(model, optimizer, backward, itertools.chain.from_iterable(passes))
    times = interleave(steps, 10 * workload.steps, 4)  # short turns, since the difference is below the drift
    assert torch.equal(_weights(models["ours"]), _weights(models["peer"]))
    return Row(f"{name}, with a DataLoader", times["ours"], times["peer"], 0.97, "weights identical")


def _memory(strategy: td.Strategy, settings: Settings | None) -> tuple[float, float]:
    """The rise in peak resident memory, and the optimizer's state, in MB."""

    _contender(strategy, WORKLOADS["digits MLP"], settings)[2]()  # loads the code
    before = megabytes("VmRSS")
    _, optimizer, step = _contender(strategy, WORKLOADS["MLP"], settings)
    for _ in range(20):
        step()
    state = sum(value.nbytes for entry in optimizer.state.values() for value in entry.values())
    return megabytes("VmHWM") - before, state / 2**20


def main() -> None:
    rows = [
        row for name, ranks, entries in CASES for row in td.launch(_race, name, entries, replicas=ranks)[0]
    ]
    show_ratios("One training step", "tuned DDP", rows)
    alone = [
        td.launch(_race_alone, name, replicas=1, strategy="one_device", device="cpu")[0]
        for name in ("MLP", "digits MLP")
    ]
    show_ratios("one_device", "plain loop", alone)
    cells = []
    for settings in (None, {}, {"shard_update": True}, {"transport": "gloo"}):
        peak, state = max(td.launch(_memory, settings))
        cells.append(
            ["tuned DDP" if settings is None else _describe(settings), f"{peak:.0f}", f"{state:.0f}"]
        )
    show(
        "Memory of a rank: MLP, 2 ranks, 40 MB of gradients",
        ["case", "peak resident, MB", "optimizer state, MB"],
        cells,
    )
