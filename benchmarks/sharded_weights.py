"""Sharded weights beside stock FSDP2 over gloo, with the same units: a step's time, and memory."""

import ctypes
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchdist as td
from benchmarks.harness import Row, interleave, megabytes, show, show_ratios

ROUNDS, STEPS = 15, 3
MAX_DRIFT = 0.01  # of the distance that the weights travelled
TARGETS = {"auto": 1.1, "gloo": 0.97}


def blocks(count: int = 5) -> nn.Module:
    """8 MiB each."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(count))
    )


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 6}
    return LlamaForCausalLM(LlamaConfig(vocab_size=4096, tie_word_embeddings=True, use_cache=False, **sizes))


MODELS: dict[str, Callable[[], nn.Module]] = {"blocks": blocks, "Llama": llama}


def _loss(model: nn.Module, rank: int) -> Callable[[], Tensor]:
    generator = torch.Generator().manual_seed(rank)
    if hasattr(model, "config"):
        tokens = torch.randint(4096, (1, 64), generator=generator)
        return lambda: model(tokens, labels=tokens).loss
    x, y = torch.randn(2, 64, 512, generator=generator)
    return lambda: F.mse_loss(model(x), y)


def _step(strategy: td.Strategy, model: Any, way: str) -> Callable[[], None]:
    """`way` is "FSDP2", "DDP", or one of our transports."""
    backward: Callable[[Tensor], object] = Tensor.backward
    if way == "FSDP2":
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
        for unit in (*(model.model.layers if hasattr(model, "config") else model), model):
            fully_shard(unit, mesh=mesh)
    elif way == "DDP":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if way in TARGETS:
        strategy.prepare(model, optimizer, shard_weights=True)
        backward = strategy.backward
    loss = _loss(model, strategy.rank)

    def step() -> None:
        optimizer.zero_grad()
        backward(loss())
        optimizer.step()

    return step


def _weights(model: Any) -> Tensor:
    parts = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in parts])


def _race(strategy: td.Strategy, name: str, transport: str) -> Row:
    models = {way: MODELS[name]() for way in (transport, "FSDP2")}
    steps = {way: _step(strategy, model, way) for way, model in models.items()}
    times = interleave(steps, ROUNDS, STEPS, strategy.barrier)
    ours, peers = map(_weights, models.values())
    if (drift := float((ours - peers).norm() / (peers - _weights(MODELS[name]())).norm())) > MAX_DRIFT:
        raise AssertionError(f"{name}: the weights differ from FSDP2's by {drift:.2g} of their travel")
    case = f"{name}, 2 ranks, transport={transport}"
    return Row(case, times[transport], times["FSDP2"], TARGETS[transport], f"weights within {drift:.0e}")


def _training_peak(strategy: td.Strategy, way: str) -> float:
    """Above what the process held with all its code loaded. Shared memory counts, in every rank."""
    _step(strategy, blocks(1), way)()
    start, step = megabytes("VmRSS"), _step(strategy, blocks(16), way)
    Path("/proc/self/clear_refs").write_text(
        "5"
    )  # so that the whole model, before it is sharded, does not count
    for _ in range(4):
        step()
    return megabytes("VmHWM") - start


def _building_peak(strategy: td.Strategy, source: str | None) -> tuple[float, float]:
    """The model's size, and this rank's own memory until it is sharded."""
    from transformers import AutoModelForCausalLM

    strategy.prepare(llama(), shard_weights=True)
    ctypes.CDLL(None).malloc_trim(0)
    seen, is_over = [megabytes("RssAnon")], threading.Event()

    def watch() -> None:
        while not is_over.wait(0.002):
            seen.append(megabytes("RssAnon"))

    (watcher := threading.Thread(target=watch)).start()
    with strategy.building():
        model = (
            _large_llama()
            if source is None
            else AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        )
    size = sum(each.nbytes for each in model.parameters()) / 2**20
    strategy.prepare(model, shard_weights=True)
    is_over.set()
    watcher.join()
    return size, max(seen) - seen[0]


def _large_llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
    }
    return LlamaForCausalLM(LlamaConfig(vocab_size=32000, **sizes))


def time_steps() -> None:
    rows = [
        td.launch(_race, name, transport, transport=transport, device="cpu")[0]
        for name in MODELS
        for transport in TARGETS
    ]
    show_ratios("A step with sharded weights", "FSDP2", rows)


def measure_training() -> None:
    # glibc then gives each large block back at once, so that the figure is what is live.
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="131072"):
        peaks = {
            way: max(td.launch(_training_peak, way, replicas=4, device="cpu"))
            for way in ("auto", "FSDP2", "DDP")
        }
    ratio = peaks["auto"] / peaks["FSDP2"]
    cells = [
        *(f"{each:.0f}" for each in peaks.values()),
        f"{ratio:.2f}",
        f"1.1 {'met' if ratio <= 1.1 else 'MISSED'}",
    ]
    show(
        "Peak MiB a rank: 128 MiB of weights, 4 ranks",
        ["torchdist", "FSDP2", "DDP", "of FSDP2's", "target"],
        [cells],
    )


def measure_building() -> None:
    cells = []
    with tempfile.TemporaryDirectory() as folder:
        _large_llama().to(torch.bfloat16).save_pretrained(folder)
        for case, source in {"random weights": None, "from_pretrained, bf16 to float32": folder}.items():
            (size, _), *_ = found = td.launch(_building_peak, source, replicas=4, device="cpu")
            peak, limit = max(each[1] for each in found), size / 4 + size / 4
            cells.append(
                [case, f"{size:.0f}", f"{peak:.0f}", f"{limit:.0f} {'met' if peak < limit else 'MISSED'}"]
            )
    show("building() on 4 ranks, in MiB", ["case", "model", "a rank's own peak", "target"], cells)


def main() -> None:
    time_steps()
    measure_training()
    measure_building()
