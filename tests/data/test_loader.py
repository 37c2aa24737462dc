import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import torchdist as td
from tests import pool
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import assert_same


class Recording(data.Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 17

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


def test_each_replica_loads_only_its_own_rows():
    def work(strategy):
        batches = strategy.distribute(data.DataLoader(Recording(), 8))
        facts = [(batches.offset, batches.local_rows, len(strategy.gather(x))) for x in batches]
        return len(batches), batches.batch_size, facts, batches.dataset.loaded

    assert pool.run(work, replicas=3) == [
        (3, 8, [(0, 3, 8), (0, 3, 8), (0, 1, 1)], [0, 1, 2, 8, 9, 10, 16]),
        (3, 8, [(3, 3, 8), (3, 3, 8), (0, 0, 1)], [3, 4, 5, 11, 12, 13, 16]),
        (3, 8, [(6, 2, 8), (6, 2, 8), (0, 0, 1)], [6, 7, 14, 15, 16]),
    ]


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_seeded_loaders_yield_the_plain_loaders_batches(replicas):
    def work(strategy):
        draw, found = random.Random(0), []
        for seed in range(25):
            torch.manual_seed(seed + 100 * strategy.rank)
            options = {"shuffle": draw.random() < 0.7, "drop_last": draw.random() < 0.3}
            plain = data.DataLoader(range(draw.randint(1, 30)), draw.randint(1, 12), **options)
            batches = strategy.distribute(plain if draw.random() < 0.5 else list(plain))
            found += [strategy.gather(x).tolist() for _ in range(2) for x in batches]
        return found

    assert pool.run(work, replicas=replicas) == [work(Plain())] * replicas


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("lengths", [(3, 7, 5), (0, 9, 2)])
def test_sharded_streams_of_unequal_length_train_on_every_row(lengths, transport):
    def stream(rank):
        x, y = loops.rows(lengths[rank], seed=rank)
        return list(zip(x.double().split(3), y.split(3), strict=True)) if len(x) else []

    def train(strategy, batches):
        torch.manual_seed(0)
        model = loops.Convolutional().double()
        model, optimizer = strategy.prepare(model, loops.sgd(model))
        for batch in itertools.chain(batches, batches):
            optimizer.zero_grad()
            strategy.backward(loops.classify(model, batch))
            optimizer.step()
        return len(batches), dict(model.state_dict())

    together = itertools.zip_longest(*map(stream, range(3)))
    merged = [
        [torch.cat(parts) for parts in zip(*filter(None, batches), strict=True)] for batches in together
    ]
    results = pool.run(
        lambda s: train(s, s.distribute(stream(s.rank), sharded=True)), replicas=3, transport=transport
    )
    for result in results:
        assert_same(list(result), list(train(Plain(), merged)), 1e-9)


def test_a_local_pass_in_mid_epoch_leaves_the_slice_as_it_was():
    def work(strategy):
        batches = strategy.distribute(data.DataLoader(range(5), 5))
        for _ in batches:
            with strategy.local():
                inside = [(batches.offset, batches.local_rows) for _ in batches]
            return inside, batches.offset, batches.local_rows

    assert pool.run(work) == [([(0, 5)], 0, 3), ([(0, 5)], 3, 2)]


def test_the_position_counts_epochs_and_global_batches():
    def work(strategy):
        batches, seen = strategy.distribute(data.DataLoader(range(8), 4)), []
        for epoch in batches.epochs(2):
            for x in batches:
                strategy.gather(x)
                mark = batches._feed.bookmark()
                seen.append((epoch, mark["epoch"], mark["batches"]))
        return len(batches.epochs(5)), seen

    assert pool.run(work) == [(5, [(0, 0, 1), (0, 0, 2), (1, 1, 1), (1, 1, 2)])] * 2


def draws():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def seed_everything():
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)


@pytest.mark.parametrize("trigger", ["batch", "backward"])
def test_replicas_seeded_alike_draw_apart_once_training_starts(trigger):
    def work(strategy):
        found = []
        for _ in range(2):  # a loop that seeds again, each epoch say
            seed_everything()
            model, batches = (
                strategy.prepare(nn.Linear(1, 1)),
                strategy.distribute(data.DataLoader(range(6), 6)),
            )
            before = draws()
            next(iter(batches)) if trigger == "batch" else strategy.backward(model.bias.sum())
            found.append([before, draws()])
        return found

    results = pool.run(work, replicas=3)
    assert results[0] == work(Plain())
    for first, second in results:
        assert first == second and first[0] == results[0][0][0]
    assert len({value for first, _ in results for value in first[1]}) == 9


class Noise(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor(draws())


def test_loader_workers_augment_differently():
    def work(strategy):
        seed_everything()
        loader = data.DataLoader(Noise(), 4, num_workers=1, generator=torch.Generator().manual_seed(0))
        return torch.cat([strategy.gather(x) for x in strategy.distribute(loader)])

    assert len(pool.run(work)[0].unique()) == 12


def split(rank):
    return data.random_split(range(20), [15, 5], torch.Generator().manual_seed(rank))[0]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda rank: data.DataLoader(range(8 + rank), 4), "different length .* 8 on rank 0 but 9 on rank 1"),
        (lambda rank: [torch.ones(2)] * (2 + rank), "different length"),
        (lambda rank: data.DataLoader(split(rank), 4), "rank 1 was split .* seed the split"),
        (lambda rank: data.DataLoader(data.ConcatDataset([range(3), split(rank)]), 4), "was split"),
        (lambda rank: data.DataLoader(data.TensorDataset(*loops.rows(seed=rank)), 4), "was split"),
        (
            lambda rank: data.DataLoader(range(8), 4, sampler=data.DistributedSampler(range(8))),
            "DistributedSampler.* sharded=True",
        ),
        (
            lambda rank: [(torch.ones(4), torch.ones(3))],
            r"cannot be cut .* batch\[0\] has 4 rows but batch\[1\] has 3",
        ),
        (lambda rank: [{"graph": object()}], r"cannot be cut .* batch\['graph'\] is a object"),
        (lambda rank: [3.0], "cannot be cut"),
    ],
)
def test_bad_data_is_an_error_on_every_rank(make, words):
    def work(strategy):
        with pytest.raises(ValueError, match=words):
            next(iter(strategy.distribute(make(strategy.rank))))
        strategy.barrier()

    pool.run(work)


def test_a_loader_is_distributed_once_and_a_stream_has_no_length():
    strategy = td.get_strategy()
    batches = strategy.distribute(iter([torch.ones(3)]))
    with pytest.raises(ValueError, match="already distributed"):
        strategy.distribute(batches)
    with pytest.raises(TypeError, match="no length"):
        len(batches)
    assert [(batches.local_rows, batches.offset) for _ in batches] == [(3, 0)]


class Translations(data.IterableDataset):
    def __iter__(self):
        return ((f"source {n}", f"target {n}") for n in range(3))


def test_columns_of_text_are_cut_by_rows():
    def work(strategy):
        collated = strategy.distribute(data.DataLoader(Translations(), 3))
        with pytest.raises(AttributeError, match="no effect"):
            collated.collate_fn = list
        sources, targets = next(iter(collated))
        return list(zip(sources, targets, strict=True)), next(
            iter(strategy.distribute([list(Translations())]))
        )

    rows = list(Translations())
    assert pool.run(work) == [(rows[:2], rows[:2]), (rows[2:], rows[2:])]
