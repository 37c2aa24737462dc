"""Tables that grow: their memory, their state, `changes`, and what is refused."""

import copy
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.embedding import dictionary
from tests.embedding.growing import follow
from tests.gpu import standin
from tests.gpu.marks import gpus, stand_in_only
from tests.strategies.test_same_answer import DEVICES
from torchdist.embedding import allocation
from torchdist.embedding.growing import history

FORMATS = Path(__file__).parent / "formats"


def learner(strategy, width=2, kind=td.optim.Adagrad, **options):
    """A table, its optimizer, and a function that makes one update with a gradient of 1 for each id."""
    table = td.ShardedEmbedding(None, width, **options)
    table, optimizer = strategy.prepare(table, kind(table.parameters(), lr=1.0))

    def update(ids):
        optimizer.zero_grad()
        own = torch.as_tensor(ids)[strategy.rank :: strategy.world_size].to(strategy.device)
        strategy.backward(table(own).sum(), reduction="sum")
        optimizer.step()

    return table, optimizer, update


def keys_of(strategy, table):
    return strategy.state_dict(table)["keys"].tolist()


def test_first_values_are_normal_and_differ_for_keys_that_share_their_low_bits():
    table = td.ShardedEmbedding(None, 64, std=0.5)
    rows = table(torch.arange(4000) << 52).detach()
    assert len(rows.unique(dim=0)) == 4000 and not len(table.weight)
    assert abs(rows.mean()) < 0.005 and abs(rows.std() - 0.5) < 0.005
    assert (rows.T.corrcoef() - torch.eye(64)).abs().max() < 0.08


def test_ids_of_every_type_name_the_same_rows():
    def work(strategy):
        growing, fixed = (
            td.ShardedEmbeddingBag(None, 3),
            td.ShardedEmbeddingBag(9, 3, include_last_offset=True),
        )
        ids, edges = torch.tensor([5, 7, 8]), torch.tensor([0, 2, 2, 3])
        plain = nn.EmbeddingBag.from_pretrained(fixed.full_weight(), include_last_offset=True)
        for dtype in (torch.uint64, torch.int32, torch.uint16):
            assert torch.equal(growing(ids.to(dtype), edges[:-1].to(dtype)), growing(ids, edges[:-1]))
            torch.testing.assert_close(fixed(ids.to(dtype), edges.to(dtype)), plain(ids, edges))
        torch.testing.assert_close(fixed(ids, lengths=edges.diff()), plain(ids, edges))
        found = td.EmbeddingCollection({"a": fixed})({"a": {"values": ids, "lengths": edges.diff()}})
        torch.testing.assert_close(found["a"], plain(ids, edges))
        largest = torch.tensor([[2**64 - 1]], dtype=torch.uint64)
        assert torch.equal(growing(largest), growing(torch.tensor([[-1]])))
        for bad, error, words in [
            (lambda: fixed(largest), IndexError, f"id {2**64 - 1} is out of range"),
            (lambda: fixed(ids, edges[:-1]), ValueError, "must end with the number of ids, 3, not 2"),
            (lambda: fixed(ids, lengths=edges), ValueError, "add up to the number of ids, 3"),
            (lambda: growing(ids / 2, edges), TypeError, "must be integers"),
        ]:
            with pytest.raises(error, match=words):
                bad()

    pool.run(work)


def test_hash_ids_never_change():
    # XXH3's published hash of no bytes, and its hash of "a".
    empty, a = 0x2D06800538D394C2, dictionary.signed(0xE6C632B61E964E1F)
    assert td.hash_ids(["", "a", b"a"]).tolist() == [empty, a, a] and td.hash_ids("a").tolist() == a
    for form in (np.array(["a", "é"]), pd.Series(["a", "é"]), iter(["a", "é".encode()])):
        assert torch.equal(td.hash_ids(form), td.hash_ids([["a", "é"]])[0])
    assert td.hash_ids([]).shape == (0,) and td.hash_ids([]).dtype == torch.int64
    with pytest.raises(TypeError, match="not nan"):
        td.hash_ids(["a", float("nan")])


