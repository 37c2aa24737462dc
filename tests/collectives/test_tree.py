"""Calls that are matched over a tree of the members, and what is sent with many ranks."""

import contextlib
import random
import time

import pytest
import torch

import torchdist as td
from benchmarks import scale
from tests import pool
from tests.embedding import test_same_answer as tables
from tests.jobs import finish
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same, oracle
from torchdist.collectives import operations, planting
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.monitor import Monitor
from torchdist.collectives.match_logs import MonitorLog
from torchdist.collectives.matching import CallRecord


class Simulation:
    """A real monitor and real trees in one thread, where the monitor's mail is as late as `draw` has it."""

    def __init__(self, hosts, draw):
        self.monitor, self.draw, size = Monitor(len(hosts)), draw, len(hosts)
        self.outboxes, self.inboxes = [[] for _ in hosts], [[] for _ in hosts]
        self.logs = [MonitorLog(size, outbox.append) for outbox in self.outboxes]
        self.forest, self.at_monitor = scale.Forest(hosts, self.logs.__getitem__), 0
        for rank in range(size):
            self.monitor.admit(Process(rank, "a", rank, "a", "127.0.0.1"), self.inboxes[rank].append)
            group = {"generation": 0, "key": "", "size": size, "rank": rank, "transport": "", "where": ""}
            self.monitor.handle(rank, {"type": "enter", "member": 0, **group})
        for inbox in self.inboxes:
            inbox.clear()

    def read(self, rank):
        if self.outboxes[rank] and self.draw.random() < 0.5:
            self.at_monitor += 1
            self.monitor.handle(rank, {"member": 0, **self.outboxes[rank].pop(0)})
        if self.inboxes[rank] and self.draw.random() < 0.5:
            self.logs[rank].receive(self.inboxes[rank].pop(0))
        return self.forest.logs[rank].read()

    def run(self, members):
        """Each member is a generator, which is sent its log's verdicts."""
        running, deadline = dict(enumerate(members)), time.monotonic() + 60
        for member in members:
            next(member)
        while running:
            assert time.monotonic() < deadline, "the members wait for each other"
            try:
                running[rank := self.draw.choice(list(running))].send(self.read(rank))
            except StopIteration:
                del running[rank]


@pytest.mark.parametrize("seed", range(8))
def test_all_members_reach_the_same_verdicts_in_one_order(seed):
    draw = random.Random(seed)
    hosts = [draw.randrange(1 + seed) for _ in range(draw.randint(2, 24))]
    kinds = draw.choices(
        ["alike", "payloads", "mismatch", "keyed", "cancellable", "withdrawn"], [6, 3, 1, 1, 1, 1], k=40
    )
    odd = [draw.randrange(len(hosts)) for _ in kinds]
    simulation, seen = Simulation(hosts, draw), [[] for _ in hosts]

    def payload(number, rank):
        return b"%d" % (number if kinds[number] == "alike" else rank % 3 * (rank >= odd[number]))

    def member(rank):
        log, waiting = simulation.forest.logs[rank], set()

        def until(condition):
            while not condition():
                for verdict in (yield):
                    waiting.remove(verdict if isinstance(verdict, int) else verdict.call)
                    seen[rank] += (
                        []
                        if isinstance(verdict, int)
                        else [(verdict.call, verdict.payloads, verdict.error and 1)]
                    )

        yield
        for number, kind in enumerate(kinds):
            is_odd = rank == odd[number]
            if kind == "withdrawn" and is_odd:
                waiting.add(-number - 1)
                assert log.post(CallRecord(rank, -number - 1, "nobody's", "a", "", b""))
                log.withdraw("nobody's", -number - 1)
            signature = "b" if kind == "mismatch" and is_odd else "a"
            record = CallRecord(
                rank, number, str(number) * (kind == "keyed"), signature, "", payload(number, rank)
            )
            waiting.add(number)
            assert log.post(record, is_firm=kind != "keyed" and not (kind == "cancellable" and is_odd))
            if kind != "keyed" or draw.random() < 0.5:  # or else it stays in flight
                yield from until(lambda number=number: number not in waiting)
        yield from until(lambda: not waiting)

    with contextlib.closing(simulation.forest):
        simulation.run(list(map(member, range(len(hosts)))))
    assert all(each == seen[0] for each in seen)
    assert sorted(seen[0]) == [
        (number, [payload(number, rank) for rank in range(len(hosts))], 1 if kind == "mismatch" else None)
        for number, kind in enumerate(kinds)
    ]
    assert 0 < simulation.at_monitor < len(kinds) * len(hosts)


