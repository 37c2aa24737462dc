"""Loops that keep state outside the checkpointer's objects, or in several runs. Rank 1 dies at one point."""

import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchdist as td
from tests.elastic.runs import Run
from tests.jobs import finish
from tests.strategies.test_same_answer import assert_same

SCRIPT = """
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    strategy = td.get_strategy(device="cpu", min_replicas=1, timeout=60)
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
    model[0].requires_grad_(False)
    model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    loader = strategy.distribute(torch.utils.data.DataLoader(torch.randn(24, 2), 6, shuffle=True))
    held = {"model": model, "optimizer": optimizer}
    checkpointer = td.Checkpointer(f"run-{strategy.world_size}", loader=loader, **held)
    is_doomed = strategy.rank == 1

    def die_at(steps):
        if is_doomed and checkpointer.steps == steps:
            os.kill(os.getpid(), signal.SIGKILL)

    def update(x):
        optimizer.zero_grad()
        strategy.backward((model(x) - x).square().mean())
        optimizer.step()

    def train(before_step=lambda epoch: None, after_step=lambda: None):
        for epoch in loader.epochs(3):
            for x in loader:
                update(x)
                before_step(epoch)
                checkpointer.step()
                if after_step():
                    return
"""

LOOPS = {
    "in an evaluation": """
    def evaluate():
        model.eval()
        die_at(6)
        strategy.barrier()
        model.train()
    checkpointer.run(lambda: train(after_step=evaluate))
    """,
    "back past an unfreezing": """
    def unfreeze(epoch):
        if epoch >= 1:
            model.requires_grad_(True)
        die_at(6)
        strategy.barrier()
    checkpointer.run(lambda: train(unfreeze))
    """,
    "in the first of two runs": """
    for _ in range(2):
        checkpointer.run(lambda: train(after_step=lambda: die_at(9)))
    """,
    "back to the start of the second run": """
    checkpointer.run(train)
    checkpointer.save()
    optimizer.param_groups[0]["lr"] = 0.01
    checkpointer.run(lambda: train(lambda _: (die_at(12), strategy.barrier())))
    """,
    "after the others have returned": """
    checkpointer.run(lambda: train(after_step=lambda: checkpointer.steps >= 7 and not die_at(7)))
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_it_ends_as_if_nothing_had_happened(jobs, loop):
    text = (
        SCRIPT
        + LOOPS[loop]
        + 'torch.save([checkpointer.steps, model.state_dict()], os.environ["WORLD_SIZE"])'
    )
    finish(jobs.ranks(text, 1)[0])
    assert "lost rank 1" in finish(jobs.ranks(text, 2)[0])
    assert_same(torch.load(jobs.folder / "2"), torch.load(jobs.folder / "1"), 1e-9)


def test_a_death_between_two_runs_does_not_go_back_into_the_first(jobs):
    text = (
        SCRIPT
        + "    checkpointer.run(train)\n    strategy.barrier()\n    die_at(12)\n    checkpointer.run(train)"
    )
    assert "had saved the state that it began with" in finish(jobs.ranks(text)[0], 1)


def test_a_loader_that_the_checkpointer_lacks_is_refused(jobs):
    text = SCRIPT + '    checkpointer = td.Checkpointer("other", **held)\n    checkpointer.run(train)'
    assert "but the Checkpointer lacks it" in finish(jobs.ranks(text, 1)[0], 1)


def test_an_object_that_differs_between_ranks_gets_a_warning(jobs):
    text = """
    own = {"sum": 0}
    checkpointer = td.Checkpointer("other", model=model, optimizer=optimizer, loader=loader, own=own)
    checkpointer.run(lambda: train(lambda epoch: own.update(sum=epoch * strategy.rank)))
    """
    assert finish(jobs.ranks(SCRIPT + text)[0]).count("own differs between ranks") == 1


def test_a_joiner_gets_a_variable(jobs):
    run = Run(jobs, 1, faults=[["0", 8, "forward", "await a joiner"]], every=None, variable=True)
    run.join("joiner")
    assert run.survive("joiner") == [[2, 10]]


def test_td_launch_outlives_a_replica(tmp_path):
    def work(strategy):
        model, is_doomed = strategy.prepare(nn.Linear(1, 1)), strategy.is_chief
        loader = strategy.distribute(DataLoader(torch.ones(8, 1), 2))
        checkpointer = td.Checkpointer(tmp_path, model=model, loader=loader)

        def count():
            for _ in loader:
                if is_doomed and checkpointer.steps == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                checkpointer.step()
            return checkpointer.steps, strategy.world_size

        return checkpointer.run(count)

    assert td.launch(work, device="cpu", min_replicas=1) == [None, (4, 1)]