@pytest.mark.parametrize("device", DEVICES)
def test_growth_and_eviction_move_no_tensor(device):
    table, optimizer, update = learner(td.get_strategy(device=device), 16, max_rows=150_000)
    places = set()
    for step in range(12):
        update(torch.arange(20_000) + 20_000 * step)
        places.add((table.weight.data_ptr(), optimizer.state[table.weight]["sum"].data_ptr()))
        assert table.weight.untyped_storage().nbytes() == table.weight.nbytes <= 150_000 * 64
    assert len(places) == 1 and len(table.weight) >= 135_000
    assert torch.equal(optimizer.state[table.weight]["sum"], torch.ones_like(table.weight))


def test_keys_spread_evenly_and_a_waiting_key_has_no_row():
    def work(strategy):
        table, _, update = learner(strategy, min_count=2)
        ids = torch.arange(3000) * 3 << 20
        update(ids.repeat(3))
        rows = [len(table.weight)]
        update(ids)
        return [*rows, len(table.weight)]

    for before, after in pool.run(work, replicas=3):
        assert before == 0 and 900 < after < 1100


def test_an_optimizer_that_global_step_does_not_count_still_evicts_the_oldest():
    strategy = td.get_strategy(device="cpu")
    table = strategy.prepare(td.ShardedEmbedding(None, 2, max_rows=10))
    optimizer = td.optim.SGD(table.parameters(), 0.1)
    for key in range(11):
        optimizer.zero_grad()
        table(torch.tensor(key)).sum().backward()
        optimizer.step()
    assert keys_of(strategy, table) == list(range(2, 11))


def test_rows_may_move_between_a_lookup_and_its_update():
    table, optimizer, update = learner(
        strategy := td.get_strategy(device="cpu"), 1, td.optim.SGD, std=0, max_rows=3
    )
    update([1, 2, 3])
    early = table(torch.tensor([1, 2, 3, 4])) * torch.tensor([[0], [0], [10], [20]])
    update([3, 4])
    optimizer.zero_grad()
    early[2:].sum().backward(retain_graph=True)
    early[2:].sum().backward()
    table._shard.keys.max_rows = None
    optimizer.step()
    assert strategy.state_dict(table)["weight"][:, 0].tolist() == [0, 0, -22, -41]


def test_a_new_run_loads_a_state_dict_and_evicts_its_old_rows_first():
    def first(strategy):
        table, optimizer, update = learner(strategy, max_rows=10)
        for key in range(10):
            update([key])
        return strategy.state_dict(table), strategy.state_dict(optimizer), table(torch.tensor(99)).detach()

    def second(strategy, states):
        table, optimizer, update = learner(strategy, max_rows=10)
        table.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
        again = strategy.state_dict(table), strategy.state_dict(optimizer)["state"], table(torch.tensor(99))
        torch.testing.assert_close(again, (states[0], states[1]["state"], states[2]), rtol=0, atol=0)
        served = {}
        follow(served, table.changes())
        update([9, 20])
        follow(served, table.changes())
        assert sorted(served) == keys_of(strategy, table) == [*range(2, 10), 20]
        assert strategy.state_dict(optimizer)["state"][0]["sum"][:, 0].tolist() == [1] * 7 + [2, 1]

    pool.run(second, pool.run(first)[0], replicas=3)


