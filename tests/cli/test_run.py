import json
import re
import signal
import subprocess
import sys

import pytest

from tests.jobs import finish, is_running, wait_for, wait_for_output
from torchdist.cli import main

# Scripts that import no torch start quickly.
PREAMBLE = "import os, signal, subprocess, sys, time\nrank = int(os.environ['RANK'])\n"


def run(jobs, text, *flags, arguments=()):
    (jobs.folder / "a script.py").write_text(PREAMBLE + text)
    return jobs.start("-m", "torchdist", "run", "-n", 2, *flags, "a script.py", *arguments)


def test_lines_carry_the_rank_and_arguments_stay_text(jobs):
    output = finish(run(jobs, "print(sys.argv[1:], end='')", arguments=["-n", "$(a) b", "--help"]))
    assert sorted(output.splitlines()) == [f"[rank {rank}] ['-n', '$(a) b', '--help']" for rank in range(2)]


def test_the_first_failure_is_shown_last_not_its_echo(jobs):
    script = (
        "import atexit, torchdist as td\n"
        "atexit.register(time.sleep, rank)\n"
        "strategy = td.get_strategy()\n"
        "1 / (1 - rank)\n"
        "strategy.barrier()"
    )
    output = finish(run(jobs, script), 1)
    assert re.search(r"\[rank 0\] .*PeerLostError", output)
    assert re.search(
        r"first failure: rank 1 .* code 1\nTraceback.*\nZeroDivisionError.{,30}$", output, re.DOTALL
    )


def test_it_restarts_the_job_as_often_as_it_may(jobs):
    script = "print('try', os.environ['TORCHELASTIC_RESTART_COUNT'])\nsys.exit(3)"
    output = finish(run(jobs, script, "--max-restarts=2"), 3)
    assert re.findall(r"\[rank 0\] try (.)", output) == ["0", "1", "2"]


def test_signals_are_passed_on_and_75_comes_back(jobs):
    script = (
        "signal.signal(signal.SIGUSR1, lambda *_: print('heard'))\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))\n"
        "print('ready')\n"
        "time.sleep(100)"
    )
    process = run(jobs, script, "--max-restarts=1")
    for words, number in (("ready", signal.SIGUSR1), ("heard", signal.SIGTERM)):
        for rank in range(2):
            wait_for_output(process, f"[rank {rank}] {words}")
        process.send_signal(number)
    assert "Restarting" not in finish(process, 75)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 137), (signal.SIGKILL, -9)])
def test_no_child_is_left_behind(jobs, number, code):
    script = (
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "print('pid', os.getpid(), 'pid', subprocess.Popen(['sleep', '100']).pid if sys.argv[1] == '15' else "
        "1e99)\ntime.sleep(100)"
    )
    process = run(jobs, script, "--grace=1", arguments=[int(number)])
    wait_for(lambda: process.output().count("\n") == 2, process.output)
    pids = re.findall(r"pid (\d+)\s", process.output())
    process.send_signal(number)
    finish(process, code)
    wait_for(lambda: not any(map(is_running, pids)))


def test_bad_arguments(capsys):
    assert main(["run", "missing.py"]) == 1
    assert "no script 'missing.py'" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["run", "-n", "1000000", __file__])


def test_a_tf_config_task_starts_its_replicas(jobs):
    script = jobs.script("""
        strategy = td.get_strategy(replicas_per_worker=2)
        everyone = strategy.gather([[strategy.rank, strategy.local_rank, sys.argv[1]]])
        strategy.print(everyone)
    """)
    cluster = {"worker": [f"127.0.0.1:{jobs.port()}" for _ in range(2)]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": task}}) for task in range(2)
    ]
    outputs = list(map(finish, [jobs.start(script, "a b", TF_CONFIG=config) for config in configs]))
    assert str([[rank, rank % 2, "a b"] for rank in range(4)]) in outputs[0]


def test_nohup_a_full_log_and_a_requeue_signal(jobs):
    script = """
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(75))
    print("to a log that is full")
    open(f"started {os.getpid()}", "w")
    time.sleep(100)
    """
    shell = ("sh", "-c", 'exec nohup "$@" > /dev/full', "sh")
    process = jobs.start("-m", "torchdist", "run", "--max-restarts", 1, jobs.script(script), prefix=shell)
    wait_for(lambda: list(jobs.folder.glob("started*")))
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGUSR1)
    finish(process, 75)
    assert len(list(jobs.folder.glob("started*"))) == 1


def test_a_tf_config_task_exits_with_75_when_its_replicas_have_saved(jobs):
    script = jobs.script("""
        td.get_strategy(replicas_per_worker=2)
        with td.Checkpointer("run").watch() as checkpointer:
            while True:
                checkpointer.step()
                print("running" * (checkpointer.steps == 2), end="")
    """)
    config = {"cluster": {"worker": [f"127.0.0.1:{jobs.port()}"]}, "task": {"type": "worker"}}
    wait_for_output(process := jobs.start(script, TF_CONFIG=json.dumps(config)), "running")
    process.terminate()
    assert "saved step" in finish(process, 75)


def test_the_chief_shows_a_prompt_and_reads_the_answer(jobs):
    (script := jobs.folder / "train.py").write_text(f"{PREAMBLE}if rank == 0:\n    breakpoint()\n    pass\n")
    command = [sys.executable, "-m", "torchdist", "run", "-n", "2", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        shown = b""
        while not shown.endswith(b"[rank 0] (Pdb) "):
            shown += (letter := process.stdout.read(1))
            assert letter, shown
        assert process.communicate(b"p 6 * 7\ncontinue\n", 60)[0].startswith(b"42\n[rank 0] (Pdb) ")
    assert process.returncode == 0


def test_logs_keep_each_ranks_output_through_restarts_and_tags_can_go(jobs):
    script = (
        "print('out', rank)\n"
        "print('err', file=sys.stderr)\n"
        "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    )
    output = finish(run(jobs, script, "--log-dir", "a/logs", "--no-tag", "--max-restarts=1"))
    assert "[rank" not in output and output.count("out 1") == 2
    assert sorted((jobs.folder / "a/logs/rank-1.log").read_text().splitlines()) == ["err"] * 2 + ["out 1"] * 2


def test_a_rank_that_raised_and_then_hung_is_still_the_first_cause(jobs):
    script = (
        "import atexit\n"
        "if rank:\n"
        "    atexit.register(lambda: (open('raised', 'w'), time.sleep(100)))\n"
        "    raise KeyError('the cause')\n"
        "while not os.path.exists('raised'): time.sleep(0.01)\n"
        "raise RuntimeError('Connection closed by peer [127.0.0.1]:1')"
    )
    output = finish(run(jobs, script), 143)
    assert re.search(
        r"first failure: rank 1 .* raised, and then did not exit\n.*'the cause'\n$", output, re.DOTALL
    )


def test_each_job_gets_a_token_unless_the_user_has_one(jobs, monkeypatch):
    script = "print(os.environ['TORCHDIST_TOKEN'])"
    first, second = (set(finish(run(jobs, script, "--no-tag")).split()) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second
    monkeypatch.setenv("TORCHDIST_TOKEN", "mine")
    assert finish(run(jobs, script, "--no-tag")).split() == ["mine"] * 2


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(r"torchdist \d+\.\d+\.\d+, torch .*\n", capsys.readouterr().out)
