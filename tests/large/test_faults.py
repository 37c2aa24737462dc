"""Ranks that part ways, ranks that are lost, and bad input. None ends in a hang or a wrong update."""

import copy
import os
import pickle
import signal
import time

import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, gpus
from tests.large.loops import Block, Tower
from tests.large.test_tensor_parallel import split
from tests.strategies import loops

SETUPS = [
    pytest.param({"device": "cpu"}, True, id="shm"),
    pytest.param({"device": "cpu", "transport": "gloo"}, True, id="gloo"),
    pytest.param({"device": "cpu", "replicas": 4}, 2, id="2x2"),
    pytest.param(NCCL, True, id="nccl", marks=gpus(2)),
]
ORDERS = {"another block": [1, 0, 2], "one fewer": [0, 1], "one twice": [0, 1, 1, 2]}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("setup", "shards"), SETUPS)
def test_ranks_in_different_units_are_told_before_any_update(setup, shards, order):
    """They part in the third step, when transfers between hosts start without a check."""

    def work(strategy):
        blocks = nn.ModuleList(Block() for _ in range(3))
        blocks, optimizer = strategy.prepare(blocks, loops.sgd(blocks), shard_weights=shards)
        with pytest.raises(td.CollectiveMismatchError) as caught:
            for step in range(3):
                before = [each.to_local().detach().cpu().clone() for each in blocks.parameters()]
                x, is_odd = torch.ones(2, 6, device=strategy.device), strategy.rank >= strategy.world_size / 2
                for index in ORDERS[order] if step == 2 and is_odd else range(3):
                    x = blocks[index](x)
                strategy.backward(x.mean())
                optimizer.step()
        after = [each.to_local().detach().cpu() for each in blocks.parameters()]
        td.reset()
        return step, all(map(torch.equal, before, after)), str(caught.value)

    for step, is_unchanged, words in pool.run(work, **setup):
        assert (step, is_unchanged) == (2, True)
        assert "the unit" in words and "shard_units" in words and " where rank" in words


@pytest.mark.parametrize("fault", ["killed", "raises"])
@pytest.mark.parametrize("setup", [{}, {"transport": "gloo"}, pytest.param(NCCL, marks=gpus(4))], ids=str)
def test_a_lost_rank_is_named_by_one_that_shares_no_group_with_it(tasks, setup, fault):
    def work(strategy):
        model = split(strategy, Tower().to(strategy.device))
        model, optimizer = strategy.prepare(model, loops.sgd(model), shard_weights=True)

        def fail(*_):
            if fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("in a block")

        for step, batch in enumerate(loops.epochs(strategy, loops.loader())):
            if step == 2 and strategy.rank == 3:
                model.blocks[1].up.register_forward_hook(fail)
            strategy.backward(loops.classify(model, batch))
            optimizer.step()

    job = tasks(work, ranks=4, servers=0, strategy="mirrored", tensor_parallel=2, **setup)
    for rank in range(3):
        assert list((error := job.error(rank)).ranks) == [3] and "rank 3" in str(error)


def test_a_stalled_rank_is_named_by_one_that_shares_no_group_with_it(tasks):
    def work(strategy):
        model = strategy.prepare(split(strategy, Tower()), shard_weights=True)
        time.sleep(100 * (strategy.rank == 3))
        model(torch.ones(2, 6))

    job = tasks(work, ranks=4, servers=0, strategy="mirrored", tensor_parallel=2, timeout=4)
    assert [list(job.error(rank).ranks) for rank in range(3)] == [[3]] * 3


def tied():
    model = Tower()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