def test_a_serving_copy_loads_into_a_table_and_bad_states_change_nothing():
    table = td.ShardedEmbedding(None, 2)
    good = {"keys": torch.tensor([7, -3]), "weight": torch.tensor([[1.0, 2], [3, 4]])}
    table.load_state_dict(good)
    for bad, words in [
        ({"weight": good["weight"]}, "Missing .*keys"),
        ({**good, "keys": torch.tensor([7, 7])}, "comes twice"),
        ({**good, "keys": torch.tensor([7.0, 8])}, "must be integers"),
        ({**good, "keys": torch.tensor([7])}, "1 keys but 2 rows"),
        ({**good, "weight": torch.ones(2, 3)}, r"shape \[n, 2\]"),
        ({**table.state_dict(), "header": torch.tensor([2, 0, 0, 0, 0, 0])}, "Upgrade"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            table.load_state_dict(bad)
        assert table(torch.tensor([-3, 7])).tolist() == [[3, 4], [1, 2]]


def test_copies_pickles_and_conversions_go_on_alone():
    table = td.ShardedEmbedding(None, 2, std=0)
    optimizer = td.optim.Adagrad(table.parameters(), 1.0)

    def update(table, optimizer, ids):
        optimizer.zero_grad()
        table(torch.tensor(ids)).sum().backward()
        optimizer.step()
        return table.full_weight()[:, 0].tolist()

    update(table, optimizer, [1, 2])
    torch.save((table, optimizer), file := io.BytesIO())
    assert len(file.getvalue()) < 20_000
    twins = [copy.deepcopy((table, optimizer)), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    optimizer.zero_grad()
    for pair in (*twins, (table.double(), optimizer)):
        assert update(*pair, [2, 3]) == pytest.approx([-1, -1 - 0.5**0.5, -1])


def test_changes_are_few_and_refuse_what_they_cannot_know(monkeypatch):
    def work(strategy):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(history, "LEAST_LOG", 1)
            table, _, update = learner(strategy, max_rows=10)
            for step in range(8):
                update(range(5 * step, 5 * step + 5))
        keys, rows, removed = table.changes(since=7)
        assert keys.tolist() == [*range(35, 40)] and torch.equal(rows, table(keys)) and len(removed) == 5
        assert list(map(len, table.changes(strategy.global_step.read()))) == [0, 0, 0]
        for since, error, words in [
            (2, ValueError, "goes back only to step 6"),
            (9, ValueError, "present one, 8"),
            (0.5, TypeError, "whole"),
        ]:
            with pytest.raises(error, match=words):
                table.changes(since)
        table.load_state_dict(strategy.state_dict(table))
        with pytest.raises(ValueError, match=r"loaded since.*since=0"):
            table.changes(8)
        assert table.changes(0).keys.tolist() == keys_of(strategy, table) and not len(table.changes(8).keys)

    pool.run(work)


def test_a_copy_that_is_ahead_of_a_restored_checkpoint_must_start_again(tmp_path):
    table, optimizer, update = learner(strategy := td.get_strategy(device="cpu"))
    checkpointer = td.Checkpointer(tmp_path, model=table, optimizer=optimizer)
    update([1])
    checkpointer.save()
    table.changes()
    update([2])
    checkpointer.restore()
    update([3])
    assert table.changes(1).keys.tolist() == [3]
    checkpointer.restore()
    update([4])
    with pytest.raises(ValueError, match="since=0"):
        table.changes(2)
    assert keys_of(strategy, table) == [1, 4]


@pytest.mark.parametrize("version", [1])
def test_stored_tables_of_every_version_open(tmp_path, version):
    """Two ranks saved each after `learner(max_rows=4, min_count=2, std=0.5)` was given these updates."""
    given = [[0, 1, 2], [0, 1, 2], [2, 3, -1, 2**62], [2, 3, -1, 2**62, 9]]

    def work(strategy):
        torch.manual_seed(0)
        fresh, fresh_optimizer, update_fresh = learner(strategy, max_rows=4, min_count=2, std=0.5)
        for ids in given:
            update_fresh(ids)
        table, optimizer, update = learner(strategy, max_rows=4, min_count=2, std=0.5)
        td.Checkpointer(tmp_path / "copy", model=table, optimizer=optimizer).restore()
        assert len(table.changes(2).removed) == 3
        for each in (update, update_fresh):
            strategy.global_step.assign(4)
            each([9, 2, 77])
        for ours, theirs in ((table, fresh), (optimizer, fresh_optimizer)):
            ours, theirs = strategy.state_dict(ours), strategy.state_dict(theirs)
            torch.testing.assert_close(ours.get("state", ours), theirs.get("state", theirs))

    shutil.copytree(FORMATS / f"growing-{version}", tmp_path / "copy")
    pool.run(work, replicas=3)


def stock_step(strategy):
    table = td.ShardedEmbedding(None, 2)
    table(torch.tensor(1)).sum().backward()
    torch.optim.SGD(table.parameters(), 0.1).step()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda s: learner(s, kind=torch.optim.Adagrad), ValueError, "only td.optim"),
        (stock_step, ValueError, "only td.optim"),
        (lambda s: td.ShardedEmbedding(None, 2, max_rows=0), ValueError, "max_rows must be"),
        (lambda s: td.ShardedEmbedding(None, 2, min_count=1.5), ValueError, "min_count must be"),
        (lambda s: td.ShardedEmbedding(None, 2, std=float("nan")), ValueError, "std must be"),
        (lambda s: td.ShardedEmbedding(None, 2, initializer=nn.init.ones_), ValueError, "std= instead"),
        (lambda s: td.ShardedEmbedding(9, 2, max_rows=5), ValueError, "num_embeddings=None"),
        (lambda s: td.ShardedEmbedding(None, 2, max_rows=5 + s.rank), ValueError, "different tables"),
        (lambda s: td.ShardedEmbedding(9, 2).changes(), TypeError, "Only a table that grows"),
        (lambda s: td.ShardedEmbedding(None, 2).state_dict(), RuntimeError, "strategy.state_dict"),
    ],
)
def test_bad_uses(make, error, words):
    def work(strategy):
        with pytest.raises(error, match=words):
            make(strategy)

    pool.run(work)


