"""Abort, cancel, time out."""

import threading
import time

import pytest
import torch

import torchdist as td
from torchdist.collectives import driver
from torchdist.collectives.calls import Operation


def soon(function, *args):
    timer = threading.Timer(0.15, function, args)
    timer.start()
    return timer


def never_ends(payloads, transports):
    transports.watchdog.wait_until(lambda: False)


def recover(seat, group):
    seat.meet()
    td.reset()
    seat.meet()
    assert group.all_reduce(torch.ones(50_000, device=seat.device))[-1] == seat.size


@pytest.mark.parametrize("aborter", [0, 1])
@pytest.mark.parametrize("moment", ["forming", "new key", "mid-transfer"])
def test_abort_ends_a_waiting_call(members, moment, aborter):
    def member(seat):
        mine, out = (torch.full((3_000_000,), value, device=seat.device) for value in (1.0, 7.0))
        group = None if (moment, seat.rank) == ("forming", 1) else seat.group()
        if moment != "forming":
            signature = f"all_reduce(float32[3000000]{' on cuda' * mine.is_cuda}, op=sum)"
            group.all_reduce(mine)
        seat.meet()
        timer = soon(td.abort, "peer down") if seat.rank == aborter else None
        if seat.rank == 0:
            with pytest.raises(td.CollectiveAbortedError, match="peer down") as caught:
                group.all_reduce(mine, key="new" if moment == "new key" else None, out=mine)
            assert caught.value.reason == "peer down"
        elif moment == "mid-transfer":  # joins the call, and then sends nothing
            with pytest.raises(td.CollectiveAbortedError):
                group._call(Operation(signature, b"", never_ends, awaits_nccl=mine.is_cuda))
        seat.meet()
        if timer:
            timer.join()
        group = group or seat.group()
        for later in (group, seat.group("another")):
            with pytest.raises(td.CollectiveAbortedError, match="peer down"):
                later.all_reduce(mine, out=out)
        recover(seat, group)
        assert (mine == 1).all() and (out == 7).all()

    members(member)


def test_an_exception_with_no_call_in_flight_harms_nothing(members):
    def member(seat):
        group = seat.group()
        for on_error in ("cancel", "abort"):
            with pytest.raises(StopIteration), td.CancelScope(on_error):
                group.barrier()
                raise StopIteration
        return group.all_reduce(seat.tensor(1)).item()

    assert members(member) == [2, 2]


@pytest.mark.parametrize("formed", [False, True])
def test_an_exception_withdraws_the_call_in_flight(members, formed):
    def member(seat):
        group, out = seat.group(), seat.tensor([0.0])
        if formed:
            group.barrier()
        if seat.rank == 0:
            with pytest.raises(StopIteration), td.CancelScope():
                handle = group.all_reduce(seat.tensor([100.0]), key="k", out=out, async_op=True)
                time.sleep(0.05)
                raise StopIteration
            assert handle.done()
            with pytest.raises(td.CollectiveCancelledError):
                handle.wait()
        seat.meet()
        assert group.all_reduce(seat.tensor([1]), key="k") == 2  # another dtype: the key was never used
        assert out == 0

    members(member)


def test_a_scope_can_abort_instead(members):
    def member(seat):
        group = seat.group()
        if seat.rank == 0:
            with pytest.raises(KeyError), td.CancelScope(on_error="abort"):
                group.barrier(key="never joined", async_op=True)
                raise KeyError("the end")
        with pytest.raises(td.CollectiveAbortedError, match="the end"):
            group.barrier()
        recover(seat, group)

    members(member)


@pytest.mark.parametrize("early", [False, True])
def test_another_thread_cancels_a_scope_before_the_group_forms(transport, early):
    scope, group = td.CancelScope(), td.Group("unformed", 2, 0, transport=transport)
    timer = soon(scope.cancel)
    if early:
        timer.join()
    with pytest.raises(td.CollectiveCancelledError), scope:
        group.all_reduce(torch.tensor(100))
    other = td.Group("unformed", 2, 1, transport=transport).all_reduce(torch.tensor(1), async_op=True)
    assert group.all_reduce(torch.tensor(2)) == other.wait() == 3


