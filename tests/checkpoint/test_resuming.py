"""A run that is stopped and resumed ends where one that never stopped does."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import torchdist as td
from tests import pool
from tests.strategies.loops import Stream, _plain_values, mlp, rows
from tests.strategies.test_same_answer import assert_same


class Stop(Exception):
    pass


class Noisy(data.Dataset):
    """Its augmentation draws from every kind of generator."""

    def __init__(self):
        self.x, self.y = rows(19)
        self.own, self.loaded = np.random.default_rng(1), []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = torch.randn(6) + np.random.randn() + random.random() + self.own.random()
        return self.x[index] + noise / 10, self.y[index]


def seed(number):
    for each in (torch.manual_seed, np.random.seed, random.seed):
        each(number)


LOADERS = {
    "shuffled": lambda: data.DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: data.DataLoader(
        Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(2)
    ),
    "stream": lambda: data.DataLoader(Stream(), 9),
    "list": lambda: list(data.DataLoader(data.TensorDataset(*rows(19)), 4)),
    "sharded": lambda: data.DataLoader(Noisy(), 4, shuffle=True),
    "workers": lambda: data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True),
}


def train(strategy, folder, source, stop, peek=False, options=None, form="epochs"):
    seed(0)
    model = mlp(nn.BatchNorm1d(9), nn.Dropout(0.3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
    strategy.prepare(model, optimizer, **options or {})
    loader = strategy.distribute(LOADERS[source](), sharded=source == "sharded")
    log = {"losses": [], "best": float("inf"), "rank": strategy.rank}
    seen, mine = td.Variable(0), td.Variable(0.0, synchronization="on_read")
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    every = None if form == "after each epoch" else 1
    checkpointer = td.Checkpointer(folder, **objects, log=log, seen=seen, mine=mine, every=every)
    checkpointer.restore()
    if peek:
        next(iter(loader))

    def step(batch, /, **named):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        strategy.backward(loss, **named)
        if form != "accumulating" or len(log["losses"]) % 2:
            optimizer.step()
            optimizer.zero_grad()
        log["losses"].append(loss.item())
        seen.assign_add(1)
        mine.assign_add(random.random())
        checkpointer.step()
        if checkpointer.steps == stop:
            checkpointer.wait()
            raise Stop

    try:
        for _ in (
            loader.epochs(3) if form != "counting steps" else iter(lambda: checkpointer.steps < 15, False)
        ):
            if form == "looking ahead":
                for batch, _ in itertools.pairwise(itertools.chain(loader, [None])):
                    step(batch, batch=batch)
            else:
                for batch in loader:
                    step(batch)
            scheduler.step()
            log["losses"] += [random.random()] * 2
            if every is None:
                checkpointer.save()
    except Stop:
        return None
    checkpointer.wait()
    states = [strategy.state_dict(model), strategy.state_dict(optimizer), model.state_dict()]
    return _plain_values([states, log, seen.read(), mine.read(), strategy.global_step.read()])


def assert_resumes(folder, source, stops, replicas, **options):
    def run(place, stop):
        return pool.run(
            lambda strategy: train(strategy, folder / place, source, stop, **options), replicas=replicas
        )

    expected = run("never stopped", None)
    for stop in stops:
        assert run("stopped", stop) == [None] * replicas
    assert_same(run("stopped", None), expected, 0)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("source", LOADERS)
def test_it_is_bit_identical_wherever_it_stops(tmp_path, source, replicas):
    stops = [1, 3, 5, 8, 11] if source in ("workers", "persistent") else range(1, 16)
    assert_resumes(tmp_path, source, stops, replicas)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("shuffled", {"peek": True}),
        ("shuffled", {"peek": True, "form": "counting steps"}),
        ("shuffled", {"peek": True, "form": "after each epoch"}),
        ("persistent", {"form": "after each epoch"}),
        ("shuffled", {"form": "accumulating"}),
        ("list", {"form": "looking ahead"}),
        ("shuffled", {"options": {"shard_update": True, "sync_batchnorm": True}}),
        ("stream", {"options": {"sync_batchnorm": False}}),
        ("shuffled", {"options": {"precision": "fp16"}}),
    ],
    ids=str,
)
def test_so_it_is_in_other_loops(tmp_path, source, options, replicas):
    assert_resumes(tmp_path, source, [2, 4, 5, 7, 10, 13], replicas, **options)


def test_used_rows_are_not_loaded_again_even_by_an_iterator_from_before_restore(tmp_path):
    def run():
        seed(0)
        source = LOADERS["shuffled"]()
        loader = td.get_strategy().distribute(source)
        batches, checkpointer = iter(loader), td.Checkpointer(tmp_path, loader=loader)
        checkpointer.restore()
        for _ in itertools.islice(batches, 3):
            checkpointer.step()
        checkpointer.save()
        checkpointer.wait()
        return source.dataset.loaded

    first, second = run(), run()
    assert len(first) == 12
    assert sorted(first + second) == list(range(19))


def test_an_endless_iterator_goes_on_where_it_was(tmp_path):
    def run():
        loader = td.get_strategy().distribute(torch.tensor([number]) for number in itertools.count())
        checkpointer = td.Checkpointer(tmp_path, loader=loader, every=1)
        checkpointer.restore()
        seen = [(int(x), checkpointer.step())[0] for _ in range(2) for x in itertools.islice(loader, 2)]
        checkpointer.wait()
        return seen

    assert run() + run() == list(range(8))


def test_another_batch_size_starts_the_epoch_again_and_says_so(tmp_path):
    strategy = td.get_strategy()
    loader = strategy.distribute(data.DataLoader(range(8), 2))
    checkpointer = td.Checkpointer(tmp_path, loader=loader, every=1)
    for _ in itertools.islice(loader, 1):
        checkpointer.step()
    checkpointer.wait()
    loader = strategy.distribute(data.DataLoader(range(8), 4))
    with pytest.warns(td.TorchdistWarning, match="starts again"):
        td.Checkpointer(tmp_path, loader=loader).restore()
    assert torch.cat(list(loader)).tolist() == list(range(8))


# On other replicas


class Recommender(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.table = td.ShardedEmbedding(7, 6, mode=mode)
        self.body = nn.Sequential(nn.Linear(6, 2000), nn.Tanh(), nn.Linear(2000, 3))
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.body(x + self.table((x[:, 0].abs() * 9).long() % 7)) * self.scale


def train_with_tables(strategy, folder, kind, stop, mode="distributed", shard_update=False):
    torch.set_default_dtype(torch.float64)
    seed(0)
    model = Recommender(mode)
    optimizer = kind(model.parameters(), lr=0.01)
    strategy.prepare(model, optimizer, shard_update=shard_update)
    loader = strategy.distribute(data.DataLoader(data.TensorDataset(*rows(19)), 4, shuffle=True))
    count = td.Variable(0, synchronization="on_read")
    checkpointer = td.Checkpointer(
        folder, model=model, optimizer=optimizer, loader=loader, count=count, every=1
    )
    checkpointer.restore()
    for _ in loader.epochs(3):
        for x, y in loader:
            optimizer.zero_grad()
            strategy.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            count.assign_add(loader.local_rows)
            checkpointer.step()
            if checkpointer.steps == stop:
                return checkpointer.wait()
    checkpointer.wait()
    return _plain_values(
        [
            strategy.state_dict(model),
            strategy.state_dict(optimizer),
            strategy.global_step.read(),
            count.read(),
        ]
    )


@pytest.mark.parametrize("kind", [torch.optim.Adam, td.optim.Adam, td.optim.RowwiseAdagrad])
def test_it_moves_between_replica_counts_sharding_and_table_modes(tmp_path, kind):
    (expected,) = pool.run(train_with_tables, tmp_path / "a", kind, None, replicas=1)
    legs = [(2, 2, "distributed", True), (3, 4, "distributed", True), (2, 7, "localized:1", False)]
    for replicas, *leg in [*legs, (1, 9, "distributed", False), (3, 11, "localized:2", True)]:
        pool.run(train_with_tables, tmp_path / "b", kind, *leg, replicas=replicas)
    actual, _ = pool.run(train_with_tables, tmp_path / "b", kind, None, "distributed", True)
    assert_same(actual, expected, 1e-9)
    assert actual[-1] == 3 * 19
    assert_same(dict(td.load_weights(tmp_path / "b")), actual[0], 0)
