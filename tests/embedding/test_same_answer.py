"""Seeded models with tables, against nn.Embedding and nn.EmbeddingBag in one process."""

import contextlib
import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchdist as td
from tests import pool
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import DEVICES, SETUPS, TOLERANCE, assert_same
from torchdist.embedding import kernels

ROWS = 23


class Lazily(torch.optim.Optimizer):
    """The dense reference for what torch lacks: applies `rule` to the rows of a sparse gradient."""

    def __init__(self, parameters, rule):
        super().__init__(parameters, {"lr": 0.1})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for table in self.param_groups[0]["params"]:
            if table.grad is not None:
                gradient, state = (
                    table.grad.coalesce(),
                    self.state[table].setdefault("kept", torch.zeros_like(table)),
                )
                for row, values in zip(gradient.indices()[0], gradient.values(), strict=True):
                    table[row] -= 0.1 * self.rule(values, table[row], state[row])


def rowwise(gradient, row, squares):
    return gradient / (squares.add_(gradient.square().mean()).sqrt() + 1e-10)


def nesterov(gradient, row, velocity):
    gradient = gradient + 0.01 * row
    return gradient + 0.9 * velocity.mul_(0.9).add_(gradient)


def same(kind, **options):
    return (lambda parameters: kind(parameters, **options),) * 3


NESTEROV = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
ADAGRAD = {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.1}
# Whether gradients are sparse; then our optimizer, and the oracle's for tables and for the rest.
OPTIMIZERS = {
    "td.SGD": (False, lambda p: td.optim.SGD(p, 0.1), *same(torch.optim.SGD, lr=0.1)[1:]),
    "td.SGD nesterov": (
        True,
        lambda p: td.optim.SGD(p, **NESTEROV),
        lambda p: Lazily(p, nesterov),
        lambda p: torch.optim.SGD(p, **NESTEROV),
    ),
    "td.Adagrad": (
        False,
        lambda p: td.optim.Adagrad(p, **ADAGRAD),
        *same(torch.optim.Adagrad, **ADAGRAD)[1:],
    ),
    "td.RowwiseAdagrad": (
        True,
        lambda p: td.optim.RowwiseAdagrad(p, 0.1),
        lambda p: Lazily(p, rowwise),
        lambda p: torch.optim.Adagrad(p, 0.1),
    ),
    "td.Adam": (
        True,
        lambda p: td.optim.Adam(p, 0.02),
        lambda p: torch.optim.SparseAdam(p, 0.02),
        lambda p: torch.optim.Adam(p, 0.02),
    ),
    "torch.AdamW": (False, *same(torch.optim.AdamW, lr=0.02)),
    "torch.SGD sparse": (True, *same(torch.optim.SGD, lr=0.1, momentum=0.9)),
    "torch.Adagrad sparse": (True, *same(torch.optim.Adagrad, lr=0.1)),
}


def draw_tables(draw):
    specs = {}
    for number in range(draw.randint(1, 4)):
        rows = draw.choice([1, 2, 7, 50, 5000])
        specs[f"table{number}"] = {
            "rows": rows,
            "width": draw.choice([1, 3, 8, 37]),
            "kind": draw.choice(["ids", "ids", "sum", "mean", "weighted", "learnt weights", "square bags"]),
            "padding_idx": draw.choice([None, None, 0, -1]),
            "mode": draw.choice(["distributed", "distributed", "auto", "first", "last"]),
            "shape": draw.choice([(), (3,), (2, 2)]),
            "frozen": number > 0 and draw.random() < 0.15,
        }
    return specs


def make_table(strategy, spec, sparse):
    values = torch.randn(spec["rows"], spec["width"], dtype=torch.float64)
    pooling = "mean" if spec["kind"] == "mean" else "sum"
    options = {"freeze": spec["frozen"], "padding_idx": spec["padding_idx"], "sparse": sparse}
    if isinstance(strategy, Plain):
        if spec["kind"] == "ids":
            return nn.Embedding.from_pretrained(values, **options)
        return nn.EmbeddingBag.from_pretrained(values, mode=pooling, **options)
    options["mode"] = {"first": "localized:0", "last": f"localized:{strategy._parts.tables.shards - 1}"}.get(
        spec["mode"], spec["mode"]
    )
    if spec["kind"] == "ids":
        return td.ShardedEmbedding.from_pretrained(values, **options)
    return td.ShardedEmbeddingBag.from_pretrained(values, pooling=pooling, **options)


