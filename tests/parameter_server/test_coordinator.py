import collections
import itertools
import os
import signal
import sys
import traceback

import pytest
import torch

import torchdist as td
from tests.jobs import wait_for
from tests.strategies import loops


@pytest.mark.parametrize("replicas", [1, 2])
def test_scheduled_steps_train_the_model(tasks, replicas):
    def work(strategy):
        torch.manual_seed(0)
        model = loops.mlp(torch.nn.BatchNorm1d(9))
        model, optimizer = strategy.prepare(model, loops.adamw(model))
        batches, rows = itertools.cycle(loops.loader(40)), td.Variable(0)

        def train(scale, *, tag):
            optimizer.zero_grad()
            strategy.backward((loss := loops.classify(model, batch := next(batches))) * scale["by"])
            optimizer.step()
            rows.assign_add(len(batch[0]))
            return {"loss": loss.detach(), "tag": tag}

        coordinator = td.Coordinator(strategy, [train])
        before = loops.classify(model.eval(), loops.rows(40))
        futures = [coordinator.schedule(train, {"by": torch.tensor(1.0)}, tag=(n, None)) for n in range(60)]
        coordinator.join()
        assert [future.result(0)["tag"] for future in futures] == [(n, None) for n in range(60)]
        assert loops.classify(model, loops.rows(40)) < 0.8 * before and model[1].num_batches_tracked > 0
        return strategy.global_step.read().item(), rows.read().item()

    job = tasks(work, ranks=3 * replicas, servers=2, consistency="async", replicas_per_worker=replicas)
    assert job.results() == [(60, 480 * replicas)] * replicas + [None] * 2 * replicas


def test_fast_workers_take_more(tasks):
    def work(strategy):
        done = td.Variable(0)

        def who():
            if strategy.rank == 1:
                wait_for(lambda: done.read() >= 19)
            done.assign_add(1)
            return strategy.rank

        coordinator = td.Coordinator(strategy, [who])
        return collections.Counter(
            future.result() for future in [coordinator.schedule("who") for _ in range(20)]
        )

    assert tasks(work, ranks=3, consistency="async").results()[0][2] >= 19


def test_failures_reach_the_chief(tasks):
    def work(strategy):
        def divide(number):
            return 1 / number

        def unsendable():
            return print

        coordinator = td.Coordinator(strategy, [divide, unsendable])
        error = coordinator.schedule(divide, 0).exception()
        assert isinstance(error, ZeroDivisionError) and "1 / number" in "".join(
            traceback.format_exception(error)
        )
        coordinator.join()
        coordinator.schedule(unsendable)
        with pytest.raises(TypeError, match="builtin_function"):
            coordinator.join()
        with pytest.raises(TypeError, match="divide/args"):
            coordinator.schedule(divide, object())
        with pytest.raises(ValueError, match="not among"):
            coordinator.schedule(print)
        with pytest.raises(ValueError, match="def"):
            td.Coordinator(strategy, [lambda: 0])
        return coordinator.schedule(divide, 4).result()

    assert tasks(work, consistency="async").results() == [0.25, None]
    assert "consistency='async'" in str(tasks(work).error(0))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_function_that_was_cut_short_runs_again_and_its_updates_apply_once(
    tasks, tmp_path, monkeypatch, number
):
    monkeypatch.setenv("TORCHDIST_SILENCE_LIMIT", "2")

    def work(strategy):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
        before, after = td.Variable(0), td.Variable(0)

        def once():
            ticket = before.assign_add(1)
            optimizer.zero_grad()
            strategy.backward(-model.weight.sum())
            optimizer.step()
            if not (tmp_path / "victim").exists():
                (tmp_path / "victim").write_text(str(strategy.rank))
                os.kill(os.getpid(), number)
            strategy.update(after, torch.add, 1)
            return ticket.item()

        coordinator = td.Coordinator(strategy, [once])
        tickets = [coordinator.schedule(once).result() for _ in range(2)]
        (tmp_path / "done").touch()
        wait_for((tmp_path / "thawed").exists)
        coordinator.join()
        return tickets, model.weight.item(), before.read().item(), after.read().item()

    job = tasks(work, ranks=3, servers=2, consistency="async")
    wait_for((tmp_path / "done").exists)
    if number == signal.SIGSTOP:  # it goes on with the function that another has since finished
        job.signal(int((tmp_path / "victim").read_text()), signal.SIGCONT)
    (tmp_path / "thawed").touch()
    assert job.result(0) == ([1, 2], 2, 2, 2)


def test_a_chief_without_workers_is_told(tasks):
    def work(strategy):
        def die():
            os._exit(1)

        td.Coordinator(strategy, [die]).schedule(die).result()

    error = tasks(work, consistency="async", timeout=3).error(0)
    assert isinstance(error, td.PeerLostError) and "No worker" in str(error)


def test_a_bad_function_or_result_fails_only_its_own_future(tasks):
    def work(strategy):
        def text(megabytes):
            return "x" * (megabytes << 20)

        def shout():
            raise KeyError(text(65))

        def leave():
            sys.exit(3)

        def odd():
            return torch.zeros(1, dtype=torch.float8_e4m3fnuz)

        def crash():
            os.kill(os.getpid(), signal.SIGKILL)

        coordinator = td.Coordinator(strategy, [text, shout, leave, odd, crash])
        futures = [coordinator.schedule(text, 65), *map(coordinator.schedule, [shout, leave, odd, crash])]
        errors = [repr(future.exception())[:200] for future in futures]
        return errors, [
            len(each.result()) >> 20 for each in [coordinator.schedule(text, size) for size in (1, 0)]
        ]

    errors, sizes = tasks(work, ranks=4, consistency="async").result(0)
    expected = [
        "64 MB",
        "KeyError",
        "SystemExit: 3",
        "float8_e4m3fnuz",
        "2 workers ended while they ran crash",
    ]
    assert all(words in error for words, error in zip(expected, errors, strict=True)) and sizes == [1, 0], (
        errors
    )
