"""Keys, order, and members that disagree."""

import gc
import random
import threading
import time

import pytest
import torch

import torchdist as td


def test_a_key_is_scoped_to_its_group(members):
    def member(seat):
        group = seat.group(seat.rank // 2, 2, seat.rank % 2)
        return group.all_reduce(seat.tensor(seat.rank + 1), key=0).item()

    assert members(member, 4) == [3, 3, 7, 7]


def test_groups_of_two_and_three_overlap(members):
    def member(seat):
        mine = torch.full((20_000,), seat.rank + 1.0, device=seat.device)
        groups = [seat.group("three"), *([seat.group("two", 2, seat.rank - 1)] if seat.rank else [])]
        handles = [group.all_reduce(mine, async_op=True) for group in groups[:: 1 if seat.rank == 1 else -1]]
        return sorted(handle.wait()[0].item() for handle in handles)

    assert members(member, 3) == [[6], [5, 6], [5, 6]]


def test_keyed_calls_match_in_any_order(members):
    def member(seat):
        group, keys = seat.group(), [key for key in range(20) for _ in range(3)]
        random.Random(seat.rank).shuffle(keys)
        calls = []
        for place, key in enumerate(keys):
            value = 10 * key + keys[:place].count(key)  # the nth call with a key meets the others' nth
            mine = torch.full((1 + key % 2 * 20_000,), value, device=seat.device)
            calls.append((value, group.all_reduce(mine, key=key, async_op=True)))
            if place % 7 == 0:
                group.barrier()
        assert all((handle.wait() == 3 * value).all() and handle.done() for value, handle in calls)

    members(member, 3)


def test_more_calls_in_flight_than_the_log_holds(members):
    def member(seat):
        group = seat.group()
        group.barrier()
        if seat.rank:
            seat.meet()
        handles = [
            group.all_reduce(torch.full((2000,), n, device=seat.device), async_op=True) for n in range(200)
        ]
        if not seat.rank:
            assert group.barrier(key="behind them all", async_op=True).cancel()
            seat.meet()
        assert [handle.wait()[-1].item() for handle in handles] == list(range(0, 400, 2))

    members(member)


def test_one_thread_drives_several_members(transport):
    groups = [td.Group("driven", 2, rank, transport=transport) for rank in range(2)]
    token = td.OrderingToken()
    handles = [
        group.all_reduce(torch.ones(50_000), async_op=True, order=token) for group in groups for _ in range(2)
    ]
    assert [handle.wait()[0] for handle in handles] == [2] * 4


def test_threads_share_one_member(transport):
    groups, wrong = [td.Group("shared", 2, rank, transport=transport) for rank in range(2)], []

    def work(group, key):
        wrong.extend(
            n for n in range(100) if group.all_reduce(torch.tensor(n + key), key=key) != 2 * (n + key)
        )

    threads = [threading.Thread(target=work, args=(group, key)) for group in groups for key in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.parametrize("same_group", [True, False])
def test_a_token_starts_calls_in_the_order_issued(members, same_group):
    def member(seat):
        first = seat.group("first")
        second = first if same_group else seat.group("second")
        mine = seat.tensor([1.0])
        if seat.rank == 0:
            token = td.OrderingToken()
            a = first.all_reduce(mine, key="a", async_op=True, order=token)
            b = second.all_reduce(mine, key="b", async_op=True, order=token)
            seat.meet()
            time.sleep(0.1)
            assert not b.done()  # all have joined it, but it is behind a
            seat.meet()
        else:
            b = second.all_reduce(mine, key="b", async_op=True)
            seat.meet()
            seat.meet()
            a = first.all_reduce(mine, key="a", async_op=True)
        assert (b.wait(), a.wait()) == (2, 2)

    members(member)


@pytest.mark.parametrize("size", [1, 2])
def test_a_key_keeps_its_operation_and_dtype(members, size):
    def member(seat):
        group, mine = seat.group(), seat.tensor([1.0])
        assert group.all_reduce(mine, key="k") == size
        assert group.all_reduce(mine.repeat(2), key="k")[1] == size
        with pytest.raises(
            td.CollectiveMismatchError, match=r"Key 'k' .* all_reduce\(float32.* all_gather\(float32"
        ):
            group.all_gather(mine, key="k")
        with pytest.raises(td.CollectiveMismatchError, match=r"Key 'k' .*float32.* all_reduce\(int64"):
            group.all_reduce(mine.long(), key="k")
        assert group.all_reduce(mine, key="k") == size

    members(member, size)


def test_only_the_latest_keys_are_remembered():
    group = td.Group("forgetful", 1, 0)
    for key in range(4097):
        group.barrier(key=key)
    with pytest.raises(td.CollectiveMismatchError):
        group.all_gather(torch.ones(1), key=1)
    assert group.all_gather(torch.ones(1), key=0) == 1


DISAGREEMENTS = {
    "operation": (lambda g, t: g.all_reduce(t), lambda g, t: g.all_gather(t), "all_gather(float32[*, 4]"),
    "shape": (lambda g, t: g.all_reduce(t), lambda g, t: g.all_reduce(t.T), "float32[4, 2]"),
    "size": (lambda g, t: g.all_reduce(t), lambda g, t: g.all_reduce(t.repeat(9000, 1)), "[18000, 4]"),
    "dtype": (lambda g, t: g.all_reduce(t), lambda g, t: g.all_reduce(t.int()), "int32"),
    "op": (lambda g, t: g.all_reduce(t), lambda g, t: g.all_reduce(t, "max"), "op=max"),
    "source": (lambda g, t: g.broadcast(t), lambda g, t: g.broadcast(t, 2), "src=2"),
    "columns": (lambda g, t: g.all_gather(t), lambda g, t: g.all_gather(t.T), "[*, 2]"),
}


@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_a_disagreement_says_who_did_what_and_where(members, kind):
    def member(seat):
        usual, odd, words = DISAGREEMENTS[kind]
        group, mine = seat.group(), torch.ones(2, 4, device=seat.device)
        with pytest.raises(td.CollectiveMismatchError) as caught:
            (odd if seat.rank == 1 else usual)(group, mine)
        blamed, others = str(caught.value).split(" where ")
        assert caught.value.ranks == [1]
        assert (
            blamed.startswith("rank 1 called") and words in blamed and others.startswith("ranks 0, 2 called")
        )
        assert blamed.endswith(f"test_matching.py:{odd.__code__.co_firstlineno}")
        assert group.all_reduce(mine).min() == 3

    members(member, 3)


def test_members_disagree_on_the_size(members):
    def member(seat):
        with pytest.raises(
            td.CollectiveMismatchError, match=r"size [23] \(pid .*conftest.py:.* gave size [23]"
        ):
            seat.group(size=2 + seat.rank).barrier()

    members(member)


def test_two_members_claim_one_rank(members):
    def member(seat):
        group = seat.group(rank=min(seat.rank, 1))
        with pytest.raises(td.CollectiveMismatchError, match="Two members claim rank 1") as caught:
            group.barrier()
        assert caught.value.ranks == [1]

    members(member, 3)


def test_a_rank_claimed_after_the_group_has_formed():
    groups = [td.Group("late claim", 2, rank) for rank in (0, 1)]
    for handle in [group.barrier(async_op=True) for group in groups]:
        handle.wait()
    for group in (td.Group("late claim", 2, 1), *groups):
        with pytest.raises(td.CollectiveMismatchError, match="Two members claim rank 1"):
            group.barrier()


def test_a_key_can_name_a_new_group_once_the_old_is_dropped(members):
    def member(seat):
        for number in range(4):
            group = seat.group()
            assert group.all_reduce(seat.tensor(number)) == 2 * number

    members(member)


def test_calls_with_fresh_keys_leave_nothing_behind(transport):
    groups = [td.Group("flat", 2, rank, transport=transport) for rank in range(2)]

    def objects_after(keys):
        for key in keys:
            for handle in [group.barrier(key=key, async_op=True) for group in groups]:
                handle.wait()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(200))
    assert objects_after(range(200, 1200)) - before < 100
