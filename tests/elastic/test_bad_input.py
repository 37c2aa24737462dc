"""Mistakes with `min_replicas` and `checkpointer.run` are named before anything has trained."""

import pytest
import torch
from torch import nn

import torchdist as td
from tests.jobs import finish


@pytest.fixture
def strategy():
    with td.get_strategy(min_replicas=1, device="cpu") as strategy:
        yield strategy


def prepared(strategy, **options):
    model = nn.Linear(2, 2)
    return strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_replicas": 0}, "min_replicas: 0 is not a whole number from 1"),
        ({"min_replicas": 1.5}, "min_replicas.*whole number"),
        ({"min_replicas": 2}, "min_replicas=2, but the launcher has started 1"),
        ({"min_replicas": 1, "strategy": "one_device"}, "min_replicas"),
    ],
)
def test_a_bad_min_replicas_is_refused(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        td.get_strategy(device="cpu", **options)


def test_training_outside_run_is_refused(strategy, tmp_path):
    model, optimizer = prepared(strategy)
    strategy.backward(model(torch.ones(1, 2)).sum())
    with pytest.raises(RuntimeError, match=r"outside checkpointer.run\(\).*Put the loop in a function"):
        optimizer.step()
    with pytest.raises(RuntimeError, match=r"checkpointer.step\(\) was called outside"):
        td.Checkpointer(tmp_path, model=model, optimizer=optimizer).step()


@pytest.mark.parametrize(
    ("missing", "words"), [("model", "the one with weight"), ("optimizer", "lacks a SGD")]
)
def test_the_checkpointer_must_hold_all_that_trains(strategy, tmp_path, missing, words):
    objects = dict(zip(("model", "optimizer"), prepared(strategy), strict=True))
    checkpointer = td.Checkpointer(
        tmp_path, **{name: each for name, each in objects.items() if name != missing}
    )
    with pytest.raises(ValueError, match=words):
        checkpointer.run(pytest.fail)


def test_a_loader_that_cannot_start_again_is_refused(strategy, tmp_path):
    checkpointer = td.Checkpointer(tmp_path, loader=strategy.distribute(iter([torch.ones(2)])))
    with pytest.raises(ValueError, match="not an iterator"):
        checkpointer.run(pytest.fail)


def test_run_takes_a_function(tmp_path):
    with pytest.raises(TypeError, match=r"Write run\(train\)"):
        td.Checkpointer(tmp_path, log={}).run(None)


def test_without_min_replicas_run_restores_and_returns_the_result(tmp_path):
    earlier = td.Checkpointer(tmp_path, log={"best": 3})
    earlier.run(earlier.save)
    log = {}
    assert td.Checkpointer(tmp_path, log=log).run(lambda: log["best"]) == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["-n", 2, "--min-replicas", 3], "is more than -n 2"), (["--join", "run"], "needs the job's secret")],
)
def test_bad_flags_start_nothing(jobs, flags, words):
    assert words in finish(jobs.start("-m", "torchdist", "run", *flags, jobs.script("")), 1)
