"""A GPT-2-sized model in bf16 on real GPUs: beside the plain loop on one, and beside DDP on several."""

import copy
import functools
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td
from benchmarks import gpu_memory, gpu_tables
from benchmarks.harness import Row, interleave, show_ratios
from tests.gpu import standin


class Size(NamedTuple):
    words: int
    width: int
    layers: int
    tokens: int
    rows: int  # for each rank
    rounds: int
    steps: int


GPT_2 = Size(words=50_304, width=768, layers=12, tokens=1024, rows=8, rounds=7, steps=10)
SMALL = Size(words=1024, width=128, layers=2, tokens=64, rows=8, rounds=11, steps=40)  # bound by its host
TOY = Size(
    words=64, width=64, layers=1, tokens=8, rows=2, rounds=1, steps=2
)  # to try this file without a GPU


class Language(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(size.words, size.width), nn.Embedding(size.tokens, size.width)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                size.width, size.width // 64, 4 * size.width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(size.layers)
        )
        self.norm = nn.LayerNorm(size.width)
        # No buffer, which DDP would broadcast at every step.
        self.mask = nn.Transformer.generate_square_subsequent_mask(size.tokens, torch.device("cuda"))

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss."""
        hidden = self.words(tokens[:, :-1]) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return F.cross_entropy(
            F.linear(self.norm(hidden), self.words.weight).flatten(0, 1), tokens[:, 1:].ravel()
        )


def _loader(size: Size, replicas: int) -> DataLoader[tuple[Tensor, ...]]:
    rows = size.rows * replicas
    shape, generator = (rows * size.steps, size.tokens + 1), torch.Generator().manual_seed(0)
    return DataLoader(TensorDataset(torch.randint(size.words, shape, generator=generator)), rows)


def _round(loader: Iterable[list[Tensor]], step: Callable[[Tensor], object]) -> Callable[[], None]:
    """Several steps and then one wait, so that the host can run ahead as it does in training."""

    def run() -> None:
        for (tokens,) in loader:
            step(tokens)
        torch.cuda.synchronize()

    return run


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def _peer(model: nn.Module, size: Size, device: torch.device) -> Callable[[], None]:
    optimizer = _adamw(model)

    def step(tokens: Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens.pin_memory().to(device, non_blocking=True))
        loss.backward()
        optimizer.step()

    return _round(_loader(size, 1), step)


def _ours(strategy: td.Strategy, model: nn.Module, size: Size, case: str) -> Callable[[], None]:
    model, optimizer = strategy.prepare(
        model, _adamw(model), precision="bf16", shard_update=case == "shard_update"
    )

    def step(tokens: Tensor) -> None:
        optimizer.zero_grad()
        strategy.backward(model(tokens), count=(tokens >= 0).sum() if case == "count on the GPU" else None)
        optimizer.step()

    loader = strategy.distribute(_loader(size, strategy.num_replicas))
    return _round(loader, (lambda tokens: strategy.run(step, tokens)) if case == "run" else step)


def _compare(strategy: td.Strategy, size: Size, targets: dict[str, float | None]) -> list[Row]:
    start = Language(size).to(strategy.device)
    peers: nn.Module = copy.deepcopy(start)
    if strategy.world_size > 1:
        peers = DistributedDataParallel(peers, gradient_as_bucket_view=True)
    peer, rows = _peer(peers, size, strategy.device), []
    for case, target in targets.items():
        contenders = {"ours": _ours(strategy, copy.deepcopy(start), size, case), "peer": peer}
        times = interleave(contenders, size.rounds, 1, strategy.barrier)
        ours, theirs = ([each / size.steps for each in times[name]] for name in contenders)
        rows.append(Row(case, ours, theirs, target))
    return rows


def _checkpoints(strategy: td.Strategy, size: Size) -> list[Row]:
    """The loop's stall in a save of weights and Adam's moments, and the time until it is stored."""
    model = Language(size)
    model, optimizer = strategy.prepare(model, _adamw(model))
    strategy.backward(model(torch.zeros(1, size.tokens + 1, dtype=torch.int64, device=strategy.device)))
    optimizer.step()
    stalls: dict[str, list[float]] = {"ours": [], "peer": []}
    with tempfile.TemporaryDirectory() as folder:
        checkpointer = td.Checkpointer(f"{folder}/ours", model=model, optimizer=optimizer, keep=1)
        # At its fastest: it too keeps its copy on the host between saves, in pinned memory.
        writer = dcp.FileSystemWriter(f"{folder}/peer", cache_staged_state_dict=True)

        def ours() -> Callable[[], object]:
            checkpointer.save()
            return checkpointer.wait

        def peer() -> Callable[[], object]:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            return dcp.async_save(state, storage_writer=writer, no_dist=True).result

        def store(save: Callable[[], Callable[[], object]]) -> None:
            start, wait = time.perf_counter(), save()
            torch.cuda.synchronize()
            stalls[save.__name__].append(time.perf_counter() - start)
            wait()

        whole = interleave({save.__name__: functools.partial(store, save) for save in (ours, peer)}, 3, 1)
    return [
        Row("the stall in the first save", stalls["ours"][:1], stalls["peer"][:1]),
        Row("the stall in a later save", stalls["ours"][1:], stalls["peer"][1:]),
        Row("a save, until it is stored", whole["ours"], whole["peer"]),
    ]


def main() -> None:
    size = TOY if standin.is_active() else GPT_2
    where = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    if standin.is_active():
        print("This is the stand-in, with a toy model: the times below mean nothing.")
    with td.OneDeviceStrategy(device="cuda:0") as strategy:
        for name, each in {"GPT-2": size, "A small model": TOY if size is TOY else SMALL}.items():
            rows = _compare(
                strategy, each, {"the README's loop": 1 / 1.01 if each is GPT_2 else None, "run": None}
            )
            show_ratios(f"{name} under one_device on {where}", "plain", rows)
        show_ratios("GPT-2's checkpoints", "async_save", _checkpoints(strategy, size))
        show_ratios("Tables", "the peer", gpu_tables.compare(strategy, size is TOY))
    if size is not TOY:
        gpu_memory.main()
    if (gpus := torch.cuda.device_count()) > 1:
        torch.cuda.empty_cache()
        cases: dict[str, float | None] = dict.fromkeys(
            ["the README's loop", "count on the GPU", "shard_update"]
        )
        rows = td.launch(_compare, size, cases, replicas=gpus, device="cuda")[0]
        show_ratios(f"mirrored on {gpus} of {where}", "DDP", rows)
