"""A seeded job with tables that grow, and the same job on dictionaries."""

import contextlib
import itertools
import random

import torch
from torch import nn
from torch.utils.data import DataLoader

import torchdist as td
from tests.embedding import dictionary
from tests.embedding.test_same_answer import ADAGRAD, NESTEROV
from tests.strategies.plain import Plain

ROWS = 66
ODD_KEYS = [0, -1, 2**63 - 1, -(2**63), 5, 5 + 2**58, 2**32]
# Ours, the dictionary's rule, and torch's for the other parameters.
OPTIMIZERS = {
    "SGD": (lambda p: td.optim.SGD(p, 0.1), dictionary.sgd, lambda p: torch.optim.SGD(p, 0.1)),
    "nesterov": (
        lambda p: td.optim.SGD(p, **NESTEROV),
        dictionary.nesterov,
        lambda p: torch.optim.SGD(p, **NESTEROV),
    ),
    "Adagrad": (
        lambda p: td.optim.Adagrad(p, **ADAGRAD),
        dictionary.adagrad,
        lambda p: torch.optim.Adagrad(p, **ADAGRAD),
    ),
    "RowwiseAdagrad": (
        lambda p: td.optim.RowwiseAdagrad(p, 0.1),
        dictionary.rowwise,
        lambda p: torch.optim.Adagrad(p, 0.1),
    ),
    "Adam": (lambda p: td.optim.Adam(p, 0.02), dictionary.adam, lambda p: torch.optim.Adam(p, 0.02)),
}


def draw_tables(draw):
    return {
        f"table{number}": {
            "width": draw.choice([1, 3, 8, 37]),
            "kind": draw.choice(["ids", "ids", "sum", "mean", "learnt weights"]),
            "mode": draw.choice(["distributed", "distributed", "auto", "localized:0"]),
            "options": {
                "max_rows": draw.choice([None, 1, 12, 12, 30]),
                "min_count": draw.choice([1, 1, 2, 3]),
                "std": draw.choice([1.0, 0.3]),
                "padding_idx": draw.choice([None, None, -1]),
            },
        }
        for number in range(draw.randint(1, 3))
    }


def make_table(is_plain, width, kind, mode, options):
    pooling = {"ids": None, "mean": "mean"}.get(kind, "sum")
    if is_plain:
        return dictionary.Dictionary(width, pooling, **options)
    options = {**options, "mode": mode, "dtype": torch.float64}
    if pooling is None:
        return td.ShardedEmbedding(None, width, **options)
    return td.ShardedEmbeddingBag(None, width, pooling=pooling, **options)


def features(kind, name, rows, scale):
    """A function of each row's number alone."""

    def ids(draw, count):
        numbers = [int(90 * draw.random() ** 3) for _ in range(count)]
        return [
            ODD_KEYS[n] if n < len(ODD_KEYS) else dictionary.signed(n * 0x123456789ABCDEF) for n in numbers
        ]

    draws = [random.Random(f"{name} {row}") for row in rows]
    if kind == "ids":
        return (torch.tensor([ids(draw, 2) for draw in draws]),)
    bags = [ids(draw, draw.choice([0, 1, 2, 6])) for draw in draws]
    flat = torch.tensor(list(itertools.chain(*bags)), dtype=torch.int64)
    offsets = torch.tensor([0, *itertools.accumulate(map(len, bags))][:-1])
    return (
        (flat, offsets, (flat % 7).to(scale).sin() * scale) if kind == "learnt weights" else (flat, offsets)
    )


class Model(nn.Module):
    def __init__(self, is_plain, specs):
        super().__init__()
        self.specs = specs
        tables = {name: make_table(is_plain, **spec) for name, spec in specs.items()}
        self.heads = nn.ModuleDict(
            {name: nn.Linear(spec["width"], 2, dtype=torch.float64) for name, spec in specs.items()}
        )
        self.scale = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))
        fixed = nn.Embedding if is_plain else td.ShardedEmbedding
        tables["fixed"] = fixed.from_pretrained(torch.randn(5, 2, dtype=torch.float64))
        self.tables = (nn.ModuleDict if is_plain else td.EmbeddingCollection)(tables)

    def growing(self):
        return {name: self.tables[name] for name in self.specs}

    def forward(self, rows, step):
        inputs = {name: features(spec["kind"], name, rows, self.scale) for name, spec in self.specs.items()}
        inputs["fixed"] = (torch.tensor(rows) % 5,)
        if isinstance(self.tables, td.EmbeddingCollection):
            found = self.tables(self.tables.prefetch(inputs) if step % 2 else inputs)
        else:
            found = {name: self.tables[name](*arguments) for name, arguments in inputs.items()}
        if step % 3 == 0:
            found.pop("table1", None)  # looked up, but of no use to the loss
        again = self.tables["table0"](*features(self.specs["table0"]["kind"], "again", rows, self.scale))
        fixed = found.pop("fixed")
        outputs = [self.heads[name](vectors.tanh()) for name, vectors in [*found.items(), ("table0", again)]]
        return (
            sum(output.view(len(rows), -1, 2).mean(1) for output in outputs) * self.scale.tanh() + fixed
        ) / 5


