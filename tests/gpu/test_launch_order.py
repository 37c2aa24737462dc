"""NCCL needs every rank to launch on its communicators in one order."""

import threading
import time

import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.gpu import standin
from tests.gpu.marks import NCCL, gpus, stand_in_only
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same

pytestmark = [gpus(2), stand_in_only]


def in_one_order(function, *args, **options):
    """The ranks' results, once their launches have been compared."""

    def work(strategy):
        with standin.nccl_calls() as calls:
            return function(strategy, *args), calls

    results, (chiefs, *others) = zip(*pool.run(work, **NCCL, **options), strict=True)
    assert len({communicator for communicator, _ in chiefs}) > 1 and all(each == chiefs for each in others)
    return list(results)


@pytest.mark.parametrize("how", ["the same order", "opposite orders", "two threads"])
def test_calls_on_two_groups(how):
    def work(strategy):
        groups = [td.Group(key, 2, strategy.rank) for key in "ab"][
            :: -1 if how[0] == "o" and strategy.rank else 1
        ]
        one, sums = torch.ones(1, device=strategy.device), []

        def many(group):
            sums.extend(group.all_reduce(one).item() for _ in range(40))

        if how == "two threads":
            threads = [threading.Thread(target=many, args=(group,)) for group in groups]
            for action in (threading.Thread.start, threading.Thread.join):
                list(map(action, threads))
        else:
            for _ in range(40):
                sums += [
                    each.wait().item() for each in [group.all_reduce(one, async_op=True) for group in groups]
                ]
        return sums

    assert in_one_order(work) == [[2] * 80] * 2


def test_an_asynchronous_call_that_spans_a_step():
    def work(strategy):
        group, one = td.Group("metrics", 2, strategy.rank), torch.ones(1, device=strategy.device)

        def loss(model, batch):
            time.sleep(0.002 * strategy.rank)
            handles.append(group.all_reduce(one, async_op=True))
            return loops.classify(model, batch)

        handles = []
        result = loops.run_loop(strategy, lambda *args: loops.train(*args, loss=loss), False)
        assert {handle.wait().item() for handle in handles} == {2}
        return result

    assert_same(in_one_order(work), [loops.run_loop(Plain(), "ragged", False)] * 2, TOLERANCE)


def branching(strategy, prepare, models, early):
    """Rows that only the first ranks have take a branch, whose gradients are a bucket of their own.

    If it is `early`, the other ranks use its weights too, but on the other side of the batch norm.
    """
    stem, norm, branch = nn.Linear(6, 512), nn.BatchNorm1d(512), nn.Linear(512, 512)
    whole = nn.ModuleList([stem, norm, branch])
    for model in [nn.ModuleList([stem, norm]), branch] if models == 2 else []:
        prepare(model)
    _, optimizer = prepare(whole, torch.optim.SGD(whole.parameters(), 0.01))
    x, y = loops.rows(12)
    for step, (x, y, row) in enumerate(strategy.distribute([(x, y, torch.arange(12))] * 5)):  # noqa: B020
        hidden, chosen = stem(x), row < (12 if step < 2 else 4 * (step - 2))
        if early and not chosen.all():
            hidden = hidden + branch(hidden) * ~chosen[:, None]
        hidden = norm(hidden)
        if chosen.any():
            hidden = hidden + branch(hidden) * chosen[:, None]
        optimizer.zero_grad()
        strategy.backward(nn.functional.cross_entropy(hidden, y))
        optimizer.step()


@gpus(3)
@pytest.mark.parametrize("models", [1, 2])
@pytest.mark.parametrize("early", [False, True])
def test_buckets_and_batch_norm_with_a_branch_that_some_ranks_skip(models, early):
    def train(strategy):
        return loops.run_loop(strategy, lambda *args: branching(*args, models, early), False)

    assert_same(in_one_order(train, replicas=3), [train(Plain())] * 3, TOLERANCE)


def test_a_full_bucket_behind_another_models_unfilled_one():
    def train(strategy, prepare):
        encoder = nn.Sequential(nn.Linear(6, 400), nn.BatchNorm1d(400), nn.Linear(400, 400))
        head = nn.ModuleList([nn.Linear(400, 3), nn.Linear(400, 3)])
        prepare(encoder)
        _, optimizer = prepare(head, torch.optim.SGD([*encoder.parameters(), *head.parameters()], 0.01))
        for x, y, is_rare in strategy.distribute([(*loops.rows(8), torch.arange(8)[:, None] < 2)] * 3):
            hidden = encoder(x)
            logits = head[0](hidden) + (head[1](hidden) * is_rare if is_rare.any() else 0)
            optimizer.zero_grad()
            strategy.backward(nn.functional.cross_entropy(logits, y))
            optimizer.step()

    assert_same(
        in_one_order(loops.run_loop, train, False), [loops.run_loop(Plain(), train, False)] * 2, TOLERANCE
    )


@pytest.mark.parametrize("name", ["gan", "whole_model_unused_on_some", "reentrant_checkpointing"])
def test_loops_with_several_models_or_passes(name):
    in_one_order(loops.run_loop, name, True)