def test_a_cancel_that_races_with_the_last_arrival_has_one_outcome(members):
    def member(seat):
        group = seat.group()
        for number in range(60):
            group.barrier()
            mine = torch.full((1 + number % 2 * 20_000,), number, device=seat.device)
            time.sleep(number % 5 * 2e-4 * seat.rank)
            handle = group.all_reduce(mine, async_op=True)
            if seat.rank == 0:
                time.sleep(number % 3 * 2e-4)
                if handle.cancel():
                    handle = group.all_reduce(mine, async_op=True)
            assert (handle.wait() == 2 * number).all()
            assert not handle.cancel()

    members(member)


@pytest.mark.parametrize("moment", ["unformed", "formed", "used"])
def test_a_timeout_names_the_missing_and_stands_until_reset(members, moment):
    def member(seat):
        late = seat.rank == 1
        group = None if late and moment == "unformed" else seat.group(timeout=None)
        if moment == "used":
            group.barrier()
        seat.meet()
        if late:
            seat.meet()
            group = group or seat.group(timeout=None)
        start = time.monotonic()
        with pytest.raises(td.CollectiveTimeoutError) as caught:
            group.barrier(timeout=0.4 if seat.rank == 0 else None)
        assert seat.rank or time.monotonic() - start >= 0.4
        error = caught.value
        words = "timed out during execution" if moment == "used" else "timed out waiting for other workers"
        assert words in str(error) and "missing rank 1" in str(error)
        assert (error.phase, error.ranks) == ("execution" if moment == "used" else "rendezvous", [1])
        if not late:
            seat.meet()
        recover(seat, group)
        return str(error)

    assert len(set(members(member, 3))) == 1


def test_a_late_member_that_has_yet_to_hear_of_the_timeout_gets_it_too(members):
    def member(seat):
        group, held_back = seat.group(), []
        group.barrier()
        if seat.rank == 1:
            late = group._communicator._driver
            receive = late.receive

            def receive_slowly(message):
                if message["type"] == "failed":
                    held_back.append(soon(receive, message))
                else:
                    receive(message)

            late.receive = receive_slowly
        seat.meet()
        if seat.rank == 1:
            seat.meet()
        try:
            outcome = group.barrier(timeout=0.1 if seat.rank == 0 else None)
        except td.CollectiveTimeoutError as error:
            outcome = error.ranks
        if seat.rank == 0:
            seat.meet()
        for timer in held_back:
            timer.join()
        recover(seat, group)
        return outcome

    assert members(member) == [[1], [1]]


def test_a_timeout_outlives_the_member_that_met_it():
    with pytest.raises(td.CollectiveTimeoutError):
        td.Group("dropped", 2, 0).barrier(timeout=0.05)
    with pytest.raises(td.CollectiveTimeoutError):
        td.Group("dropped", 2, 1).barrier()


def test_nothing_is_written_after_a_timeout(members):
    def member(seat):
        group = seat.group()
        mine, out = (torch.full((100_000,), value, device=seat.device) for value in (1.0, 7.0))
        group.all_reduce(mine)
        if seat.rank:
            seat.meet()
        with pytest.raises(td.CollectiveTimeoutError):
            group.all_reduce(mine, out=out, timeout=0.2)
        if not seat.rank:
            seat.meet()
        recover(seat, group)
        assert (mine == 1).all() and (out == 7).all()

    members(member)


def test_a_slow_member_is_reported_once_with_its_stack(transport, monkeypatch, caplog):
    monkeypatch.setattr(driver, "STALL_SECONDS", 0.1)
    groups = [td.Group("slow", 3, rank, transport=transport) for rank in range(3)]
    handles = [group.barrier(async_op=True) for group in groups[:2]]

    def a_long_evaluation():
        while not caplog.records:
            time.sleep(0.01)
        time.sleep(0.4)

    a_long_evaluation()
    groups[2].barrier()
    assert [handle.wait() for handle in handles] == [None, None]
    (record,) = caplog.records
    for words in (
        "ranks 0, 1 waited",
        "barrier() at test_giving_up.py",
        "missing rank 2",
        "a_long_evaluation",
    ):
        assert words in record.getMessage()