def features(spec, name, rows, scale):
    """A function of each row's number alone. Bags may be empty, and so a rank may have no ids."""
    draws = [random.Random(f"{name} {row}") for row in rows]

    def ids(draw, count):
        return [int(spec["rows"] * draw.random() ** 3) for _ in range(count)]

    if spec["kind"] in ("ids", "square bags"):
        shape = spec["shape"] if spec["kind"] == "ids" else (4,)
        return (torch.tensor([ids(draw, torch.Size(shape).numel()) for draw in draws]).view(-1, *shape),)
    bags = [ids(draw, draw.choice([0, 0, 1, 2, 6])) for draw in draws]
    flat = torch.tensor(list(itertools.chain(*bags)), dtype=torch.int64)
    offsets = torch.tensor([0, *itertools.accumulate(map(len, bags))][:-1])
    if spec["kind"] in ("sum", "mean"):
        return flat, offsets
    return (
        flat,
        offsets,
        (flat + 1.0).to(scale).sin() * (scale if spec["kind"] == "learnt weights" else 1),
    )


class Model(nn.Module):
    def __init__(self, strategy, specs, sparse):
        super().__init__()
        self.specs = specs
        tables = {name: make_table(strategy, spec, sparse) for name, spec in specs.items()}
        self.tables = (nn.ModuleDict if isinstance(strategy, Plain) else td.EmbeddingCollection)(tables)
        self.heads = nn.ModuleDict(
            {name: nn.Linear(spec["width"], 2, dtype=torch.float64) for name, spec in specs.items()}
        )
        self.scale = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

    def forward(self, rows, step):
        inputs = {name: features(spec, name, rows, self.scale) for name, spec in self.specs.items()}
        if isinstance(self.tables, td.EmbeddingCollection):
            found = self.tables(inputs)
        else:
            found = {name: self.tables[name](*arguments) for name, arguments in inputs.items()}
        if step % 3 == 0:
            found.pop("table1", None)  # looked up, but of no use to the loss
        found["table0"].mul_(0.5)
        again = self.tables["table0"](*features(self.specs["table0"], "again", rows, self.scale))
        outputs = [self.heads[name](vectors.tanh()) for name, vectors in [*found.items(), ("table0", again)]]
        # Scaled down, or training would diverge and magnify rounding.
        return sum(output.view(len(rows), -1, 2).mean(1) for output in outputs) * self.scale.tanh() / 5


def clip(strategy, model):
    if not isinstance(strategy, Plain):
        return strategy.clip_grad_norm_(model.parameters(), 0.4)
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    norm = torch.cat([gradient.to_dense().view(-1) for gradient in gradients]).norm()
    for gradient in gradients:
        gradient.mul_(min(1, 0.4 / (norm + 1e-6)))
    return norm


def train(strategy, seed, optimizer_name, compiled_kernels=True, shard_update=None):
    draw = random.Random(seed)
    torch.manual_seed(seed + strategy.rank)
    sparse, ours, for_tables, for_dense = OPTIMIZERS[optimizer_name]
    model = Model(strategy, draw_tables(draw), sparse)
    if isinstance(strategy, Plain):
        optimizers = [
            for_tables(model.tables.parameters()),
            for_dense([model.scale, *model.heads.parameters()]),
        ]
    else:
        optimizers = [ours(model.parameters())]
    drawn = draw.random() < 0.5
    strategy.prepare(model, *optimizers, shard_update=drawn if shard_update is None else shard_update)
    batches = strategy.distribute(DataLoader(range(ROWS), draw.choice([2, 5, 11])))
    window, clips, set_to_none, norms = draw.choice([1, 1, 2]), draw.random() < 0.5, draw.random() < 0.7, []
    with pytest.MonkeyPatch.context() as patch:
        if not compiled_kernels:
            patch.setattr(kernels, "for_tensor", lambda tensor: kernels.reference)
        for step, rows in enumerate(itertools.chain(batches, batches), start=1):
            loss = (model(rows.tolist(), step) - rows[:, None].double().cos()).square().mean()
            with strategy.no_sync() if step % window else contextlib.nullcontext():
                strategy.backward(loss)
            if step % window == 0:
                norms += [clip(strategy, model).cpu()] if clips else []
                for optimizer in optimizers:
                    optimizer.step()
                    if step == 4:  # the state survives a round trip through its whole form
                        optimizer.load_state_dict(strategy.state_dict(optimizer))
                        model.load_state_dict(strategy.state_dict(model))
                (model if seed % 2 else optimizers[0]).zero_grad(set_to_none)
                optimizers[-1].zero_grad(set_to_none)
    return [{name: value.cpu() for name, value in strategy.state_dict(model).items()}, norms]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("setup", SETUPS)
def test_tables_match_the_plain_loop(setup, optimizer):
    first = (
        100 * list(OPTIMIZERS).index(optimizer) + 20 * setup["replicas"] + 10 * (setup["transport"] == "shm")
    )
    for seed in range(first, first + 4):
        expected = train(Plain(), seed, optimizer)
        for result in pool.run(train, seed, optimizer, seed % 4 > 0, **setup):
            assert_same(result, expected, TOLERANCE, f"seed {seed}")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("device", DEVICES)
def test_on_one_device(optimizer, device):
    assert_same(train(td.get_strategy(device=device), 1, optimizer), train(Plain(), 1, optimizer), TOLERANCE)