def test_a_steps_traffic_does_not_grow_faster_than_the_ranks(monkeypatch):
    monkeypatch.delitem(scale.STEPS, "ResNet-50's step")
    small, large = ({name: counts for name, _, *counts in scale.step_costs(size)} for size in (64, 256))
    assert large["plain step"][0] < 1.2 * small["plain step"][0]
    assert all(large[name][0] < 4.5 * small[name][0] and large[name][1] <= 12 for name in small)


def test_a_steady_step_makes_no_call_at_the_monitor():
    def work(strategy):
        model = loops.mlp(torch.nn.BatchNorm1d(9))
        model, optimizer = strategy.prepare(model, loops.sgd(model))
        posts, post = [], MonitorLog.post
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(MonitorLog, "post", lambda *args: posts.append(args[1].signature) or post(*args))
            for batch in strategy.distribute(loops.loader(42)):
                strategy.backward(loops.classify(model, batch))
                optimizer.step()
            strategy.group.barrier(key="mine")
        return posts

    assert pool.run(work, replicas=3, transport="gloo", device="cpu") == [["barrier()"]] * 3


def test_ranks_that_cannot_reach_each_other_use_the_monitor():
    def work(strategy):
        def refuse(*_):
            raise ConnectionRefusedError

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(planting.socket, "create_connection", refuse)
            with td.MirroredStrategy(transport="gloo", device="cpu") as inner:
                return inner.reduce(1, "sum")

    results, warned = pool.run_with_warnings(work, device="cpu")
    assert results == [2, 2] and all("rank 0 cannot be reached" in each[0] for each in warned)


def resizing(strategy, prepare):
    """It changes the batch's size in the middle of a pass."""
    batches, sizes = strategy.distribute(source := loops.loader(shuffle=True)), []
    for x, _ in batches:
        sizes.append(strategy.gather(x))
        source.batch_sampler.batch_size = 3 + len(sizes) % 2 * 4
    return sizes


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_what_only_many_ranks_do_gives_the_same_answer(transport):
    names = ["ragged", "shuffled", "drop_last", "peek_and_break", "workers", "iterable_dataset", resizing]

    def work(strategy):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(operations, "FEW_MEMBERS", 1)
            return [
                *(loops.run_loop(strategy, name, False) for name in names),
                tables.train(strategy, 41, "td.Adagrad"),
            ]

    expected = [*map(oracle, names), tables.train(Plain(), 41, "td.Adagrad")]
    assert_same(pool.run(work, replicas=3, transport=transport, device="cpu"), [expected] * 3, TOLERANCE)


def test_a_step_with_26000_parameter_groups():
    def work(strategy):
        model = torch.nn.Linear(1, 1)
        groups = [{"params": [], "lr": 1 / (3 + number)} for number in range(26_000)]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.param_groups += [optimizer.defaults | group for group in groups]
        strategy.prepare(model, optimizer)
        strategy.backward(model(torch.ones(1)).sum())
        optimizer.param_groups[20_000]["lr"] += strategy.rank
        with pytest.raises(td.CollectiveMismatchError, match="learning rates have drifted"):
            strategy.backward(model(torch.ones(1)).sum())
        td.reset()

    pool.run(work, device="cpu")


TWO_HOSTS = """
    rank = int(os.environ["RANK"])
    os.environ["GROUP_RANK"] = str(min(rank, 1))
    strategy = td.get_strategy(device="cpu", timeout=600)
    tree = strategy._setup.mesh.step._driver._wiring.tree
"""


def test_the_chiefs_exit_does_not_overtake_the_last_verdict(jobs):
    script = """
    plain = tree._conclude
    tree._conclude = lambda verdict: time.sleep(0.5 * (rank == 1)) or plain(verdict)
    with strategy:
        strategy.barrier()
        sys.exit(75)
    """
    for each in jobs.ranks(TWO_HOSTS + script, 3):
        finish(each, 75)


def test_a_broken_connection_between_live_ranks_does_not_wait_for_the_timeout(jobs):
    script = """
    if rank == 1:
        tree._parent.socket.shutdown(2)
    strategy.barrier()
    """
    for each in jobs.ranks(TWO_HOSTS + script, 3):
        assert "though every rank seems alive. Check the network" in finish(each, 1)


def test_a_batch_size_that_changes_at_every_step_of_a_long_pass():
    def sizes(distribute, gather):
        loader, seen = torch.utils.data.DataLoader(range(4200), 3), []
        for batch in distribute(loader):
            seen.append(gather(batch).tolist())
            loader.batch_sampler.batch_size = 3 + len(seen) % 2
        return seen

    def work(strategy):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(operations, "FEW_MEMBERS", 1)
            return sizes(strategy.distribute, strategy.gather)

    assert pool.run(work, device="cpu") == [sizes(iter, torch.clone)] * 2
