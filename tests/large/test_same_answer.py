"""Promise 1 with sharded weights."""

import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, ONE_GPU, gpus
from tests.large.loops import LLAMAS, LOOPS, Tower, oracle, run_loop
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import DEVICES, TOLERANCE, assert_same

REFUSED = {
    "closure": "uses a sharded weight directly.*weight_decay",
    "lbfgs": "cannot shard LBFGS",
    "unprepared_lbfgs": "cannot shard LBFGS",
    "assigned_gradients": "not have been used in the graph",
    "gradients_written_in_place": "not have been used in the graph",
    "reloaded_after_prepare": "cannot be copied",
    "whole_model_unused_on_some": "shard_units",
    "chief_evaluates_alone": "on every rank",
}
EVERY_LOOP = [name for name in (*loops.LOOPS, *LOOPS) if name not in (*REFUSED, *loops.OF_LOADERS)]
SOME_LOOPS = [
    "ragged", "token_mean_with_batch_norm", "no_sync", "groups_schedulers_and_clipping", "tied_weights",
    "branches_inside_units", "reentrant_checkpointing", "checkpointing", "unfrozen_later", "bare_backward",
    "low_rank_adapters", "with_a_table", "inside_run", "gradient_penalty", "unruly_units",
    "weights_that_leave_their_unit", "weights_edited_and_read_between_steps",
]  # fmt: skip
FEW_LOOPS = [
    "branches_inside_units",
    "groups_schedulers_and_clipping",
    "token_mean_with_batch_norm",
    "with_a_table",
]


def cases(label, names, marks=(), shards=True, **setup):
    return [
        pytest.param({"device": "cpu", **setup}, shards, name, id=f"{label}-{name}", marks=marks)
        for name in names
    ]


@pytest.mark.parametrize(
    ("setup", "shards", "name"),
    cases("2-shm", [name for name in EVERY_LOOP if name not in SOME_LOOPS], pytest.mark.slow, replicas=2)
    + cases("3-shm", SOME_LOOPS, replicas=3)
    + cases("3-gloo", SOME_LOOPS, pytest.mark.slow, replicas=3, transport="gloo")
    + cases("2x2", FEW_LOOPS, shards=2, replicas=4)
    + cases("2-nccl", [*SOME_LOOPS, *LLAMAS], gpus(2), replicas=2, **NCCL)
    + cases("2x2-nccl", FEW_LOOPS[:2], gpus(4), shards=2, replicas=4, **NCCL)
    + cases("2-sharing-a-gpu", FEW_LOOPS[:2], gpus(1), replicas=2, **ONE_GPU),
)
def test_sharded_weights_match_the_plain_loop(setup, shards, name):
    expected = oracle(name)
    chiefs, *others = pool.run(lambda strategy: run_loop(strategy, name, shard_weights=shards), **setup)
    # Llama's norms and rotations are in float32, whatever its weights are.
    assert_same(chiefs, expected, 1e-6 if name in LLAMAS else TOLERANCE)
    for result in others:
        assert_same(result, chiefs, 0)


@pytest.mark.parametrize(("name", "words"), REFUSED.items())
def test_what_cannot_work_raises_on_every_rank(name, words):
    def work(strategy):
        with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
            run_loop(strategy, name, shard_weights=True)
        td.reset()

    pool.run(work, device="cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_one_device_takes_the_same_arguments(device):
    with (strategy := td.get_strategy("one_device", device=device)).building():
        pass
    assert_same(run_loop(strategy, "units_by_class", shard_weights=4), oracle("units_by_class"), TOLERANCE)


def test_each_rank_holds_its_share_and_the_model_is_still_itself():
    def work(strategy):
        model = Tower()
        model.note, model.head.weight.tag, keys = "kept", "kept", list(model.state_dict())
        model.blocks[1].up.weight = model.blocks[0].up.weight
        model, optimizer = strategy.prepare(model, loops.adamw(model), shard_weights=True)
        strategy.backward(model(torch.randn(4, 6)).sum())
        optimizer.step()
        assert isinstance(model, Tower) and model.note == model.head.weight.tag == "kept"
        assert model.blocks[1].up.weight is model.blocks[0].up.weight
        assert list(strategy.state_dict(model)) == keys
        weight = model.blocks[2].up.weight
        return [
            each.shape
            for each in (weight.to_local(), weight.grad.to_local(), optimizer.state[weight]["exp_avg"])
        ]

    assert pool.run(work, device="cpu") == [[(5, 6)] * 3] * 2


def test_weights_that_are_drawn_after_prepare_differ_between_shards():
    def work(strategy):
        model = strategy.prepare(nn.Linear(4, 4), shard_weights=True)
        torch.manual_seed(0)
        nn.init.xavier_uniform_(model.weight)
        return strategy.state_dict(model)["weight"]

    results = pool.run(work, device="cpu")
    torch.manual_seed(0)
    assert_same(results, [nn.init.xavier_uniform_(torch.empty(4, 4))] * 2, 0)


SETUPS = [pytest.param({"device": "cpu"}, id="cpu"), pytest.param(NCCL, id="nccl", marks=gpus(2))]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("setup", SETUPS)
def test_a_precision_gives_what_it_gives_without_sharding(setup, precision):
    def train(strategy, prepare):
        loops.train(strategy, prepare, loops.loader(16), Tower(), precision=precision)

    def work(strategy):
        return [
            loops.run_loop(strategy, train, False, torch.float32, {"shard_weights": each})
            for each in (False, True)
        ]

    for whole, sharded in pool.run(work, **setup):
        assert_same(sharded, whole, 1e-6)


@pytest.mark.parametrize("setup", SETUPS)
def test_an_overflow_in_one_ranks_shard_skips_the_update_on_all(setup):
    def work(strategy):
        model = nn.Linear(2, 4, bias=False)
        model, optimizer = strategy.prepare(model, loops.sgd(model), shard_weights=True, precision="fp16")
        before = strategy.state_dict(model)["weight"]
        strategy.backward(model(torch.ones(1, 2, device=strategy.device))[0, 3] * 1e9)
        optimizer.step()
        return torch.equal(strategy.state_dict(model)["weight"], before)

    assert pool.run(work, **setup) == [True, True]


@pytest.mark.parametrize("what", ["the model, before", "the model, after", "each block"])
def test_compiled(what):
    def train(strategy, prepare):
        def compiled(module):
            return module if isinstance(strategy, Plain) else torch.compile(module, backend="aot_eager")

        torch._dynamo.reset()
        model = Tower()
        for block in model.blocks if what == "each block" and not isinstance(strategy, Plain) else ():
            block.compile(backend="aot_eager")
        runner = compiled(model) if what.endswith("before") else model
        _, optimizer = strategy.prepare(runner, loops.sgd(model), shard_weights=True)
        runner = compiled(model) if what.endswith("after") else runner
        for batch in loops.epochs(strategy, loops.loader(16)):
            optimizer.zero_grad()
            strategy.backward(loops.classify(runner, batch))
            optimizer.step()
        assert isinstance(strategy, Plain) or torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return strategy.state_dict(model)

    assert_same(pool.run(run_loop, train, device="cpu"), [run_loop(Plain(), train)] * 2, TOLERANCE)
