"""Past 64 ranks no process keeps a socket for each rank. Here that limit is lowered."""

import contextlib
import json
import os
import random
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.gpu.marks import gpus
from tests.jobs import finish
from torchdist.collectives.calls import Operation
from torchdist.collectives.control import job as jobs_module
from torchdist.collectives.control.monitor import Monitor

HOSTS = [0, 1, 0, 2, 1, 1, 0, 2, 3, 1, 2, 0]  # by rank: uneven, interleaved, and one with a single rank
LARGE = f"""
    from tests.collectives import test_large_jobs as checks
    from torchdist.collectives.control import line
    line.MOST_DIRECT_RANKS = 0
    rank = int(os.environ["RANK"])
    os.environ["GROUP_RANK"] = str({HOSTS}[rank])
"""


def connections():
    """The ports at both ends of each."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as line:
                    if line.family != socket.AF_UNIX:
                        found.append((line.getsockname()[1], line.getpeername()[1]))
    return found


def test_starting_loading_and_saving_connect_hosts_and_not_ranks(jobs):
    script = """
    import json
    from tests.strategies import loops, plain, test_same_answer as same
    strategy = td.get_strategy(device="cpu")
    for name in ("shuffled", "iterable_dataset", "batch_norm_2d", "large_layers"):
        same.assert_same(*(loops.run_loop(each, name, False) for each in (strategy, plain.Plain())), 1e-9)
    model = strategy.prepare(torch.nn.Linear(300, 300))
    checkpointer = td.Checkpointer("run", model=model, own={"noise": torch.rand(5000).tolist()})
    checkpointer.save()
    assert checkpointer.restore()
    assert strategy.gather([str(rank) * 9000]) == [str(each) * 9000 for each in range(strategy.world_size)]
    json.dump(checks.connections(), open(f"{rank}.json", "w"))
    strategy.barrier()
    """
    for each in jobs.ranks(LARGE + script, len(HOSTS)):
        finish(each)
    ends = [json.loads((jobs.folder / f"{rank}.json").read_text()) for rank in range(len(HOSTS))]
    owners = {(theirs, own): rank for rank, pairs in enumerate(ends) for own, theirs in pairs}
    for rank, pairs in enumerate(ends):
        peers = {owners[tuple(pair)] for pair in pairs if tuple(pair) in owners}
        by_host = Counter(HOSTS[peer] for peer in peers if HOSTS[peer] != HOSTS[rank])
        assert max(by_host.values(), default=0) <= 2, (rank, peers)  # a host's leader, and its relay
        assert rank or len(by_host) == 3


def transfers_agree_with_the_plain_result(strategy):
    comm, draw = strategy._setup.mesh.step, random.Random(0)
    rank, ranks = comm.rank, range(comm.size)

    def piece(sender, receiver, length):
        return (torch.arange(length) + 16 * sender + receiver).to(torch.uint8)

    def check(_, transports):
        hierarchy = transports.for_messages()
        for choices in ([0], [3], [0, 0, 0, 5], [0, 1, 7, 40], [1, 300_000]):
            sizes = [[draw.choice(choices) for _ in ranks] for _ in ranks]
            source = torch.cat([piece(rank, each, sizes[rank][each]) for each in ranks])
            wanted = torch.cat([piece(each, rank, sizes[each][rank]) for each in ranks])
            result = torch.empty_like(wanted)
            hierarchy.swap(source, result, sizes[rank], [row[rank] for row in sizes])
            assert torch.equal(result, wanted)
            whole = [piece(each, 0, sizes[each][0]) for each in ranks]
            for pieces in (
                [each.clone() for each in whole],
                list(torch.cat(whole).split(list(map(len, whole)))),
            ):
                for other in pieces[:rank] + pieces[rank + 1 :]:
                    other.zero_()
                hierarchy.all_gather(pieces)
                assert all(map(torch.equal, pieces, whole))
        for gloo in transports._backends.values():  # or gloo's keys have changed, and each is read alone
            assert len(gloo._store._addresses) == gloo.size
        return type(hierarchy).__name__

    assert comm.call(Operation("checks", b"", check)) == "Hierarchy"


@pytest.mark.parametrize("host", ["", "rank // 2"], ids=["interleaved", "in-order"])
def test_transfers_through_the_hosts_leaders(jobs, host):
    script = f"""
    os.environ["GROUP_RANK"] = str({host or 'os.environ["GROUP_RANK"]'})
    checks.transfers_agree_with_the_plain_result(td.get_strategy(device="cpu"))
    """
    for each in jobs.ranks(LARGE + script, 5):
        finish(each)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpus(3))])
def test_torchs_own_groups_meet_through_the_monitor(jobs, device):
    script = f"""
    import torch.distributed as dist
    from tests.strategies import loops, plain, test_same_answer as same
    os.environ["GROUP_RANK"], os.environ["LOCAL_RANK"] = "0", str(rank)
    strategy = td.get_strategy(device="{device}")
    assert not any(pair[1] == int(os.environ["MASTER_PORT"]) for pair in checks.connections()) or not rank
    dist.all_reduce(total := torch.ones(1, device=strategy.device))
    assert total == 3 == strategy.group.all_reduce(torch.ones_like(total))
    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(total, group=pair)
        assert total == 6
    strategy.barrier()
    """
    for each in jobs.ranks(LARGE + script, 3, CUDA_VISIBLE_DEVICES="0,1,2" * (device == "cuda")):
        finish(each)


def test_ranks_that_wait_for_a_late_chief_hold_no_socket_of_the_launchers_store(jobs):
    script = """
    import threading
    def count():
        while True:
            held = any(pair[1] == int(os.environ["MASTER_PORT"]) for pair in checks.connections())
            open(f"looks {rank}", "a").write("1" if held else "0")
            time.sleep(0.02)
    threading.Thread(target=count, daemon=True).start()
    while not rank and not (os.path.exists("looks 1") and os.path.getsize("looks 1") > 75):
        time.sleep(0.02)
    td.get_strategy(device="cpu").barrier()
    """
    finish(jobs.torchrun(jobs.script(LARGE + script), "--standalone", "--nproc-per-node=2"))
    assert "0" in (jobs.folder / "looks 1").read_text()[50:75]


@pytest.fixture
def job():
    return jobs_module.Job.hosting(Monitor(1), jobs_module.this_process(0), None, 30)


def test_the_monitors_store_behaves_as_torchs(job):
    def use(store):
        store = dist.PrefixStore("a", store).clone()
        store.multi_set(["x", "y"], [b"\xff\0", "text"])
        store.append("x", "!")
        found = [store.add("n", 2), store.add("n", 3), store.get("n"), store.multi_get(["x", "y"])]
        found += [store.compare_set(*each) for each in (("y", "no", "1"), ("y", "text", "2"), ("z", "", "3"))]
        return [*found, store.delete_key("x"), store.check(["x", "y"]), store.check(["y"]), store.num_keys()]

    assert use(job.store) == use(dist.HashStore())


def test_a_wait_on_it_ends_with_the_keys_the_timeout_or_the_job(job):
    setters = [threading.Timer(0.05 * n, job.store.set, (key, key)) for n, key in enumerate("ba", 1)]
    for setter in setters:
        setter.start()
    assert job.store.multi_get(["a", "b"]) == [b"a", b"b"]
    with pytest.raises(dist.DistStoreError, match=r"never.*timed out"):
        job.store.wait(["a", "never"], timedelta(milliseconds=50))
    with pytest.raises(dist.DistStoreError):
        job.store.add("a", 1)
    (leaving := threading.Timer(0.05, job.leave, ("finished", True))).start()
    with pytest.raises(dist.DistStoreError, match="has left the job"):
        job.store.get("never")
    for thread in (*setters, leaving):
        thread.join()


def test_a_key_that_is_deleted_while_it_is_awaited_blocks_only_its_reader(job):
    job.store.set("b", "old")
    with ThreadPoolExecutor(1) as reader:
        found = reader.submit(job.store.multi_get, ["a", "b"])
        time.sleep(0.05)
        assert job.store.delete_key("b")
        job.store.set("a", "1")
        job.store.set("b", "2")
        assert found.result() == [b"1", b"2"]


def test_the_store_outlasts_the_chiefs_script(jobs):
    script = """
    from torchdist.collectives.control import session
    session._LINGER_SECONDS = 0
    td.get_strategy(device="cpu").barrier()
    if rank:
        time.sleep(1)
        (torch.distributed.send if rank == 1 else torch.distributed.recv)(torch.ones(1), 3 - rank)
    """
    for each in jobs.ranks(LARGE + script, 3):
        finish(each)
