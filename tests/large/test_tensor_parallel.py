"""Layers that the user splits with `parallelize_module`, or shards with `fully_shard`, before `prepare`."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, gpus
from tests.large.loops import Tower, run_loop
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same


def split(strategy, model):
    """Only some layers, so that clipping meets both kinds."""
    for block in model.blocks[1:] if hasattr(strategy, "device_mesh") else ():
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, strategy.device_mesh["tensor"], plan)
    return model


def sharded_by_hand(strategy, model, is_ours=True):
    if hasattr(strategy, "device_mesh"):
        mesh = (
            strategy.device_mesh["data"]
            if is_ours
            else init_device_mesh(strategy.device.type, (strategy.world_size,))
        )
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh)
    return model


WAYS = {
    "split": split,
    "by hand": sharded_by_hand,
    "by hand on torch's mesh": functools.partial(sharded_by_hand, is_ours=False),
    "split and by hand": lambda strategy, model: sharded_by_hand(strategy, split(strategy, model)),
}


def train(way, strategy, prepare):
    model = Tower()
    if way.startswith("by hand") or "and" in way:
        torch.manual_seed(0)  # each rank keeps a shard of its own first weights
        model = Tower()
    model = WAYS[way](strategy, model.to(strategy.device))
    model, optimizer = prepare(model, loops.adamw(model))
    norms, rows = [], []
    for batch in loops.epochs(strategy, loops.loader(17, shuffle=True)):
        optimizer.zero_grad()
        strategy.backward(loss := loops.classify(model, batch))
        norms += [strategy.clip_grad_norm_(model.parameters(), 0.3), strategy.reduce(loss.detach())]
        rows.append(strategy.gather(batch[1]))
        optimizer.step()
    return norms, rows


def test_state_that_an_optimizer_made_before_split_layers_were_sharded():
    def loop(strategy, prepare):
        model = split(strategy, Tower())
        model, optimizer = prepare(
            model, torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)
        )
        for batch in loops.epochs(strategy, loops.loader()):
            optimizer.zero_grad()
            strategy.backward(loops.classify(model, batch))
            optimizer.step()

    found = pool.run(
        loops.run_loop,
        loop,
        False,
        torch.float64,
        {"shard_weights": True},
        replicas=4,
        tensor_parallel=2,
        device="cpu",
    )
    assert_same(found[0], loops.run_loop(Plain(), loop, False), TOLERANCE)


@pytest.mark.parametrize(
    ("way", "shards", "setup"),
    [
        ("split", False, {"replicas": 2, "tensor_parallel": 2}),
        ("split", False, {"replicas": 4, "tensor_parallel": 2}),
        ("split", True, {"replicas": 4, "tensor_parallel": 2}),
        ("split", True, {"replicas": 4, "tensor_parallel": 2, "transport": "gloo"}),
        ("split and by hand", False, {"replicas": 4, "tensor_parallel": 2}),
        ("by hand", False, {"replicas": 3}),
        ("by hand on torch's mesh", True, {"replicas": 2}),
        pytest.param("split", False, {"replicas": 2, "tensor_parallel": 2, **NCCL}, marks=gpus(2)),
        pytest.param("split", True, {"replicas": 4, "tensor_parallel": 2, **NCCL}, marks=gpus(4)),
        pytest.param("by hand", False, {"replicas": 2, **NCCL}, marks=gpus(2)),
    ],
    ids=str,
)
def test_the_same_answer(way, shards, setup):
    loop = functools.partial(train, way)
    results = pool.run(
        lambda strategy: run_loop(strategy, loop, shard_weights=shards), **{"device": "cpu", **setup}
    )
    assert_same(results, [run_loop(Plain(), loop)] * len(results), TOLERANCE)


def test_one_process_runs_the_same_script():
    loop = functools.partial(train, "split")
    with td.get_strategy(tensor_parallel=2, device="cpu") as strategy:
        found = run_loop(strategy, loop, shard_weights=True)
    assert_same(found, run_loop(Plain(), loop), TOLERANCE)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.randn(6), index % 3


def test_a_replicas_ranks_get_the_same_slice_and_the_same_dropout():
    def work(strategy):
        torch.manual_seed(strategy.rank)
        model = Tower()
        model.head = nn.Sequential(nn.Dropout(0.5), model.head)
        model, optimizer = strategy.prepare(split(strategy, model), loops.sgd(model))
        seen = []
        for x, y in strategy.distribute(torch.utils.data.DataLoader(Augmented(), 4, shuffle=True)):
            strategy.backward(loops.classify(model, (x, y)))
            optimizer.step()
            seen.append(x)
            torch.rand(strategy.rank)  # as a rank that logs a random sample does
        return strategy.num_replicas, torch.cat(seen), model.stem.weight.detach()

    counts, slices, weights = zip(*pool.run(work, replicas=4, tensor_parallel=2, device="cpu"), strict=True)
    assert counts == (2,) * 4
    assert torch.equal(slices[0], slices[1]) and torch.equal(slices[2], slices[3])
    assert not torch.equal(slices[0], slices[2])
    assert all(torch.equal(each, weights[0]) for each in weights)


class Heads(nn.Module):
    """Its norm acts on each of two heads, which are what is split."""

    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(6, 10), nn.LayerNorm(5), nn.Linear(10, 3)

    def forward(self, x):
        return self.down(self.norm(self.up(x).unflatten(1, (-1, 5))).flatten(1))


@pytest.mark.parametrize("is_told", [False, True])
def test_a_weight_between_split_layers_is_warned_of_and_the_advice_works(is_told):
    def loop(strategy, prepare):
        model, plan = Heads(), {"up": ColwiseParallel(), "down": RowwiseParallel()}
        plan |= {"norm": SequenceParallel(sequence_dim=1, use_local_output=True)} if is_told else {}
        if hasattr(strategy, "device_mesh"):
            parallelize_module(model, strategy.device_mesh["tensor"], plan)
        loops.train(strategy, prepare, loops.loader(16), model)

    results, warned = pool.run_with_warnings(
        lambda strategy: run_loop(strategy, loop, shard_weights=True),
        replicas=4,
        tensor_parallel=2,
        device="cpu",
    )
    assert [bool(each) and "norm.weight differs" in each[0] for each in warned] == [not is_told] * 4
    if is_told:
        assert_same(results, [run_loop(Plain(), loop)] * 4, TOLERANCE)


@pytest.mark.parametrize("is_tied_again", [False, True])
def test_a_tie_that_splitting_has_broken_is_warned_of_and_the_advice_works(is_tied_again):
    def loop(strategy, prepare):
        model = nn.Sequential(nn.Embedding(4, 6), nn.Linear(6, 4, bias=False))
        model[1].weight = model[0].weight
        if hasattr(strategy, "device_mesh"):
            plan = {
                "0": RowwiseParallel(input_layouts=Replicate()),
                "1": ColwiseParallel(output_layouts=Replicate()),
            }
            parallelize_module(model, strategy.device_mesh["tensor"], plan)
        if is_tied_again:
            model[1].weight = model[0].weight
        loops.train(
            strategy,
            prepare,
            loops.loader(16),
            model,
            lambda model, batch: loops.classify(model, batch[1:] * 2),
        )

    results, warned = pool.run_with_warnings(run_loop, loop, tensor_parallel=2, device="cpu")
    assert [bool(each) and "tie them again" in each[0] for each in warned] == [not is_tied_again] * 2
    if is_tied_again:
        assert_same(results, [run_loop(Plain(), loop)] * 2, TOLERANCE)


@pytest.mark.parametrize("way", ["by hand", "split"])
def test_a_model_that_was_never_prepared_is_not_trained(way):
    def work(strategy):
        optimizer = loops.sgd(model := WAYS[way](strategy, Tower()))
        strategy.backward(loops.classify(model, next(iter(strategy.distribute(loops.loader())))))
        with pytest.raises(ValueError, match=r"strategy\.prepare"):
            optimizer.step()

    pool.run_with_warnings(work, device="cpu", tensor_parallel=1 + (way == "split"))
