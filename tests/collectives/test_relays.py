"""In a large job each host's ranks share one connection to the monitor. Faults are named as without."""

import contextlib
import signal
import socket
import threading

import pytest

from benchmarks.scale import Crowd
from tests.jobs import finish, wait_for, wait_for_output
from torchdist.collectives.control import line, wire

RANKS = 80
HOSTS = RANKS // 8


@pytest.fixture
def crowd():
    with contextlib.closing(Crowd(RANKS, timeout=2)) as crowd:
        wait_for(lambda: len(crowd.links[0].connections) == 7 + HOSTS - 1)
        yield crowd


def test_no_message_is_lost_repeated_or_overtaken_when_relays_go(crowd, monkeypatch):
    posts, count, thawed = [[] for _ in range(RANKS)], 60, threading.Event()
    monkeypatch.setattr(
        crowd.monitor.mailbox, "deliver", lambda topic, rank, blob: posts[rank].append(blob[0])
    )
    riders = [rank for rank in range(RANKS) if rank % 8]
    for number in range(count):
        if number == 20:
            monkeypatch.setattr(crowd.links[16], "_read", lambda _: thawed.wait())
            (leaving := threading.Thread(target=crowd.links.pop().stop)).start()  # rank 79, a rider
            riders.remove(79)
        if number == 40:
            crowd.links[8].stopping = True
            crowd.links[8]._thread.join()
            crowd.links[8].drop_sockets()
            crowd.links[8].stop = lambda: None
        crowd.monitor.note_outage(number)
        for rank in riders:
            crowd.links[rank].line.send({"type": "post", "topic": "", "blob": bytes([number])})

    def outages(rank):
        return [each["seconds"] for each in crowd.heard[rank] if each["type"] == "outage"]

    try:
        wait_for(lambda: all(len(posts[rank]) >= count <= len(outages(rank)) for rank in riders))
    finally:
        monkeypatch.delattr(crowd.links[16], "_read")
        thawed.set()
        leaving.join()
    wait_for(lambda: not any(crowd.links[rank].line._unconfirmed for rank in riders))
    assert all(posts[rank] == outages(rank) == list(range(count)) for rank in riders)
    assert set(crowd.monitor.departures) == {8, 79} and not crowd.monitor.silent


def test_riders_return_to_their_relays_after_a_pause_of_the_chief(crowd):
    with crowd.monitor._lock:
        wait_for(
            lambda: all(link.line.moves > 1 for rank, link in enumerate(crowd.links) if rank > 8 and rank % 8)
        )
    wait_for(lambda: all(link._is_riding for rank, link in enumerate(crowd.links) if rank > 8 and rank % 8))
    wait_for(lambda: len(crowd.links[0].connections) == 7 + HOSTS - 1)
    assert not crowd.monitor.departures


def test_a_relay_outlasts_a_strangers_greeting(crowd):
    with socket.create_connection(("127.0.0.1", crowd.links[0]._peers[8].port), 30) as stranger:
        stranger.sendall(wire.encode({"type": "resume", "rank": 9, "token": "\ud800"}))
        assert not stranger.recv(1)
    assert crowd.links[8]._thread.is_alive()


def test_a_small_job_has_no_relay():
    with contextlib.closing(Crowd(line.MOST_DIRECT_RANKS)) as crowd:
        assert len(crowd.links[0].connections) == line.MOST_DIRECT_RANKS - 1


SCRIPT = """
    from torchdist.collectives.control import line
    line.MOST_DIRECT_RANKS = 0
    rank = int(os.environ["RANK"])
    os.environ["GROUP_RANK"] = str(min(rank, 1))
    strategy = td.get_strategy(device="cpu", timeout=int(os.environ.get("PATIENCE", 60)))
    link = strategy._setup.mesh.connection._session.link
    while sum(strategy.gather(torch.tensor([getattr(link, "_is_riding", False)]))) < 2:
        time.sleep(0.01)
    is_relay = getattr(link, "_relay", None) is not None
    print("relay" if is_relay else "rider" if rank else "chief", "is ready", flush=True)
"""


def start(jobs, rest, **variables):
    ranks = jobs.ranks(SCRIPT + rest, 4, **variables)
    for each in ranks:
        wait_for_output(each, "is ready")
    return ranks, {each.output().partition(" is ready")[0].split()[-1]: n for n, each in enumerate(ranks)}


@pytest.mark.parametrize("role", ["chief", "relay", "rider"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_rank_at_fault_is_named(jobs, role, number):
    ranks, roles = start(jobs, "    while True:\n        strategy.barrier()", TORCHDIST_SILENCE_LIMIT=4)
    ranks.pop(victim := roles[role]).send_signal(number)
    for each in ranks:
        assert f"rank {victim} (host" in finish(each, 1).rpartition("PeerLostError: ")[2]


def test_riders_go_on_among_themselves_after_their_relay_has_finished(jobs):
    rest = """
    stay = [n for n, each in enumerate(strategy.gather(torch.tensor([is_relay]))) if not each]
    if not is_relay:
        group = td.Group("the rest", 3, stay.index(rank))
        group.barrier()
    strategy.barrier()
    while not is_relay and group.all_reduce(torch.tensor(int(getattr(link, "_is_riding", False)))):
        time.sleep(0.01)
    """
    for each in start(jobs, rest)[0]:
        finish(each)


def test_torchs_default_group_connects_a_pair_of_ranks_only_once_it_is_used(jobs):
    rest = """
    def sockets():
        with os.scandir("/proc/self/fd") as descriptors:
            return {os.path.realpath(each) for each in descriptors if "socket:" in os.path.realpath(each)}
    before = sockets()
    strategy.barrier()  # or a quicker rank's connection would be among them
    torch.distributed.all_reduce(total := torch.ones(1))
    assert total == 4 and len(sockets() - before) >= 2
    strategy.barrier()
    """
    for each in start(jobs, rest)[0]:
        finish(each)


def test_a_hosts_ranks_hand_in_one_index_of_what_they_have_saved(jobs):
    rest = """
    from torchdist.checkpoint import manifest
    plain = manifest.compose
    manifest.compose = lambda receipts: print([bool(each["tensors"]) for each in receipts]) or plain(receipts)
    model = strategy.prepare(torch.nn.Linear(600, 600), shard_weights=True)
    frozen, own = torch.nn.Linear(600, 600).requires_grad_(False), {"rank": torch.tensor(rank)}
    checkpointer = td.Checkpointer("run", model=model, frozen=strategy.prepare(frozen), own=own)
    for _ in range(2):
        checkpointer.save()
    own.clear()
    assert checkpointer.restore() and own["rank"] == rank
    assert torch.equal(td.load_weights("run")["weight"], strategy.state_dict(model)["weight"])
    assert torch.equal(td.load_weights("run", item="frozen")["weight"], frozen.weight)
    """
    outputs = list(map(finish, start(jobs, rest)[0]))
    assert outputs[0].count("[True, True, False, False]") == 2
