"""`torchdist status`, and where a job's time goes."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, gpus
from tests.jobs import ROOT, wait_for, wait_for_output
from tests.strategies import loops
from torchdist import cli
from torchdist.callsite import user_line
from torchdist.collectives.control import census
from torchdist.collectives.control.pace import Pace
from torchdist.status import command as status
from torchdist.status import protocol

SCRIPT = """
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            time.sleep(0.04 * (strategy.rank == 1))
            while strategy.rank == 2 and os.path.exists("stick"): time.sleep(0.01)
            return torch.ones(2)

    sys.argv[0] = os.environ["NAME"]
    strategy = td.get_strategy(transport=os.environ["TRANSPORT"])
    model = torch.nn.Linear(2, 1)
    model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
    for x in strategy.distribute(torch.utils.data.DataLoader(Rows(), 3)):
        strategy.backward(model(x).mean())
        optimizer.step()
"""


def job_named(name):
    return next((job for job in status.jobs() if job["script"] == name), None)


def phases(name):
    return [row["phase"] for row in job_named(name)["ranks"]]


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_slow_a_stuck_a_frozen_and_a_killed_job(jobs, capsys, transport):
    name = f"\x1b[2J{os.getpid()}.py"
    ranks = jobs.ranks(
        SCRIPT, 3, NAME=name, TRANSPORT=transport, TORCHDIST_TIMEOUT=8 * (transport == "gloo") or 60
    )
    if transport == "gloo":  # whose short timeout makes heartbeats quicker
        wait_for_output(ranks[0], "rank 1 (host")
        assert "ms a step loading" in ranks[0].output()
        job = job_named(name)
        assert job["slowest"] == 1 and all(0 < row["rows_a_second"] <= 26 for row in job["ranks"])
        assert [max(row["spent"], key=row["spent"].get) for row in job["ranks"]] == [
            "waiting",
            "loading",
            "waiting",
        ]
        assert ranks[0].output().count("steadily slower") == 1
        return
    wait_for(lambda: (job := job_named(name)) and all(row["step"] for row in job["ranks"]))
    (jobs.folder / "stick").touch()
    wait_for(lambda: (job := job_named(name))["slowest"] == 2 and job["ranks"][2]["seconds"] > 0.5)
    assert cli.main(["status", "--json"]) == 0
    (job,) = [job for job in json.loads(capsys.readouterr().out)["jobs"] if job["script"] == name]
    assert [(row["phase"], row["where"]) for row in job["ranks"]] == [("waiting", "train.py:17")] * 2 + [
        ("loading", "train.py:9")
    ]
    cli.main(["status"])
    assert (
        "\x1b" not in (text := capsys.readouterr().out)
        and f"{os.getpid()}.py: 3 ranks, waiting for rank 2" in text
    )
    (jobs.folder / "stick").unlink()
    for frozen in (1, 0):
        ranks[frozen].send_signal(signal.SIGSTOP)
        expected = ["not answering" if rank == frozen else "waiting" for rank in range(3)]
        wait_for(lambda e=expected, f=frozen: phases(name) == e and job_named(name)["slowest"] == f)
        ranks[frozen].send_signal(signal.SIGCONT)
    wait_for(lambda: (job_named(name)["ranks"][0]["step"] or 0) > job["ranks"][0]["step"] + 3)
    for rank in ranks:
        rank.kill()
        rank.wait()
    assert job_named(name) is None


STUCK = """
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            time.sleep(600)

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.argv[0] = os.environ["NAME"]
    strategy = td.get_strategy(timeout=600)
    if strategy.rank == 0:
        strategy.group.barrier(key="k")
    if strategy.rank == 1:
        strategy.group.barrier(key="k", async_op=True).wait()
    next(iter(torch.utils.data.DataLoader(Rows(), num_workers=1)))
