"""Saving and restoring 1 GB on 2 ranks, beside torch.distributed.checkpoint."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import torchdist as td
from benchmarks.harness import Row, interleave, megabytes, show, show_ratios
from benchmarks.workloads import WORKLOADS, optimizer_for

ROUNDS = 7


def _gigabyte(strategy: td.Strategy) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Weights and Adam's two moments."""
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20)))
    model, optimizer = strategy.prepare(model, optimizer_for(model))
    strategy.backward(model(torch.randn(2, 2048, device=strategy.device)).mean())
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def save_and_restore(strategy: td.Strategy, folder: str) -> dict[str, Any]:
    """Given a URL, the peer takes its fsspec writer and reader."""
    files, root = fsspec.core.url_to_fs(folder)
    model, optimizer = _gigabyte(strategy)
    checkpointer = td.Checkpointer(f"{folder}/ours", model=model, optimizer=optimizer, keep=1)
    stalls, numbers, latest = [], itertools.count(), []

    def save() -> None:
        start = time.perf_counter()
        checkpointer.save()
        stalls.append(time.perf_counter() - start)
        checkpointer.wait()

    def peers_state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def peer_save() -> None:
        latest.append(f"{folder}/peer{next(numbers)}")
        dcp.save(peers_state(), checkpoint_id=latest[-1])
        if len(latest) > 1 and strategy.is_chief:  # as ours drops the one before
            files.invalidate_cache()
            files.rm(latest[-2], recursive=True)

    def peer_restore() -> None:
        dcp.load(state := peers_state(), checkpoint_id=latest[-1])
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def on_all(work: Callable[[], object]) -> Callable[[], object]:
        return lambda: (work(), strategy.barrier())

    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    save()
    checkpointer.restore()
    extra = megabytes("VmHWM") - before
    saves = interleave({"ours": on_all(save), "peer": on_all(peer_save)}, ROUNDS, 1)
    loads = interleave({"ours": on_all(checkpointer.restore), "peer": on_all(peer_restore)}, ROUNDS, 1)
    files.invalidate_cache()
    share = sum(map(files.size, files.glob(f"{root}/ours/*/rank-00000.safetensors"))) / 2**20
    return {"saves": saves, "loads": loads, "stalls": stalls, "extra": extra, "share": share}


def _between_saves(strategy: td.Strategy, folder: Path) -> tuple[float, float]:
    """The seconds in `checkpointer.step()`, and in a whole step."""
    workload = WORKLOADS["MLP"]
    model = workload.model()
    model, optimizer = strategy.prepare(model, optimizer_for(model))
    x, y = (tensor.to(strategy.device) for tensor in workload.batch(strategy.rank))
    checkpointer, inside, steps = td.Checkpointer(folder, model=model, optimizer=optimizer), [], []
    with checkpointer.watch():
        for _ in range(60):
            start = time.perf_counter()
            optimizer.zero_grad()
            strategy.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            middle = time.perf_counter()
            checkpointer.step()
            inside.append(time.perf_counter() - middle)
            steps.append(time.perf_counter() - start)
    # The faster rank's wait would otherwise come at the next backward, so the slower one's time is the cost.
    return statistics.median(strategy.reduce(torch.tensor(inside), "min").tolist()), statistics.median(steps)


def report(title: str, found: dict[str, Any]) -> None:
    saves, loads = found["saves"], found["loads"]
    rows = [
        Row("save, until it is stored", saves["ours"], saves["peer"], 1.0),
        Row("the loop's stall in a save", found["stalls"][-ROUNDS:], saves["peer"], 3.0),
        Row("the stall in the first save", found["stalls"][:1] * ROUNDS, saves["peer"], 3.0),
        Row("restore (ours verifies checksums)", loads["ours"], loads["peer"], 1.0),
    ]
    show_ratios(title, "torch.distributed.checkpoint", rows)
    show(
        "Memory",
        ["rise in the peak", "the rank's share"],
        [[f"{found[key]:.0f} MB" for key in ("extra", "share")]],
    )


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        report("1 GB of state on 2 ranks", td.launch(save_and_restore, scratch)[0])
        inside, step = td.launch(_between_saves, Path(scratch, "idle"))[0]
    show(
        "Between saves", ["step()", "of the MLP's step"], [[f"{inside * 1e6:.0f} µs", f"{inside / step:.2%}"]]
    )
