"""gather, reduce, broadcast, chief_first, local and run."""

import math
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchdist as td
from tests import pool

REPLICAS = pytest.mark.parametrize("replicas", [1, 3])


def numbers(strategy, count=17, batch_size=8):
    return strategy.distribute(DataLoader(torch.arange(count), batch_size))


@REPLICAS
def test_gather_returns_each_row_once_in_order(replicas):
    def evaluate(strategy):
        found = []
        for x in numbers(strategy):
            names = [f"row {n}" for n in x.tolist()]
            found.append(
                strategy.gather(
                    {
                        "x": x,
                        "nested": [x[:, None] * 2.0, (names, x.numpy())],
                        "json": [{"n": n} for n in x.tolist()],
                    }
                )
            )
        return found

    for found in pool.run(evaluate, replicas=replicas):
        for batch, x in zip(found, torch.arange(17).split(8), strict=True):
            assert torch.equal(batch["x"], x) and torch.equal(batch["nested"][0], x[:, None] * 2.0)
            names, array = batch["nested"][1]
            assert names == [f"row {n}" for n in x.tolist()] and np.array_equal(array, x.numpy())
            assert batch["json"] == [{"n": n} for n in x.tolist()]


def test_gather_stacks_scalars_and_refuses_other_shapes():
    def work(strategy):
        with pytest.raises(td.CollectiveMismatchError, match=r"gather\(float32\[\*, 2\]"):
            strategy.gather(torch.ones(2, 1 + strategy.rank))
        counts = [strategy.gather(torch.tensor(len(x))).tolist() for x in numbers(strategy, 4, 3)]
        return strategy.gather(torch.tensor(strategy.rank)).tolist(), strategy.gather(strategy.rank), counts

    assert pool.run(work) == [([0, 1], [0, 1], [[2, 1], [1]])] * 2


@REPLICAS
@pytest.mark.parametrize("kind", [torch.as_tensor, lambda tensor: tensor.item()], ids=["tensors", "numbers"])
def test_reduce_gives_the_global_batchs_value(replicas, kind):
    def work(strategy):
        found = []
        for x in numbers(strategy):
            odd = x[x % 2 == 1].double()
            found.append([
                strategy.reduce(kind(x.double().mean())),
                strategy.reduce(kind(x.sum()), "sum"),
                strategy.reduce(kind(x.min()), "min"),
                strategy.reduce({"top": kind(-x.double().min())}, "max")["top"],
                strategy.reduce(kind(odd.mean()), count=len(odd)),
            ])  # fmt: skip
        assert type(found[0][1]) is type(kind(torch.tensor(1)))
        return [[float(value) for value in values] for values in found], strategy.reduce(strategy.rank)

    for found, outside in pool.run(work, replicas=replicas):
        np.testing.assert_allclose(
            found, [[3.5, 28, 0, 0, 4], [11.5, 92, 8, -8, 12], [16, 16, 16, -16, math.nan]]
        )
        assert outside == pytest.approx((replicas - 1) / 2)


@REPLICAS
def test_broadcast_gives_the_chiefs_value(replicas):
    value = {"text": "é\0", 3: (None, True, 2**70, math.inf), "long": list(range(20_000)), "bytes": b"\xff"}

    def work(strategy):
        tensor = strategy.broadcast(torch.arange(3.0).bfloat16() if strategy.is_chief else None)
        with pytest.raises(TypeError, match="object cannot be sent"):
            strategy.broadcast(object() if strategy.is_chief else 1)
        return strategy.broadcast(value if strategy.is_chief else "ignored"), tensor.dtype, tensor.tolist()

    assert pool.run(work, replicas=replicas) == [(value, torch.bfloat16, [0, 1, 2])] * replicas


@pytest.mark.parametrize("local", [False, True])
def test_the_chief_goes_first(tmp_path, local):
    def work(strategy):
        with strategy.chief_first(local=local):
            if strategy.is_chief:
                time.sleep(0.2)
                (tmp_path / "download").write_text("done")
            return (tmp_path / "download").read_text()

    assert pool.run(work, replicas=3) == ["done"] * 3