"""


def test_keyed_waits_a_stuck_worker_and_callers_that_hang_up_or_come_together(jobs):
    ranks = jobs.ranks(STUCK, 3, NAME=(name := f"{os.getpid()}.py"))
    wait_for(
        lambda: (job := job_named(name)) and job["slowest"] == 2 and job["ranks"][2]["where"] == "train.py:17"
    )
    assert phases(name) == ["waiting", "waiting", "computing"]
    ranks[0].send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(4) as askers:
        assert list(askers.map(phases, [name] * 4)) == [["not answering", "waiting", "computing"]] * 4
    ranks[0].send_signal(signal.SIGCONT)  # it now answers callers that have gone
    wait_for(lambda: phases(name) == ["waiting", "waiting", "computing"])
    assert [each.poll() for each in ranks] == [None] * 3


def test_a_rank_that_cannot_reach_its_chief_is_shown(jobs):
    variables = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.port()}
    jobs.start(jobs.script(STUCK), NAME=(name := f"{os.getpid()}.py"), **variables)
    wait_for(lambda: job_named(name))
    assert [(row["rank"], row["phase"]) for row in job_named(name)["ranks"]] == [(1, "waiting")]


def test_a_frozen_server_is_named(jobs):
    ranks = jobs.ranks(SCRIPT, 2, NAME=(name := f"{os.getpid()}.py"), TRANSPORT="auto", TORCHDIST_NUM_PS=1)
    wait_for(lambda: (job := job_named(name)) and job["ranks"][0]["step"])
    ranks[1].send_signal(signal.SIGSTOP)
    wait_for(lambda: "1 rank, waiting for parameter server 0" in status.describe(job_named(name)))
    assert phases(name) == ["waiting"]


def test_a_rank_that_has_finished_holds_nobody_up():
    ranks = [{"rank": rank, **census.whereabouts(), "seconds": 9} for rank in range(3)]
    ranks[0]["phase"], ranks[2] = "waiting", ranks[2] | protocol.unknown("gone")
    assert census._holding_up(ranks) == 1


def test_a_scripts_name_reaches_errors_as_text():
    assert eval(compile("line()", "a\x1b[2J.py", "eval"), {"line": user_line}) == r"a\x1b[2J.py:1"


def test_with_no_job_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(protocol, "addresses", list)
    assert cli.main(["status"]) == 0 and "No torchdist job" in capsys.readouterr().out


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs to become another user")
def test_another_user_is_told_nothing():
    with td.get_strategy("one_device"):
        (address,) = [each for each in protocol.addresses() if each.name.endswith(b"-%d" % os.getpid())]
        heard = []
        for user in (0, 65534):
            with socket.socket(socket.AF_UNIX) as connection:
                if not (child := os.fork()):
                    os.setuid(user)
                    connection.connect(address.name)
                    os._exit(0)
                os.waitpid(child, 0)
                heard.append(bool(connection.recv(1 << 16)))
    assert heard == [True, False]


def test_many_ranks_that_are_alike_share_a_row():
    ranks = [
        {"rank": rank, "host": f"h{rank // 8}", **census.whereabouts(), "step": 5} for rank in range(1024)
    ]
    ranks[700] |= protocol.unknown("not answering")
    lines = status.describe({"script": "a.py", "slowest": 700, "ranks": ranks}).splitlines()
    assert len(lines) == 4 and "128 hosts" in lines[2] and lines[3].split()[:2] == ["700", "h87"]


@pytest.mark.parametrize(("slow", "named"), [([], None), ([1, 3], None), ([2, 3, 4], 1)])
def test_only_a_rank_that_stays_slow_is_named(slow, named):
    pace, totals = Pace(), [[0.0] * 6 for _ in range(3)]
    for window_number in range(5):
        for rank, own in enumerate(totals):
            extra = float(window_number in slow)
            gains = [10, 80, 1 + extra * (rank == 1), 0.1, 0.1 + extra * (rank != 1), 0]
            own[:] = map(sum, zip(own, gains, strict=True))
            pace.note(rank, list(own))
    assert (pace.straggler() or [None])[0] == named


@pytest.mark.parametrize("setup", [{"device": "cpu"}, pytest.param(NCCL, marks=gpus(2))], ids=str)
def test_our_calls_are_ranges_in_the_profiler(setup):
    def work(strategy):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loops.train(strategy, strategy.prepare, loops.loader(8))
        return {event.name for event in profile.events()}

    for names in pool.run(work, **setup):
        assert {
            "torchdist: backward",
            "torchdist: next(loader)",
            "torchdist: next(loader) on loader 0",
            "torchdist: backward() on loader 0",
        } <= names


def test_saves_and_restores_are_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO, "torchdist")
    checkpointer = td.Checkpointer(tmp_path, every=1)
    checkpointer.step()
    checkpointer.restore()
    assert caplog.messages == [
        f"Saved step 1 in {tmp_path}/000001-step-1",
        f"Restored step 1 from {tmp_path}/000001-step-1",
    ]


def test_the_installed_command_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "scripts/torchdist", "status", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "jobs" in json.loads(done.stdout)
    assert "torchdist.status.command" in done.stderr and " torch\n" not in done.stderr
