import os
import signal
import threading
import time
import traceback

import pytest

import torchdist as td
from tests.jobs import ROOT, finish, is_running, wait_for


def test_it_works_repeatedly_on_code_that_has_no_file(jobs):
    notebook = """
import dataclasses, torch, torchdist as td
torch.ones(3, requires_grad=True).sum().backward()
@dataclasses.dataclass
class Result:
    total: torch.Tensor
def cell(strategy, step):
    return Result(strategy.reduce(torch.tensor(offset + step * strategy.rank), "sum")), strategy.rank
for offset in (0, 100):
    results = td.launch(cell, 5, transport="gloo")
    print([(type(result) is Result, int(result.total), rank) for result, rank in results])
"""
    output = finish(jobs.start("-c", notebook))
    assert "[(True, 5, 0), (True, 5, 1)]" in output and "[(True, 205, 0), (True, 205, 1)]" in output


@pytest.mark.parametrize("how", ["raises", "is killed"])
def test_it_raises_the_first_failure_and_leaves_no_process(tmp_path, how):
    def misbehave(strategy):
        if (helper := os.fork()) == 0:
            time.sleep(300)
            os._exit(0)
        (tmp_path / str(strategy.rank)).write_text(f"{os.getpid()} {helper}")
        strategy.barrier()
        if strategy.rank == 1:
            if how == "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("the real cause")
        time.sleep(300) if strategy.rank == 2 else strategy.barrier()

    with pytest.raises(KeyError if how == "raises" else td.PeerLostError) as caught:
        td.launch(misbehave, replicas=3, device="cpu")
    told = "".join(traceback.format_exception(caught.value))
    assert "rank 1" in told and ('raise KeyError("the real cause")' if how == "raises" else "SIGKILL") in told
    pids = [int(pid) for path in tmp_path.iterdir() for pid in path.read_text().split()]
    assert len(pids) == 6
    wait_for(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(("watched", "code"), [("SIGTERM", 75), ("SIGUSR2", -signal.SIGTERM)])
def test_a_signal_to_the_parent_is_passed_on_and_waited_for(jobs, watched, code):
    script = f"""
    def train(strategy):
        checkpointer = td.Checkpointer("run", log={{}})
        checkpointer.restore()
        with checkpointer.watch({watched!r}):
            while True:
                checkpointer.step()
                open("running", "w").close()
                time.sleep(0.3)
    (own := td.Checkpointer("run", log={{}})).save()  # the replicas take the directory over
    own.wait()
    td.launch(train)
    """
    parent = jobs.start(jobs.script(script))
    wait_for(lambda: (jobs.folder / "running").exists() or parent.poll(), parent.output)
    parent.terminate()
    finish(parent, code)
    assert len(list(jobs.folder.glob("run/*/manifest.json"))) == 1 + (code == 75)


def test_replicas_die_with_their_parent(jobs):
    script = """
    def idle(strategy):
        open(f"{os.getpid()}.pid", "w").close()
        time.sleep(300)
    td.launch(idle)
    """
    parent = jobs.start(jobs.script(script))
    wait_for(lambda: len(list(jobs.folder.glob("*.pid"))) == 2, parent.output)
    parent.kill()
    wait_for(lambda: not any(is_running(path.stem) for path in jobs.folder.glob("*.pid")))


def test_replicas_die_with_a_parent_that_is_killed_while_they_start(jobs):
    script = """
    from torchdist.strategies.launching import parent
    def die(children, *_):
        print(*(child.popen.pid for child in children))
        os.kill(os.getpid(), signal.SIGKILL)
    parent._collect = die
    td.launch(print)
    """
    pids = finish(jobs.start(jobs.script(script)), -signal.SIGKILL).split()
    assert len(pids) == 2
    wait_for(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((print,), {"replicas": 0}, ValueError, "replicas must be"),
        ((print,), {"strategy": "ddp"}, ValueError, "Unknown strategy"),
        ((print,), {"transport": "mpi"}, ValueError, "Unknown transport"),
        ((print, threading.Lock()), {}, TypeError, "cannot be sent"),
        (("train.py",), {}, TypeError, "a function"),
    ],
)
def test_bad_arguments(arguments, options, error, words):
    with pytest.raises(error, match=words):
        td.launch(*arguments, **options)


def test_the_demo(jobs):
    accuracy, distance = (
        float(line.split()[-1]) for line in finish(jobs.start(ROOT / "examples/digits.py")).splitlines()[-2:]
    )
    assert accuracy >= 0.96 and distance < 1e-9
