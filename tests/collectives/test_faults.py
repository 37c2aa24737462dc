"""Faults in real jobs. The seeded run covers kills, exceptions and early ends at random points."""

import json
import math
import os
import signal
import socket
import struct
import subprocess
import time

import pytest

from tests.jobs import ROOT, finish, wait_for_output
from torchdist.collectives.control import liveness

FOR_EVER = """
    strategy = td.get_strategy()
    try:
        for step in range(10**6):
            assert strategy.group.all_reduce(torch.ones(500_000))[-1] == strategy.world_size
            if step == 3:
                print("running")
    except td.CollectiveError as error:
        print("caught", type(error).__name__, error.ranks, error)
"""


def test_a_short_seeded_run(jobs):
    assert "14 of 14 faults were handled" in finish(jobs.start(ROOT / "scripts/faults.py", "--faults=14"))


def test_a_kill_is_seen_though_the_rank_has_forked_and_shared_memory_is_gone_afterwards(jobs):
    script = """
    strategy = td.get_strategy()
    if strategy.rank == 1:
        parent = os.getpid()
        if os.fork() == 0:  # like a loader's worker, it outlives its parent for a while
            while not os.path.exists("told"):
                time.sleep(0.05)
            os._exit(0)
        with open("mapped", "w") as mapped:
            print(*(line.split()[4] for line in open("/proc/self/maps") if "/dev/shm" in line), file=mapped)
        os.kill(parent, signal.SIGKILL)
    strategy.barrier()
    """
    chief, victim = jobs.ranks(script, TORCHDIST_SILENCE_LIMIT=1000)
    try:
        assert f"PeerLostError: rank 1 (host {socket.gethostname()}, pid {victim.pid}) was killed" in finish(
            chief, 1
        )
    finally:
        (jobs.folder / "told").touch()
    inodes = set(map(int, (jobs.folder / "mapped").read_text().split()))  # others use the folder too
    assert inodes and not [entry.name for entry in os.scandir("/dev/shm") if entry.inode() in inodes]


def test_a_loaders_worker_does_not_collect_its_parents_garbage(jobs):
    """A store's or a group's destructor crashes a child only now and then, so this one says where it ran."""
    script = """
    import gc

    class Garbage:
        def __init__(self):
            self.cycle, self.pid = self, os.getpid()

        def __del__(self):
            print("collected by its", "maker" if os.getpid() == self.pid else "heir", flush=True)

    def collate(rows):
        gc.collect()
        return gc.isenabled()

    # As another library's hook may, this one allocates enough to start a collection.
    os.register_at_fork(before=Garbage, after_in_child=lambda: [[] for _ in range(100_000)])
    td.get_strategy().close()
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate)
    print("collectors:", list(loader), collate([]))
    """
    for output in map(finish, jobs.ranks(script)):
        assert "collectors: [True] True" in output and "its maker" in output and "its heir" not in output


@pytest.mark.parametrize(("victim", "transport"), [(0, "gloo"), (2, "shm")])
def test_with_a_silence_limit_a_frozen_rank_is_named_long_before_the_timeout(jobs, victim, transport):
    ranks = jobs.ranks(FOR_EVER, 3, TORCHDIST_SILENCE_LIMIT=3, TORCHDIST_TRANSPORT=transport)
    wait_for_output(ranks[victim], "running")
    ranks[victim].send_signal(signal.SIGSTOP)
    for process in ranks[:victim] + ranks[victim + 1 :]:
        output = finish(process)
        assert f"caught PeerLostError [{victim}] rank {victim} (host" in output and "frozen" in output


def test_a_cut_link_is_named_on_both_sides(jobs, hosts):
    prefixes = [hosts.prefixes[host] for host in (0, 0, 1)]
    ranks = jobs.ranks(FOR_EVER, 3, prefixes, hosts.addresses[0], TORCHDIST_SILENCE_LIMIT=3)
    wait_for_output(ranks[2], "running")
    hosts.cut()
    for process, culprit in zip(ranks, (2, 2, 0), strict=True):
        output = finish(process)
        assert f"caught PeerLostError [{culprit}]" in output and "cut off" in output


UNTIL_TOLD = """
    strategy = td.get_strategy()
    print("running")
    while not strategy.broadcast(os.path.exists("done")):
        strategy.group.all_reduce(torch.ones(50_000))
        time.sleep(0.05 * strategy.rank)
"""


def test_by_default_only_the_timeout_ends_the_wait_for_a_frozen_rank(jobs):
    assert liveness.silence_limit() == math.inf
    chief, victim = jobs.ranks(FOR_EVER.replace("500_000))", "500_000), timeout=2 if step > 3 else 60)"))
    wait_for_output(victim, "running")
    victim.send_signal(signal.SIGSTOP)
    output = finish(chief)
    assert "caught CollectiveTimeoutError [1]" in output and "frozen" in output


@pytest.mark.parametrize("strategy", ["mirrored", "parameter_server"])
def test_a_job_that_is_suspended_for_longer_than_its_timeout_goes_on(jobs, strategy):
    script = UNTIL_TOLD + "        td.Variable(0).assign_add(1)\n" * (strategy != "mirrored")
    servers = {"TORCHDIST_NUM_PS": 1, "TORCHDIST_CONSISTENCY": "async"} if strategy != "mirrored" else {}
    ranks = jobs.ranks(script, 2 + bool(servers), TORCHDIST_TIMEOUT=6, **servers)
    wait_for_output(ranks[1], "running")
    for number, seconds in ((signal.SIGSTOP, 7.5), (signal.SIGCONT, 0.5)):
        for process in ranks:
            process.send_signal(number)
        time.sleep(seconds)
    (jobs.folder / "done").touch()
    for process in ranks:
        finish(process)