def test_the_others_do_not_follow_a_chief_that_failed():
    def work(strategy):
        expected = OSError if strategy.is_chief else td.CollectiveAbortedError
        with pytest.raises(expected, match="disk full"), strategy.chief_first():
            assert strategy.is_chief
            raise OSError("disk full")
        torch.distributed.barrier()

    pool.run(work)


@REPLICAS
def test_what_must_communicate_raises_inside_local(replicas):
    def work(strategy):
        model = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        batches = numbers(strategy)
        strategy.backward(model(torch.randn(4, 1)).exp().mean())
        gradient = model[0].weight.grad.clone()
        if strategy.rank == replicas - 1:
            with strategy.local():
                assert [len(x) for x in batches] == [8, 8, 1] == [len(x) for x in numbers(strategy)]
                output = model(torch.randn(5, 1))
                assert output.mean(0).abs().max() < 1e-5
                output.exp().sum().backward()  # a saliency map, say
                calls = [strategy.barrier, optimizer.step, lambda: strategy.backward(output.sum())]
                calls += [
                    lambda call=call: call(1)
                    for call in (strategy.gather, strategy.reduce, strategy.broadcast)
                ]
                for call in calls:
                    with pytest.raises(RuntimeError, match=r"inside strategy.local\(\)"):
                        call()
        assert torch.equal(model[0].weight.grad, gradient)
        optimizer.step()

    pool.run(work, replicas=replicas)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_calls_in_another_order_are_a_mismatch(transport):
    def work(strategy):
        model = strategy.prepare(nn.Linear(2, 2))
        strategy.backward(model(torch.ones(1, 2)).sum())
        with pytest.raises(
            td.CollectiveMismatchError, match=r"rank 1 called gather.* rank 0 called backward\(\)"
        ):
            strategy.backward(model(torch.ones(1, 2)).sum()) if strategy.is_chief else strategy.gather(
                torch.ones(1)
            )
        torch.distributed.barrier()
        td.reset()
        for _ in range(3):
            model.zero_grad()
            strategy.backward(model(torch.ones(1, 2)).sum() * strategy.rank)
            assert model.bias.grad.tolist() == [0.5, 0.5]

    pool.run(work, transport=transport)


@pytest.mark.parametrize("hurries", [False, True])
def test_run_never_pairs_different_steps(hurries):
    def work(strategy):
        def step(number, fails):
            if fails:
                raise KeyError("a bad batch")
            return strategy.reduce(number, "sum")

        assert strategy.run(step, 1, fails=False) == 2
        if strategy.rank == 1:
            with pytest.raises(KeyError):
                strategy.run(step, 2, fails=True)
        if strategy.is_chief or hurries:
            with pytest.raises(td.CollectiveError, match=r"step 2 of run\(\)") as caught:
                strategy.run(step, 2 + strategy.rank, fails=False)
            assert hurries or (caught.value.ranks == [1] and "a bad batch" in str(caught.value))
        torch.distributed.barrier()
        with pytest.raises(td.CollectiveError):
            strategy.run(step, 4, fails=False)
        torch.distributed.barrier()
        td.reset()
        return strategy.run(step, 5, fails=False)

    assert pool.run(work) == [10, 10]


def test_an_exception_that_leaves_no_call_unmatched_harms_nothing():
    def work(strategy):
        def step(raisers):
            total = strategy.reduce(1, "sum")
            if strategy.rank in raisers:
                raise StopIteration
            return total

        for raisers in ([0, 1], [1]):
            if strategy.rank in raisers:
                with pytest.raises(StopIteration):
                    strategy.run(step, raisers)
            else:
                strategy.run(step, raisers)
        return strategy.run(step, [])

    assert pool.run(work) == [2, 2]
