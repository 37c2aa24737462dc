"""The monitor's work and verdicts with many ranks, whose messages are handed to it here."""

import graphlib

import pytest

from torchdist.collectives.control import stalls
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.monitor import Monitor
from torchdist.errors import CollectiveAbortedError, from_record, to_record


def formed(size):
    monitor, sent = Monitor(size), []
    for rank in range(size):
        monitor.admit(Process(rank, "a", rank, "a", "127.0.0.1"), sent.append)
    for rank in range(size):
        group = {"generation": 0, "key": "all", "size": size, "family": "one", "transport": "", "where": ""}
        monitor.handle(rank, {"type": "enter", "member": 0, "rank": rank, **group})
    sent.clear()
    return monitor, sent


def wait(monitor, rank, group, **made):
    places = {key: [count, count] for key, count in made.items()}
    note = [places, group, made[group], None, f"a call on {group}", None]
    monitor.handle(rank, {"type": "waiting", "member": 0, "wait": note})


def test_ranks_that_wait_again_and_again_cost_one_small_search(monkeypatch):
    monitor, sent = formed(256)
    searched, plain = [], graphlib.TopologicalSorter
    monkeypatch.setattr(
        graphlib, "TopologicalSorter", lambda graph: searched.append(len(graph)) or plain(graph)
    )
    for call, ranks in ((10, range(1, 256)), (20, range(1, 128))):
        for rank in ranks:
            wait(monitor, rank, "all", all=call)
        monitor.tick()
    assert searched == [1, 2] and not sent


def test_a_cycle_of_three_waits_is_named():
    monitor, sent = formed(3)
    wait(monitor, 0, "a", a=1, b=1, c=0)
    wait(monitor, 1, "b", a=0, b=2, c=1)
    monitor.tick()
    assert from_record(sent[0]["error"]).ranks == [0, 1]
    monitor, sent = formed(3)
    for rank, (own, other) in enumerate(["ab", "bc", "ca"]):
        assert not sent
        note = [{own: [1, 1], other: [0, 0]}, own, 1, [rank, (rank - 1) % 3], f"a call on {own}", None]
        monitor.handle(rank, {"type": "waiting", "member": 0, "wait": note})
        monitor.tick()
    assert from_record(sent[0]["error"]).ranks == [0, 1, 2]


def test_news_that_every_rank_brings_is_not_sent_to_all_each_time():
    monitor, sent = formed(128)
    error = to_record(CollectiveAbortedError("it raised", [0], "it raised"))
    for rank in range(128):
        monitor.handle(rank, {"type": "gave_up", "member": 0, "step": 3, "completed": 5, "error": error})
        monitor.note_outage(1000.0 - rank)
    assert len(sent) == (8 + 1) * 128
    monitor.handle(5, {"type": "gave_up", "member": 0, "step": 3, "completed": 4, "error": error})
    assert len(sent) == 10 * 128


@pytest.mark.parametrize(("is_busy", "blamed"), [(True, [1, 3]), (False, [1])])
def test_a_timeout_names_a_rank_that_is_busy_elsewhere_beside_one_that_does_not_answer(
    monkeypatch, is_busy, blamed
):
    monitor, sent = formed(4)
    facts = {"member": 0, "fatal": True, "completed": 5}
    complaint = {"key": "", "call": 9, "missing": None, "what": "barrier()", "seconds": 9, "rank": 2}
    monitor.handle(2, {"type": "overdue", **facts, **complaint})
    for rank in (0, 2, 3):
        monkeypatch.setattr(stalls, "ANSWER_SECONDS", -1 if rank == 3 else 60)
        state = {"waiting": rank < 3, "held_up": rank < 3, "is_busy": is_busy and rank == 3}
        monitor.handle(rank, {"type": "answer", **facts, **state})
    assert from_record(sent[-1]["error"]).ranks == blamed