BAD = {
    "does not divide the 2 replicas.*1, 2": lambda s: s.prepare(Tower(), shard_weights=3),
    "True, False, or the number": lambda s: s.prepare(Tower(), shard_weights="yes"),
    "Linear, which is not in the model": lambda s: s.prepare(
        Tower(), shard_weights=True, shard_units=[nn.Linear(1, 1)]
    ),
    "class GRU, which is not in": lambda s: s.prepare(Tower(), shard_weights=True, shard_units=[nn.GRU]),
    "lists modules or their classes": lambda s: s.prepare(Tower(), shard_weights=True, shard_units=["Block"]),
    "no use without shard_weights": lambda s: s.prepare(Tower(), shard_units=[Block]),
    "blocks.0.up.weight and blocks.1.up.weight": lambda s: s.prepare(
        tied(), shard_weights=True, shard_units=[Block]
    ),
    "cannot shard Adafactor": lambda s: s.prepare(
        m := Tower(), torch.optim.Adafactor(m.parameters()), shard_weights=True
    ),
    "prepared already": lambda s: s.prepare(s.prepare(Tower()), shard_weights=True),
    "models differ.*shard_weights": lambda s: s.prepare(Tower(), shard_weights=s.is_chief),
    "cannot be copied": lambda s: copy.deepcopy(s.prepare(Tower(), shard_weights=True)),
    "or pickled": lambda s: pickle.dumps(s.prepare(Tower(), shard_weights=True).blocks[0]),
    "strategy.state_dict": lambda s: s.prepare(Tower(), shard_weights=True).state_dict(),
    "was converted": lambda s: s.prepare(Tower(), shard_weights=True).double()(torch.ones(1, 6).double()),
    "cannot change its input in place": lambda s: s.prepare(
        nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU(True), nn.Linear(2, 2))), shard_weights=True
    )(torch.ones(2)),
    "cannot name sharded weights": lambda s: s.backward(
        (m := s.prepare(Tower(), shard_weights=True))(torch.ones(6)).sum(), inputs=list(m.parameters())
    ),
    "given a gradient hook": lambda s: [
        (m := s.prepare(Tower(), shard_weights=True)).head.weight.register_hook(print),
        m(torch.ones(6)),
    ],
    "outside a call of its unit": lambda s: s.prepare(Reaching(), shard_weights=True)(torch.ones(1, 6)),
}


class Reaching(Tower):
    def forward(self, x):
        return x @ self.blocks[0].up.weight.T


@pytest.mark.parametrize("words", BAD)
def test_bad_input_is_a_clear_error_on_every_rank(words):
    def work(strategy):
        with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
            BAD[words](strategy)
        td.reset()

    pool.run(work, device="cpu")


def test_a_weight_that_another_model_has_had_sharded_is_refused():
    def work(strategy):
        first, second = nn.Linear(2, 2), nn.Linear(2, 2)
        second.weight = first.weight
        strategy.prepare(first, shard_weights=True)
        with pytest.raises(ValueError, match=r"weight is shared.*ModuleDict"):
            strategy.prepare(second, shard_weights=True)

    pool.run(work, device="cpu")


def test_an_optimizer_that_never_gets_a_gradient_is_warned_of():
    def work(strategy):
        model = Tower()
        model, optimizer = strategy.prepare(model, loops.sgd(model), shard_weights=True)
        for _ in range(3):
            model(torch.ones(6)).sum().backward(inputs=list(model.parameters()))
            optimizer.step()

    assert all("no gradient in any step" in each[0] for each in pool.run_with_warnings(work, device="cpu")[1])


def test_a_state_dict_on_one_rank_alone_is_a_mismatch():
    def work(strategy):
        model = strategy.prepare(Tower(), shard_weights=True)
        with pytest.raises(td.CollectiveMismatchError, match="state_dict"):
            if strategy.is_chief:
                strategy.state_dict(model)
            strategy.barrier()
        td.reset()

    pool.run(work, device="cpu")


def test_a_size_that_does_not_divide_the_ranks(tasks):
    job = tasks(print, ranks=2, servers=0, strategy="mirrored", tensor_parallel=3)
    assert all("tensor_parallel=3 does not divide the 2 ranks" in str(job.error(rank)) for rank in range(2))


def test_servers_refuse(tasks):
    def work(strategy):
        with pytest.raises(ValueError, match=r"cannot shard the weights.*mirrored"):
            strategy.prepare(Tower(), shard_weights=True)
        with pytest.raises(ValueError, match="mirrored"):
            _ = strategy.device_mesh

    tasks(work).results()