def test_an_outage_shorter_than_the_timeout_is_outlasted_though_tcp_backs_off_for_longer(jobs, hosts):
    ranks = jobs.ranks(UNTIL_TOLD, 2, hosts.prefixes, hosts.addresses[0], TORCHDIST_TIMEOUT=11)
    wait_for_output(ranks[1], "running")
    with hosts.outage():
        time.sleep(7.5)  # TCP tries again after about 6.4 s, and then after 13
    (jobs.folder / "done").touch()
    for process in ranks:
        finish(process)


def test_a_busy_rank_is_reported_with_its_stack_and_the_job_goes_on(jobs):
    script = """
    import ctypes
    from torchdist.collectives import driver
    driver.STALL_SECONDS = 0.5
    strategy = td.get_strategy()

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 1:
                time.sleep(2)
            return index

    for batch in strategy.distribute(torch.utils.data.DataLoader(Rows(), 2)):
        strategy.gather(batch)
    driver.STALL_SECONDS = 60
    for busy in range(2):
        if strategy.rank == busy:
            ctypes.PyDLL(None).sleep(3)  # holds the GIL
        strategy.barrier()
    """
    output = "".join(map(finish, jobs.ranks(script)))
    assert output.count("waited 0.5 s so far in gather") == 1
    assert "missing rank 1" in output and "in __getitem__" in output


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_ctrl_c_ends_a_waiting_rank(jobs, transport):
    script = """
    strategy = td.get_strategy()
    if strategy.rank == 1:
        print("waiting")
        strategy.barrier()
    while not os.path.exists("interrupted"):
        time.sleep(0.05)
    strategy.barrier()
    """
    chief, waiter = jobs.ranks(script, TORCHDIST_TRANSPORT=transport)
    wait_for_output(waiter, "waiting")
    waiter.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(waiter, -signal.SIGINT)
    (jobs.folder / "interrupted").touch()
    assert "KeyboardInterrupt" in finish(chief, 1)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_starts_is_named(jobs, absent):
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.port()}
    output = finish(jobs.start(jobs.script("td.get_strategy(timeout=1)"), RANK=1 - absent, **variables), 1)
    assert f"timed out waiting for other workers after 1 s: missing rank {absent}" in output


def test_the_others_go_on_in_a_group_of_their_own_after_the_chief_finishes(jobs):
    script = """
    from torchdist.collectives.control import session
    session._LINGER_SECONDS = 0.01
    strategy = td.get_strategy()
    if strategy.rank:
        pair = td.Group("pair", 2, strategy.rank - 1, transport="gloo")
        pair.barrier()
    strategy.barrier()
    if strategy.rank:
        time.sleep(1)
        print("sum", pair.all_reduce(torch.tensor(strategy.rank)).item())
    """
    assert [finish(process).count("sum 3") for process in jobs.ranks(script, 3)] == [0, 1, 1]


def test_exit_with_calls_in_flight_is_clean(jobs):
    script = """
    from torchdist.collectives.calls import Operation
    groups = [td.Group("stuck", 2, rank, transport="gloo") for rank in range(2)]
    mine = torch.ones(100_000)
    groups[0].all_reduce(mine, async_op=True)
    def never(_, transports):
        transports.to(mine.device)
        print("stuck")
        transports.watchdog.wait_until(lambda: False)
    groups[1]._call(Operation("all_reduce(float32[100000], op=sum)", b"", never), async_op=True)
    td.Group("unformed", 2, 0).barrier(async_op=True)
    time.sleep(1)
    """
    output = finish(jobs.start(jobs.script(script)))
    assert [line for line in output.splitlines() if line and "Gloo" not in line] == ["stuck"]


def test_strangers_on_the_hubs_port_are_ignored(jobs):
    script = """
    import json
    strategy = td.get_strategy()
    if strategy.is_chief:
        notice = json.loads(td.collectives.control.job.current().store.get("torchdist/monitor"))
        print("port", tuple(notice["address"]))
    while not os.path.exists("done"):
        time.sleep(0.05)
    strategy.barrier()
    """
    ranks = jobs.ranks(script)
    wait_for_output(ranks[0], ")")
    host, port = ranks[0].output().partition("port ('")[2].partition(")")[0].split("', ")
    assert host == "127.0.0.1"
    texts = [b"[]", b"{", b"{}", json.dumps({"type": "abort", "token": "guess", "process": {}}).encode()]
    for data in [b"GET / HTTP/1.1\r\n\r\n", *(struct.pack("<II", len(text), 0) + text for text in texts)]:
        with socket.create_connection((host, int(port)), timeout=30) as stranger:
            stranger.sendall(data)
            assert stranger.recv(100) == b""
    (jobs.folder / "done").touch()
    for process in ranks:
        finish(process)


def test_too_little_shared_memory_means_a_warning_and_gloo(jobs):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a mount namespace needs root")
    script = """
    def work(strategy):
        model = strategy.prepare(torch.nn.Linear(500, 500))
        strategy.backward(model(torch.ones(1, 500)).sum() * strategy.rank)
        return model.weight.grad.unique().tolist()
    print("gradients", td.launch(work))
    """
    small = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"', "sh")
    output = finish(jobs.start(jobs.script(script), prefix=small))
    assert "gradients [[0.5], [0.5]]" in output
    assert "Using gloo" in output and "/dev/shm cannot supply" in output and "--shm-size" in output
