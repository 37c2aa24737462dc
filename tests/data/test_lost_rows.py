"""No row is lost, repeated or cut in two without a word."""

import argparse
import os
import subprocess

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler, default_collate

import torchdist as td
from tests import pool


def warned(function, **options):
    return pool.run_with_warnings(function, device="cpu", **options)[1]


class KeepsItsRank(Sampler):
    def __init__(self):
        self.rank, self.num_replicas = dist.get_rank(), 2


class AsksLate(Sampler):
    def __iter__(self):
        return iter(range(dist.get_rank(), 8, dist.get_world_size()))


class ByEnvironment(IterableDataset):
    def __iter__(self):
        return iter(range(int(os.environ["RANK"]), 8, int(os.environ["WORLD_SIZE"])))


class Wrapping(IterableDataset):
    def __init__(self, inner):
        self.stages = [inner]

    def __iter__(self):
        return iter(self.stages[0])


class OnlyLogs(IterableDataset):
    def __init__(self):
        self.args = argparse.Namespace(rank=dist.get_rank(), world_size=2)

    def __iter__(self):
        self.is_chief = dist.get_rank() == 0
        return iter(range(8))


def test_data_that_splits_itself_by_rank():
    def work(strategy):
        with pytest.raises(ValueError, match=r"KeepsItsRank.*sharded=True"):
            strategy.distribute(DataLoader(range(8), 2, sampler=KeepsItsRank()))
        strategy.distribute(DataLoader(range(8), 2, sampler=AsksLate()))
        strategy.distribute(DataLoader(Wrapping(ByEnvironment()), 2))
        strategy.distribute(DataLoader(Wrapping(ByEnvironment()), 2), sharded=True)
        strategy.distribute(DataLoader(OnlyLogs(), 2))

    for texts in warned(work):
        assert [text.split()[2] for text in texts] == ["AsksLate", "ByEnvironment"]
        assert all("sharded=True" in text for text in texts)


@pytest.mark.parametrize("count", [None, len])
def test_a_collate_fn_that_drops_rows(count):
    def work(strategy):
        model = strategy.prepare(nn.Linear(1, 1))
        loader = DataLoader(
            range(16), 8, collate_fn=lambda rows: default_collate([[1.0] for row in rows if row != 13])[0]
        )
        for x in strategy.distribute(loader):
            strategy.backward(model(x.float()[:, None]).mean(), count=count and count(x))

    assert [["count=" in text for text in each] for each in warned(work)] == [[True] * (count is None)] * 2


def test_replicas_that_are_always_idle():
    def work(strategy):
        for x in strategy.distribute(DataLoader(range(30), 1)):
            strategy.gather(x)

    assert all("multiply it by strategy.num_replicas" in text for (text,) in warned(work))


class Clips(IterableDataset):
    def __iter__(self):
        return ((torch.full((8, 3), number), {"label": torch.tensor([number])}) for number in range(6))


COLLATES = {
    "the samples": (list, lambda batch: [clip for clip, _ in batch]),
    "zipped": (lambda rows: tuple(zip(*rows, strict=True)), lambda batch: batch[0]),
    "in a dict": (lambda rows: {"clips": [clip for clip, _ in rows]}, lambda batch: batch["clips"]),
    "changed": (lambda rows: [clip * 1 for clip, _ in rows], lambda batch: batch),
    "stacked": (lambda rows: list(default_collate(rows)), lambda batch: batch[0]),
}


@pytest.mark.parametrize("name", COLLATES)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_listed_samples_stay_whole(name, workers):
    collate, clips_of = COLLATES[name]

    def work(strategy):
        loader = DataLoader(
            Clips(),
            4,
            collate_fn=collate,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
        )
        rows = [
            strategy.gather([[*clip.shape, int(clip[0, 0])] for clip in clips_of(batch)])
            for batch in strategy.distribute(loader)
        ]
        return [row for each in rows for row in each]

    assert pool.run(work, device="cpu") == [[[8, 3, number] for number in range(6)]] * 2


class Decoding:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        with subprocess.Popen(["sleep", "60"]) as helper:
            helper.terminate()
        return helper.returncode, os.system("kill -TERM $$; sleep 60")


def test_a_workers_subprocess_gets_its_signals():
    loader = td.get_strategy(device="cpu").distribute(
        DataLoader(Decoding(), num_workers=1, multiprocessing_context="fork")
    )
    assert [list(map(int, batch)) for batch in loader] == [[-15, 15]]


@pytest.mark.parametrize(
    "row", ["line {}".format, lambda number: {"ids": [number, 7]}], ids=["text", "tokens"]
)
def test_lists_that_each_rank_has_shuffled_in_its_own_way_get_a_warning(row):
    def work(strategy, shuffles):
        rows = [row(number) for number in range(9)]
        strategy.distribute(DataLoader(rows[:: -1 if shuffles and strategy.rank else 1], 4))

    assert "hold other values" in pool.run_with_warnings(work, True, device="cpu")[1][0][0]
    pool.run(work, False, device="cpu")
