"""One loop with any of the features that must work together, and drawn ones."""

import random

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td
from tests.strategies import loops
from tests.strategies.plain import Plain

FEATURES = ("shard_update", "tables", "growing", "checkpoints", "compile", "run")
# fp16 comes last, since a strategy scales every later loss too.
CASES = [
    *([each] for each in FEATURES),
    [*FEATURES],
    ["bf16"],
    ["bf16", *FEATURES],
    ["fp16"],
    ["fp16", *FEATURES],
]
# With momentum, td.optim matches torch only if every batch uses every row.
RULES = {"SGD": {"lr": 0.05, "momentum": 0.5}, "Adagrad": {"lr": 0.03, "initial_accumulator_value": 0.1}}
KEY_STEP = 1 << 60  # between the raw ids of a growing table


class Model(nn.Module):
    def __init__(self, features, is_plain):
        super().__init__()
        kind = td.ShardedEmbedding if "tables" in features and not is_plain else nn.Embedding
        self.table = kind.from_pretrained(torch.randn(5, 6), freeze=False)
        self.blocks = nn.Sequential(
            loops.mlp(nn.BatchNorm1d(9)), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))
        )
        self.grows = "growing" in features and not is_plain
        with torch.random.fork_rng([]):
            self.keyed = (
                td.ShardedEmbedding(None, 6, std=0.0)
                if self.grows
                else nn.Embedding.from_pretrained(torch.zeros(3, 6), freeze=False)
            )

    def forward(self, x, ids):
        return self.blocks(x + self.table(ids % 5) + self.keyed(ids % 3 * (KEY_STEP if self.grows else 1)))


def prepared(strategy, features, backend="aot_eager", rule="SGD"):
    """The model, what to call it through, and its optimizer."""
    torch.manual_seed(0)
    model = Model(features, is_plain := isinstance(strategy, Plain))
    if "tensor_parallel" in features and not is_plain:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model.blocks[1].to(strategy.device), strategy.device_mesh["tensor"], plan)
    optimizer = getattr(td.optim if model.grows else torch.optim, rule)(model.parameters(), **RULES[rule])
    sharding = {name: name in features for name in ("shard_update", "shard_weights")}
    precision = next((each for each in features if "16" in each), None)
    strategy.prepare(model, optimizer, precision=precision, **sharding)
    compiles = "compile" in features and not is_plain
    dynamic = False if {"tensor_parallel", "shard_weights"} <= {*features} else None  # as the manual says
    return model, torch.compile(model, backend=backend, dynamic=dynamic) if compiles else model, optimizer


def change_in(weights):
    """From the first weights."""
    torch.manual_seed(0)
    start = Model([], True).state_dict()
    return torch.cat([(weights[name].cpu() - start[name]).ravel() for name in start if "tracked" not in name])


def with_features(strategy, features, folder, backend="aot_eager"):
    """The change in the weights. With checkpoints, it stops half way and goes on with new objects."""
    is_plain = isinstance(strategy, Plain)
    saves = "checkpoints" in features and not is_plain
    for stop in (4, None) if saves else (None,):
        model, forward, optimizer = prepared(strategy, features, backend)
        x, y = loops.rows(46)
        loader = strategy.distribute(DataLoader(TensorDataset(x, torch.arange(46), y), 16))

        def step(x, ids, y, model=model, forward=forward, optimizer=optimizer):
            optimizer.zero_grad()
            strategy.backward(nn.functional.cross_entropy(forward(x, ids), y) / 4)
            strategy.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()

        saver = None
        if saves:
            objects = {"model": forward, "optimizer": optimizer, "loader": loader}
            saver = td.Checkpointer(f"{folder}/{'+'.join(features)}", **objects)
            assert saver.restore() == (stop is None)
        for batch in (batch for _ in (loader.epochs(2) if saver else range(2)) for batch in loader):
            strategy.run(step, *batch) if "run" in features and not is_plain else step(*batch)
            if saver:
                saver.step()
                if saver.steps == stop:
                    saver.save()
                    saver.wait()
                    break
    return change_in(strategy.state_dict(model))


def check(features, change, expected=None):
    """Against one process at full precision, from which 16 bits differ by their own rounding."""
    expected = with_features(Plain(), features, None) if expected is None else expected
    exact = 1e-9 if expected.dtype == torch.float64 else 1e-5
    tolerance = 0.02 if "bf16" in features else 0.003 if "fp16" in features else exact
    error = float((change - expected).abs().max() / expected.abs().max())
    assert error < tolerance, (features, error)
    assert not any("16" in each for each in features) or error


def drawn(strategy, prepare, seed):
    draw, width = random.Random(seed), 6
    layers = []
    for _ in range(draw.randint(1, 4)):
        layers.append(nn.Linear(width, width := draw.choice([3, 8, 21]), bias=False))
        layers += draw.choice([[], [nn.LayerNorm(width)], [nn.BatchNorm1d(width, eps=0.1)], [nn.PReLU()]])
        layers.append(draw.choice([nn.Tanh, nn.GELU])())
    model = nn.Sequential(*layers, nn.Linear(width, 3))
    model[0].requires_grad_(draw.random() < 0.8)
    kind = draw.choice([torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop, td.optim.Adagrad])
    options = {} if kind is torch.optim.SGD else {"eps": 1e-3}
    model, optimizer = prepare(
        model, kind(model.parameters(), 0.01, **options), shard_update=draw.random() < 0.5
    )
    size = draw.randint(2, 13)
    source = loops.loader(
        size * draw.randint(1, 4) + draw.choice([0, *range(2, size)]), size, shuffle=draw.random() < 0.5
    )
    window, clips, by_sum = draw.randint(1, 3), draw.random() < 0.5, draw.random() < 0.3
    ignores_from, smoothing = draw.choice([1, 3, 100]), draw.choice([0.0, 0.1])
    weight, has_penalty = draw.choice([None, [0.5, 1.0, 2.0]]), draw.random() < 0.3
    for step, (x, y) in enumerate(
        loops.epochs(strategy, list(source) if draw.random() < 0.3 else source), start=1
    ):
        reduction = "sum" if by_sum else "mean"
        logits = model(x)
        y = y.masked_fill(y == 0, -100) if step >= ignores_from else y
        loss = nn.functional.cross_entropy(
            logits, y, weight and logits.new_tensor(weight), reduction=reduction, label_smoothing=smoothing
        )
        strategy.backward(
            loss + logits.square().mean() if has_penalty and not by_sum else loss, reduction=reduction
        )
        if step % window == 0:
            if clips:
                strategy.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad(draw.random() < 0.5)


def run_drawn(strategy, seed):
    return loops.run_loop(strategy, lambda strategy, prepare: drawn(strategy, prepare, seed), False)
