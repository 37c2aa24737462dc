"""Loops that would quietly give another answer get one warning; their correct twins get none."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils import data

import torchdist as td
from tests import pool


def batches(strategy, count=13, batch_size=6):
    return strategy.distribute(data.DataLoader(torch.arange(float(count))[:, None], batch_size))


def never_combined(strategy, model):
    validation = batches(strategy, 12)
    for _ in range(3):
        sum(model(x).sum() for x in validation)
        strategy.backward(model.bias.sum())


def never_combined_at_the_end(strategy, model):
    sum(model(x).sum() for x in batches(strategy, 12))


def counts_a_stand_in(strategy, model):
    for _ in range(2):
        strategy.reduce(sum(len(x) for x in batches(strategy)), "sum")


def bare_backward_on_uneven_slices(strategy, model):
    for x in batches(strategy, 15, 5):
        model(x).mean().backward()


def looks_ahead(strategy, model):
    for x, _ in itertools.pairwise(itertools.chain(batches(strategy, 17), [None])):
        strategy.backward(model(x).mean())


def zips(strategy, model):
    for x, _ in zip(batches(strategy, 12, 4), batches(strategy, 15, 5), strict=True):
        strategy.backward(model(x).mean())


def trains_on_a_kept_batch(strategy, model):
    x = next(iter(batches(strategy, 5, 5)))
    strategy.backward(model(x).mean())


def cycles(strategy, model):
    for x in itertools.islice(itertools.cycle(batches(strategy, 15, 4)), 6):
        strategy.backward(model(x).mean())


def looks_ahead_at_copies(strategy, model):
    for x, _ in itertools.pairwise(itertools.chain((x * 2 for x in batches(strategy, 17)), [None])):
        strategy.backward(model(x).mean())


def totals_in_mid_epoch(strategy, model):
    for x in batches(strategy):
        strategy.backward(model(x).mean())
        strategy.reduce(sum(len(x) for x in batches(strategy, 12)), "sum")


def clips_inside_no_sync(strategy, model):
    with strategy.no_sync():
        strategy.backward(model.bias.sum())
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.optim.SGD(model.parameters()).step()


def trains_a_loose_parameter(strategy, model):
    temperature = nn.Parameter(torch.ones(()))
    strategy.backward(model.bias.sum() * temperature)
    torch.optim.SGD([temperature]).step()


def combines_by_other_means(strategy, model):
    rows = td.Variable(0)
    for x in batches(strategy, 12):
        rows.assign_add(len(x))
    strategy.backward(model.bias.sum())
    strategy.group.all_reduce(sum(x.sum() for x in batches(strategy, 12)))


def differs_in_an_attribute(strategy, model):
    class Rows(data.Dataset):
        def __init__(self):
            self.rows = torch.arange(6.0).roll(strategy.rank)

        def __len__(self):
            return 6

    strategy.distribute(data.DataLoader(Rows(), 2))


def combines_afterwards(strategy, model):
    assert strategy.reduce(sum(len(x) for x in batches(strategy, 14)), "sum") == 14


def minds_the_stand_in(strategy, model):
    validation = batches(strategy)
    assert strategy.reduce(sum(validation.local_rows for _ in validation), "sum") == 13


def skips_a_batch_and_peeks(strategy, model):
    training = batches(strategy)
    held = iter(training)
    sample = next(held)
    for step, x in enumerate(training):
        if step != 1:
            strategy.backward(model(x).mean())
    return sample


def work(strategy, loop):
    loop(strategy, strategy.prepare(nn.Linear(1, 1)))


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (never_combined, "never combined"),
        (never_combined_at_the_end, "never combined"),
        (counts_a_stand_in, "stand-in row"),
        (bare_backward_on_uneven_slices, "Use strategy.backward"),
        (looks_ahead, "batch=x"),
        (zips, "batch=x"),
        (cycles, "batch=x"),
        (looks_ahead_at_copies, "batch=x"),
        (totals_in_mid_epoch, "inside the inner pass"),
        (clips_inside_no_sync, "strategy.clip_grad_norm_"),
        (trains_a_loose_parameter, "not the model's"),
        (trains_on_a_kept_batch, "batch=x"),
        (differs_in_an_attribute, "other values than on rank 0"),
    ],
)
def test_one_warning(loop, words):
    for warned in pool.run_with_warnings(work, loop)[1]:
        assert len(warned) == 1 and words in warned[0]


@pytest.mark.parametrize(
    "loop", [combines_by_other_means, combines_afterwards, minds_the_stand_in, skips_a_batch_and_peeks]
)
def test_no_warning(loop):
    assert pool.run_with_warnings(work, loop)[1] == [[], []]


def test_batch_must_be_of_a_slice():
    def work(strategy):
        for x in batches(strategy, 3):
            with pytest.raises(ValueError, match="not from any slice"):
                strategy.gather(x, batch=x + 1)
            return len(strategy.gather(x, batch=x.view(-1)))

    assert pool.run(work) == [3, 3]
