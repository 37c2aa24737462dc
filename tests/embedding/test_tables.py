"""Where rows live, what is sent, and what is refused."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchdist as td
from tests import pool


def test_distributed_rows_go_round_the_ranks():
    def work(strategy):
        table = td.ShardedEmbedding.from_pretrained(np.arange(12).reshape(4, 3))
        assert (table.weight.dtype, table.weight.requires_grad) == (torch.float32, False)
        assert (table.global_shape, table.target_rank, table.rank, table.num_shards) == (
            (4, 3),
            -1,
            strategy.rank,
            2,
        )
        assert table.key_map(torch.arange(4)).tolist() == [0, 0, 1, 1]
        assert torch.equal(table.full_weight(), torch.arange(12.0).view(4, 3))
        assert table(torch.tensor(3)).tolist() == [9, 10, 11]
        return table.weight.tolist()

    assert pool.run(work) == [[[0, 1, 2], [6, 7, 8]], [[3, 4, 5], [9, 10, 11]]]


def test_shards_differ_by_one_row_at_most_or_are_localized():
    def work(strategy):
        localized = td.ShardedEmbedding(5, 3, mode="localized:0")
        assert localized.target_rank == 0 and localized.key_map(torch.arange(5)).tolist() == [0, 1, 2, 3, 4]
        return [
            tuple(table.weight.shape)
            for table in (td.ShardedEmbedding(5, 3), td.ShardedEmbedding(1, 3), localized)
        ]

    assert pool.run(work, replicas=3) == [
        [(2, 3), (1, 3), (5, 3)],
        [(2, 3), (0, 3), (0, 3)],
        [(1, 3), (0, 3), (0, 3)],
    ]


def seeded_tables(strategy):
    torch.manual_seed(strategy.rank)  # the chief's seed is the one that counts
    found = []
    for mode in ("distributed", "localized:0", "auto"):
        with torch.random.fork_rng([]):
            tables = td.EmbeddingCollection(
                {name: td.ShardedEmbedding(5003, 40, mode=mode, padding_idx=4) for name in "abc"}
            )
        found.append(torch.stack([table.full_weight() for table in tables.values()]))
    return found


def test_one_seed_gives_one_normal_table():
    whole, *others = seeded_tables(td.get_strategy(device="cpu"))
    for replicas in (2, 3):
        others += pool.run(seeded_tables, replicas=replicas)[-1]
    assert all(torch.equal(other, whole) for other in others)
    assert not whole[:, 4].any()
    moments = [whole.mean(), whole.var(), whole.pow(4).mean() / 3]
    assert moments == pytest.approx([0, 1, 1], abs=0.02)
    for dimension in range(3):
        assert abs((whole * whole.roll(1, dimension)).mean()) < 0.01


def test_an_initializer_fills_each_shard_differently_and_leaves_the_ranks_in_step():
    def work(strategy):
        torch.manual_seed(0)
        table = td.ShardedEmbedding(7, 2, initializer=lambda shard: nn.init.uniform_(shard, 5, 6))
        return table.full_weight(), torch.rand(()).item()

    (whole, first), (_, second) = pool.run(work)
    assert len(whole.unique()) == 14 and whole.min() >= 5 and first == second


def test_auto_balances_what_fits_and_distributes_the_rest():
    def work(strategy):
        sizes = {"huge": 10_000, "items": 900, "b": 800, "c": 200, "d": 100}
        tables = td.EmbeddingCollection(
            {name: td.ShardedEmbeddingBag(rows, 4, mode="auto") for name, rows in sizes.items()}
        )
        held = sum(parameter.nbytes for parameter in tables.parameters())
        return [tables[name].target_rank for name in sizes], held, tables.plan()

    for targets, held, plan in pool.run(work):
        assert targets == [-1, 0, 1, 1, 0] and held == 96_000
        assert "rank 0: 96,000 bytes\nrank 1: 96,000 bytes" in plan and plan.count("localized") == 4


def test_a_collection_makes_one_exchange_each_way_with_few_vectors():
    def work(strategy):
        tables = {f"ids{n}": td.ShardedEmbedding(100, 16) for n in range(3)} | {
            "bags": td.ShardedEmbeddingBag(100, 16)
        }
        collection, sent, exchange = td.EmbeddingCollection(tables), [], strategy._mesh.step.exchange
        strategy._mesh.step.exchange = lambda data, *rest: (sent.append(data.nbytes), exchange(data, *rest))[
            1
        ]
        before = strategy._mesh.step._driver.completed
        inputs = {name: torch.arange(4).repeat(500) for name in tables} | {
            "bags": torch.arange(100).view(2, 50)
        }
        sum(vectors.sum() for vectors in collection(inputs).values()).backward()
        assert torch.equal(tables["ids0"].weight.grad[:2], torch.full((2, 16), 500.0))  # the replicas' mean
        return strategy._mesh.step._driver.completed - before, sent

    # Ids out, vectors back, gradients out, and the meeting that ends every backward pass.
    # The peer gets 2 distinct rows of each table, and 2 pooled bags.
    assert pool.run(work) == [(4, [8 * 64] * 2)] * 2


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not func.is_view:
            self.elements = max(self.elements, result.numel())
        return result


def test_no_rank_holds_a_whole_table_and_a_step_makes_nothing_of_its_size():
    def work(strategy):
        with LargestTensor() as largest:
            table = td.ShardedEmbeddingBag(400_000, 8)
            table, optimizer = strategy.prepare(table, td.optim.Adam(table.parameters()))
        assert largest.elements == 200_000 * 8
        for _ in range(2):
            before = table.weight.detach().clone()
            with LargestTensor() as largest:
                optimizer.zero_grad()
                strategy.backward(table(torch.arange(12).view(3, 4)).sum())
                strategy.clip_grad_norm_(table.parameters(), 1.0)
                assert torch.equal(table.weight[:6], before[:6])
                optimizer.step()
        return largest.elements, (table.weight != before).any(1).nonzero().view(-1).tolist()

    for elements, changed in pool.run(work):
        assert elements < 1000 and changed == list(range(6))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_fewer_bits(dtype, tolerance):
    values, ids = (
        torch.randn(9, 5, generator=torch.Generator().manual_seed(0)),
        torch.arange(24).view(8, 3) % 9,
    )

    def work(strategy):
        tables = {"ids": td.ShardedEmbedding.from_pretrained(values, freeze=False, dtype=dtype)}
        tables["bags"] = td.ShardedEmbeddingBag.from_pretrained(values, freeze=False, dtype=dtype)
        model = td.EmbeddingCollection(tables)
        model, optimizer = strategy.prepare(model, td.optim.Adagrad(model.parameters(), 0.1))
        for part in strategy.distribute([ids, ids]):
            found = model({"ids": part, "bags": part})
            assert {vectors.dtype for vectors in found.values()} == {dtype}
            optimizer.zero_grad()
            strategy.backward(sum(vectors.float().exp().mean() for vectors in found.values()))
            optimizer.step()
        state = strategy.state_dict(optimizer)
        optimizer.load_state_dict(state)
        assert torch.equal(strategy.state_dict(optimizer)["state"][0]["sum"], state["state"][0]["sum"])
        return [table.full_weight().float() for table in tables.values()]

    plain = nn.ModuleList(
        kind.from_pretrained(values.clone(), freeze=False) for kind in (nn.Embedding, nn.EmbeddingBag)
    )
    optimizer = torch.optim.Adagrad(plain.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        sum(table(ids).exp().mean() for table in plain).backward()
        optimizer.step()
    torch.testing.assert_close(pool.run(work)[0], list(plain.parameters()), rtol=0, atol=tolerance)


def test_an_overflow_in_one_shard_skips_the_step_everywhere():
    def work(strategy):
        model = nn.Sequential(td.ShardedEmbedding(2, 2), nn.Identity())
        model, optimizer = strategy.prepare(model, td.optim.SGD(model.parameters(), 1.0), precision="fp16")
        moved = []
        for factor in (torch.inf, 1.0):
            before = model[0].weight.detach().clone()
            optimizer.zero_grad()
            strategy.backward((model(torch.arange(2)) * torch.tensor([[1.0], [factor]])).sum())
            optimizer.step()
            moved.append((before - model[0].weight).mean().item())
        return moved

    assert pool.run(work) == [pytest.approx([0, 1])] * 2


def test_compile_and_a_rank_that_looks_up_nothing():
    def work(strategy):
        model = nn.Sequential(
            td.ShardedEmbedding.from_pretrained(torch.ones(4, 2), freeze=False), nn.Linear(2, 1)
        )
        nn.init.ones_(model[1].weight)
        model, optimizer = strategy.prepare(
            torch.compile(model, backend="aot_eager"), td.optim.SGD(model.parameters(), 1.0)
        )
        strategy.backward(model(torch.tensor([0, 1, 1] if strategy.rank else [])).sum(), reduction="sum")
        optimizer.step()
        return strategy.state_dict(model)["_orig_mod.0.weight"][:, 0].tolist()

    assert pool.run(work) == [[0, -1, 1, 1]] * 2


@pytest.mark.parametrize(
    ("kind", "sparse"), [(td.optim.SGD, False), (torch.optim.SGD, False), (torch.optim.SGD, True)]
)
def test_torchs_clipping_and_scaler_raise_rather_than_see_a_shard(kind, sparse):
    def work(strategy):
        table = td.ShardedEmbedding(4, 2, sparse=sparse)
        table, optimizer = strategy.prepare(table, kind(table.parameters(), lr=0.1))
        scaler = torch.amp.GradScaler("cpu", 1.0)
        for _ in range(2):
            strategy.backward(scaler.scale(table(torch.arange(4)).sum()))
        assert strategy.clip_grad_norm_(table.parameters(), 100.0) == pytest.approx(32**0.5)
        assert strategy.clip_grad_norm_(table.parameters(), 100.0, torch.inf) == 2
        assert table.weight.grad.to_dense().tolist() == [[2, 2]] * 2
        for call in (
            lambda: nn.utils.clip_grad_norm_(table.parameters(), 1.0),
            lambda: scaler.step(optimizer),
        ):
            with pytest.raises(RuntimeError, match=r"strategy\.clip_grad_norm_"):
                call()

    pool.run(work)


def test_a_shard_is_never_passed_off_as_the_table():
    def work(strategy):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Embedding(5, 2))
        model = nn.Sequential(td.ShardedEmbedding(5, 2))
        model, optimizer = strategy.prepare(model, torch.optim.Adagrad(model.parameters()))
        for call in (model.state_dict, optimizer.state_dict, lambda: pickle.dumps(model)):
            with pytest.raises(RuntimeError, match=r"strategy\.state_dict"):
                call()
        with pytest.raises(RuntimeError, match="must be the whole table"):
            model.load_state_dict({"0.weight": model[0].weight})
        model.load_state_dict(plain.state_dict(), assign=True)
        assert strategy.state_dict(optimizer)["state"][0]["sum"].shape == (5, 2)
        for each in (model, copy.deepcopy(model)):
            assert torch.equal(strategy.state_dict(each)["0.weight"], plain[0].weight)
            assert torch.equal(each(torch.arange(5)), plain[0].weight)

    pool.run(work)


def test_with_no_strategy_it_is_an_ordinary_module():
    table = pickle.loads(pickle.dumps(td.ShardedEmbedding(3, 2, mode="auto")))
    table(torch.tensor([1, 1], dtype=torch.int32)).sum().backward()
    assert table.weight.grad.tolist() == [[0, 0], [2, 2], [0, 0]]
    nn.Embedding(3, 2).load_state_dict(table.state_dict())


@pytest.mark.parametrize(
    ("name", "bad", "error", "words"),
    [
        ("users", torch.tensor([1, 10]), IndexError, "id 10 is out of range"),
        ("users", torch.tensor([-1]), IndexError, "id -1 is out of range"),
        ("users", torch.tensor([1.0, 2.5]), TypeError, "integers, but got 2.5"),
        ("users", torch.tensor([True]), TypeError, "integers"),
        ("users", "ten", TypeError, "must be a tensor"),
        ("tags", torch.tensor([[2**40]]), IndexError, f"id {2**40} is out"),
        ("tags", torch.tensor([1, 2]), ValueError, "1-D ids with offsets"),
        ("tags", (torch.tensor([1, 2]), torch.tensor([1])), ValueError, "offsets must start at 0"),
        ("tags", (torch.tensor([1, 2]), torch.tensor([0, 2, 1])), ValueError, "never fall"),
        ("tags", (torch.tensor([1, 2]), torch.tensor([0, 3])), ValueError, "number of ids, 2"),
        ("tags", (torch.tensor([[1, 2]]), torch.tensor([0])), ValueError, "must be None"),
        ("tags", (torch.tensor([[1, 2]]), None, torch.ones(1, 2)), ValueError, "pooling='sum'"),
    ],
)
def test_one_ranks_bad_input_raises_on_every_rank(name, bad, error, words):
    def work(strategy):
        tables = td.EmbeddingCollection(
            {"users": td.ShardedEmbedding(10, 2), "tags": td.ShardedEmbeddingBag(10, 2, mode="localized:0")}
        )
        good = {"users": torch.tensor([9]), "tags": torch.tensor([[9, 0]])}
        expected = tables(good)
        with pytest.raises(error, match=f"Table '{name}' on rank 1: .*{words}"):
            tables({**good, name: bad} if strategy.rank == 1 else good)
        torch.testing.assert_close(tables(good), expected)

    pool.run(work, replicas=3)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda s: td.ShardedEmbedding(4, 2, mode="rowwise"), ValueError, "Unknown mode 'rowwise'"),
        (lambda s: td.ShardedEmbedding(4, 2, mode="localized"), ValueError, "must name a rank"),
        (lambda s: td.ShardedEmbedding(4, 2, mode="localized:-1"), ValueError, "must name a rank"),
        (lambda s: td.ShardedEmbedding(4, 2, mode="localized:2"), ValueError, "there are 2 ranks"),
        (lambda s: td.ShardedEmbeddingBag(4, 2, mode="sum"), ValueError, "pooling='sum'"),
        (lambda s: td.ShardedEmbeddingBag(4, 2, pooling="max"), ValueError, "'sum' or 'mean'"),
        (lambda s: td.ShardedEmbedding(0, 2), ValueError, "num_embeddings"),
        (lambda s: td.ShardedEmbedding(4, 2, padding_idx=4), ValueError, "padding_idx"),
        (lambda s: td.ShardedEmbedding(4, 2, dtype=torch.int32), ValueError, "dtype"),
        (lambda s: td.ShardedEmbedding.from_pretrained([[1], [2, 3]]), ValueError, "one length"),
        (
            lambda s: td.ShardedEmbedding(4 + s.rank, 2),
            td.CollectiveMismatchError,
            r"different tables: .*\(4, 2.*\(5, 2",
        ),
        (lambda s: td.ShardedEmbedding(4, 2, mode=f"localized:{s.rank}"), ValueError, "different tables"),
        (lambda s: td.EmbeddingCollection({"a": nn.Embedding(4, 2)}), TypeError, "ShardedEmbedding"),
        (
            lambda s: td.EmbeddingCollection({"a": td.ShardedEmbedding(4, 2)})({"b": 1}),
            KeyError,
            "no table 'b'",
        ),
        (
            lambda s: [td.ShardedEmbedding(n, 2) for n in (4, 5)][s.rank](torch.tensor(0)),
            td.CollectiveMismatchError,
            "5x2",
        ),
        (
            lambda s: s.prepare(t := td.ShardedEmbedding(4, 2), torch.optim.LBFGS(t.parameters())),
            ValueError,
            "whole tensors",
        ),
        (
            lambda s: td.optim.Adam(td.ShardedEmbedding(4, 2).parameters(), amsgrad=True),
            ValueError,
            "no amsgrad",
        ),
    ],
)
def test_bad_declarations(make, error, words):
    def work(strategy):
        with pytest.raises(error, match=words):
            make(strategy)

    pool.run(work)


def test_a_table_made_before_the_strategy_is_refused():
    table = td.ShardedEmbedding(4, 2)

    def work(strategy):
        with pytest.raises(ValueError, match=r"after get_strategy\(\)"):
            strategy.prepare(table)

    pool.run(work)


def test_a_shard_cannot_stand_in_for_the_table():
    def work(strategy):
        model = nn.Sequential(td.ShardedEmbedding(6, 2), nn.Linear(2, 3))
        strategy.prepare(model)
        with pytest.raises(ValueError, match="weight directly"):
            strategy.backward(model(torch.tensor([1])).sum() + model[0].weight.square().sum())
        model[1].weight = model[0].weight
        with pytest.raises(ValueError, match="shares the weight"):
            strategy.prepare(model)
        table = td.ShardedEmbedding(6, 2)
        if strategy.is_chief:
            table.load_state_dict({"weight": torch.ones(6, 2)})
        with pytest.raises(ValueError, match="load_state_dict on every rank"):
            strategy.prepare(table)
        if strategy.rank == 1:
            table.weight.data = torch.ones(1, 2)
        with pytest.raises(ValueError, match=r"on rank 1: its weight has shape \[1, 2\]"):
            table(torch.tensor([5]))
        torch.manual_seed(0)
        nn.init.normal_((table := td.ShardedEmbedding(6, 2)).weight)
        with pytest.warns(td.TorchdistWarning, match="initializer="):
            strategy.prepare(table)

    pool.run(work)


def test_optimizers_that_come_later_or_replace_one_another():
    def work(strategy):
        table = strategy.prepare(td.ShardedEmbedding(5, 2, initializer=torch.ones_like))
        first = td.optim.Adagrad(table.parameters(), 0.5)
        strategy.backward(table(torch.tensor([4])).sum())
        first.step()
        first.zero_grad()
        _, second = strategy.prepare(table, torch.optim.SGD(table.parameters(), 0.25))
        strategy.backward(table(torch.tensor([4])).sum())
        second.step()
        return strategy.state_dict(first)["state"][0]["sum"][:, 0].tolist(), table.full_weight()[
            :, 0
        ].tolist()

    assert pool.run(work) == [([0, 0, 0, 0, 1], [1, 1, 1, 1, 0.25])] * 2


def test_hooks_autograd_grad_and_pickling_under_td_optim():
    table, ids = (
        td.ShardedEmbeddingBag.from_pretrained([[1], [2]], freeze=False, pooling="sum"),
        torch.tensor([[0, 1]]),
    )
    optimizer, scales = td.optim.SGD(table.parameters(), 1.0), torch.ones(1, 2, requires_grad=True)
    assert torch.autograd.grad(table(ids, None, scales), scales)[0].tolist() == [[1, 2]]
    assert (
        torch.autograd.grad(table(ids), table.weight)[0].tolist() == [[1], [1]] and table.weight.grad is None
    )
    assert pickle.loads(pickle.dumps(table))(ids) == copy.copy(table)(ids) == 3
    table.weight.register_hook(lambda gradient: gradient * torch.tensor([[0.0], [1.0]]))
    table(ids).backward()
    optimizer.step()
    assert table.weight.tolist() == [[1], [1]]


def test_a_wide_table_does_not_unbalance_the_bytes():
    def work(strategy):
        shapes = [(1000, 8)] * 4 + [(1, 256)]
        tables = td.EmbeddingCollection(
            {f"t{n}": td.ShardedEmbedding(*shape, mode="auto") for n, shape in enumerate(shapes)}
        )
        return sum(parameter.numel() for parameter in tables.parameters())

    assert sorted(pool.run(work)) == [16_000, 16_256]


def test_an_optimizer_may_call_its_moment_mu():
    class Summing(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["mu"] = parameter.grad.clone()

    def work(strategy):
        table = td.ShardedEmbedding(3, 1)
        table, optimizer = strategy.prepare(table, Summing(table.parameters(), {}))
        strategy.backward(table(torch.tensor([0, 1, 1])).sum(), reduction="sum")
        optimizer.step()
        return strategy.state_dict(optimizer)["state"][0]["mu"].tolist()

    assert pool.run(work, device="cpu") == [[[2], [4], [0]]] * 2