def clip(strategy, model):
    if not isinstance(strategy, Plain):
        return strategy.clip_grad_norm_(model.parameters(), 0.05)
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    gradients += [each for table in model.growing().values() for each in table.gradients().values()]
    norm = torch.cat([gradient.view(-1) for gradient in gradients]).norm()
    for gradient in gradients:
        gradient.mul_(min(1, 0.05 / (norm + 1e-6)))
    return norm


def follow(copy, changes):
    for key in changes.removed.tolist():
        copy.pop(key, None)
    copy.update(zip(changes.keys.tolist(), changes.rows.cpu(), strict=True))


def train(strategy, seed, optimizer_name, folder=None, stop=None):
    """Returns the tables and the other weights. With a folder it resumes from there, and saves at `stop`.

    Copies that are fed only `changes` must end equal to the tables. They are saved with the rest.
    """
    draw, is_plain = random.Random(seed), isinstance(strategy, Plain)
    torch.manual_seed(seed + strategy.rank)
    ours, rule, for_dense = OPTIMIZERS[optimizer_name]
    model = Model(is_plain, draw_tables(draw))
    optimizer = (for_dense if is_plain else ours)(model.parameters())
    strategy.prepare(model, optimizer, shard_update=draw.random() < 0.5)
    if not is_plain:
        strategy.barrier()
        strategy.global_step.assign(0)
        strategy.barrier()
    batches = strategy.distribute(DataLoader(range(ROWS), draw.choice([4, 7])))
    window, clips, set_to_none = draw.choice([1, 1, 2]), draw.random() < 0.5, draw.random() < 0.7
    progress = {"batches": 0, "since": 0, "copies": {name: {} for name in model.specs}}
    if folder is not None:
        checkpointer = td.Checkpointer(
            folder, optimizer=optimizer, model=model, batches=batches, progress=progress
        )
        checkpointer.restore()

    def serve():
        for name, table in model.growing().items():
            follow(progress["copies"][name], table.changes(since=progress["since"]))
        progress["since"] = int(strategy.global_step.read())

    for rows in batches:
        step = progress["batches"] = progress["batches"] + 1
        loss = (model(rows.tolist(), step) - rows[:, None].double().cos()).square().mean()
        with strategy.no_sync() if step % window else contextlib.nullcontext():
            strategy.backward(loss)
        if step % window:
            continue
        if clips:
            clip(strategy, model)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        if is_plain:
            for table in model.growing().values():
                table.step(rule, step // window, set_to_none)
            continue
        with torch.no_grad():
            model([1000 + step], 0)  # a lookup changes nothing
        if step == 2:  # the state survives a round trip through its whole form, in either order
            for each, state in [(each, strategy.state_dict(each)) for each in (model, optimizer)][
                :: seed % 2 or -1
            ]:
                each.load_state_dict(state)
        if step % 4 == 0:
            serve()
        if step == stop:
            checkpointer.save()
            checkpointer.wait()
            return None
    state = {name: value.cpu() for name, value in strategy.state_dict(model).items()}
    if is_plain:
        tables = model.growing().items()
        return state | {
            f"tables.{name}.{key}": value for name, table in tables for key, value in table.contents().items()
        }
    serve()
    for name, copy in progress["copies"].items():
        keys, rows = state[f"tables.{name}.keys"].tolist(), state[f"tables.{name}.weight"]
        assert sorted(copy) == keys and all(map(torch.equal, map(copy.get, keys), rows))
        assert model.tables[name].global_shape == rows.shape
    return {
        name: value
        for name, value in state.items()
        if not name.endswith(("header", "removed_keys", "removed_at"))
    }
