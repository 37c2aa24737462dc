"""Samplers, streams and buffers that remember things of their own are resumed as they were."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

import torchdist as td
from tests import pool


class ShufflesInPlace(Sampler):
    def __init__(self):
        self.order = list(range(24))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class CountsEpochs(Sampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(24), 24))


class HasStateDict(CountsEpochs):
    def state_dict(self):
        return {"passes": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["passes"]


class Stream(IterableDataset):
    def __init__(self):
        self.place = self.reads = 0

    def __iter__(self):
        while self.place < 24:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield self.place - 1
        self.place = 0

    def state_dict(self):
        return {"place": torch.tensor(self.place)}

    def load_state_dict(self, state):
        self.place = int(state["place"])


def run(strategy, loader, folder, stop=None, **options):
    random.seed(0)
    batches, seen = strategy.distribute(loader, **options), {"rows": []}
    saver = td.Checkpointer(folder, loader=batches, seen=seen)
    saver.restore()
    for epoch in batches.epochs(3):
        for ids in batches:
            seen["rows"].append([epoch, batches.position, strategy.gather(ids).tolist()])
            saver.step()
            if saver.steps == stop:
                saver.save()
                return saver.wait()
    return seen["rows"]


@pytest.mark.parametrize("stop", [8, 12])
@pytest.mark.parametrize("kind", [ShufflesInPlace, CountsEpochs, HasStateDict])
def test_a_sampler_with_state(tmp_path, kind, stop):
    def work(strategy):
        loaders = (DataLoader(range(24), 4, sampler=kind()) for _ in itertools.count())
        whole = run(strategy, next(loaders), tmp_path / "whole")
        run(strategy, next(loaders), tmp_path / "stopped", stop)
        assert run(strategy, next(loaders), tmp_path / "stopped") == whole
        return [position for _, position, _ in whole]

    assert pool.run(work, device="cpu") == [[1, 2, 3, 4, 5, 6] * 3] * 2


@pytest.mark.parametrize(("replicas", "sharded"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("stop", [8, 12])
def test_a_stream_goes_on_from_its_own_state(tmp_path, replicas, sharded, stop):
    def work(strategy):
        whole = run(strategy, DataLoader(Stream(), 4), tmp_path / "whole", sharded=sharded)
        run(strategy, DataLoader(Stream(), 4), tmp_path / "stopped", stop, sharded=sharded)
        stream = Stream()
        assert run(strategy, DataLoader(stream, 4), tmp_path / "stopped", sharded=sharded) == whole
        return stream.reads

    assert pool.run(work, replicas=replicas, device="cpu")[0] == 4 * (18 - stop)


class SetsEpoch(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(24), 24))


class MovesOn(Stream):
    """Each pass has other rows."""

    def __iter__(self):
        while True:
            self.place += 1
            yield self.place
            if self.place % 24 == 0:
                return


class EndsSpent(Stream):
    """Its state after a pass means the end of that pass."""

    start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.place in range(start + 1, 25):
            yield self.place

    def load_state_dict(self, state):
        self.start = int(state["place"])


@pytest.mark.parametrize(("replicas", "sharded"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("kind", [Stream, MovesOn, EndsSpent])
def test_a_stream_that_has_ended_within_its_pass_does_not_begin_again(tmp_path, kind, replicas, sharded):
    """It ends in filling a short last batch. With `sharded`, rank 1's also ends before rank 0's."""

    def work(strategy):
        def rows(name, stop=None):
            loader = DataLoader(kind(), 8 if sharded and strategy.rank else 5)
            return run(strategy, loader, tmp_path / name, stop, sharded=sharded)

        whole = rows("whole")
        for stop in (4, 5, 10):
            rows("stopped", stop)
        assert rows("stopped") == whole

    pool.run(work, replicas=replicas, device="cpu")


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("kind", [SetsEpoch, MovesOn, EndsSpent])
def test_a_save_between_passes_in_a_loop_that_counts_its_own_epochs(tmp_path, kind, replicas):
    def epochs(strategy, folder, end):
        held = kind()
        loader = DataLoader(range(24), 4, sampler=held) if kind is SetsEpoch else DataLoader(held, 4)
        batches, seen = strategy.distribute(loader), {"epochs": []}
        saver = td.Checkpointer(tmp_path / folder, loader=batches, seen=seen)
        saver.restore()
        for epoch in range(len(seen["epochs"]), end):
            getattr(held, "set_epoch", int)(epoch)
            seen["epochs"].append([strategy.gather(ids).tolist() for ids in batches])
        saver.save()
        saver.wait()
        return seen["epochs"]

    def work(strategy):
        epochs(strategy, "stopped", 2)
        return epochs(strategy, "stopped", 4), epochs(strategy, "whole", 4)

    for resumed, whole in pool.run(work, replicas=replicas, device="cpu"):
        assert resumed == whole and list(map(len, whole)) == [6] * 4


def test_what_cannot_be_resumed_alike_is_warned_of(tmp_path):
    class Endless(Sampler):
        def __init__(self):
            self.rows = itertools.cycle(range(24))

        def __iter__(self):
            return itertools.islice(self.rows, 20)

        def __len__(self):
            return 20

    strategy = td.get_strategy(device="cpu")
    run(strategy, DataLoader(range(24), 4, sampler=Endless()), tmp_path, 7)
    batches = strategy.distribute(DataLoader(range(24), 4, sampler=Endless()))
    td.Checkpointer(tmp_path, loader=batches).restore()
    with pytest.warns(td.TorchdistWarning) as caught:
        for _ in batches.epochs(2):
            assert not any(number == len(batches) for number, _ in enumerate(batches, start=1))
    assert ["state_dict" in str(caught[0].message), "loader.position" in str(caught[1].message)] == [True] * 2


def test_buffers_that_grow(tmp_path):
    class Growing(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.register_buffer("seen", torch.arange(size))

        def _load_from_state_dict(self, state, prefix, *rest):
            self.seen.resize_(state[prefix + "seen"].shape)
            super()._load_from_state_dict(state, prefix, *rest)

    saver = td.Checkpointer(tmp_path, model=nn.Sequential(Growing(3), nn.BatchNorm1d(2, affine=False)))
    saver.save()
    saver.wait()
    assert td.Checkpointer(
        tmp_path, model=(model := nn.Sequential(Growing(0), nn.BatchNorm1d(2, affine=False)))
    ).restore()
    assert model[0].seen.tolist() == [0, 1, 2]
    with pytest.raises(td.CheckpointError, match=r"running_mean has shape.*Nothing was changed"):
        td.Checkpointer(tmp_path, model=nn.Sequential(Growing(0), nn.BatchNorm1d(3, affine=False))).restore()


def test_a_resumed_loop_that_saves_without_step_saves_its_new_place(tmp_path):
    def two_batches():
        with td.get_strategy(device="cpu") as strategy:
            model = torch.nn.Linear(1, 1)
            model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
            loader, seen = strategy.distribute(torch.utils.data.DataLoader(range(9))), []
            checkpointer = td.Checkpointer(tmp_path, model=model, loader=loader)
            checkpointer.restore()
            checkpointer.save()  # before any update, so it keeps the restored place
            for row in loader:
                strategy.backward(model(row.float()).sum())
                optimizer.step()
                seen.append(int(row))
                if len(seen) == 2:
                    checkpointer.save()
                    checkpointer.wait()
                    return seen

    assert [two_batches() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