def test_a_stock_optimizer_is_refused_with_no_strategy_too():
    with pytest.raises(RuntimeError, match=r"only td\.optim"):
        stock_step(None)


def outgrow(strategy, fill_up):
    table, _, update = learner(strategy, 1024)
    update(range(100))
    before = strategy.state_dict(table)
    fill_up()
    with pytest.raises(torch.OutOfMemoryError, match=r"ShardedEmbedding.None, 1024.* 100 rows .*max_rows"):
        update(range(3000))
    torch.testing.assert_close(
        *({key: each[key] for key in ("keys", "weight")} for each in (before, strategy.state_dict(table)))
    )


def test_a_table_that_outgrows_the_host_says_so(monkeypatch):
    assert 0 < allocation.spare_host_memory() < float("inf")
    outgrow(
        td.get_strategy(device="cpu"),
        lambda: monkeypatch.setattr(allocation, "spare_host_memory", lambda: 1 << 20),
    )


@gpus(1)
@stand_in_only
def test_a_table_that_outgrows_its_gpu_says_so():
    def work(strategy):
        table, optimizer, update = learner(strategy, 1024)
        standin.resize(256 << 20)
        try:
            with pytest.raises(torch.OutOfMemoryError, match=r"outgrown memory.*GPU is full.*max_rows"):
                for step in range(1000):
                    update(torch.arange(64) + 64 * step)
            assert len(table.weight) == len(optimizer.state[table.weight]["sum"]) == 64 * step > 10_000
        finally:
            standin.resize(16 << 30)

    work(td.get_strategy(device="cuda"))


def test_a_copy_that_saw_updates_which_a_restart_has_lost_is_refused(tmp_path):
    def run(*keys):
        strategy, table = td.get_strategy(device="cpu"), td.ShardedEmbedding(None, 2)
        table, optimizer = strategy.prepare(table, td.optim.SGD(table.parameters(), 0.1))
        checkpointer = td.Checkpointer(tmp_path, every=2, model=table, optimizer=optimizer)
        checkpointer.restore()
        for key in keys:
            table.changes(0) if key == 7 else None
            optimizer.zero_grad()
            strategy.backward(table(torch.tensor([key])).sum())
            optimizer.step()
            checkpointer.step()
        return table

    run(1, 2, 3).changes(0)
    td.current_strategy().close()
    table = run(5, 6, 7)
    with pytest.raises(ValueError, match="restored"):
        table.changes(3)
    assert [table.changes(since).keys.tolist() for since in (2, 4)] == [[5, 6, 7], [7]]
