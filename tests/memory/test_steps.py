import contextlib
import copy
import gc
import random
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchdist as td
from tests import pool
from tests.gpu import standin
from tests.gpu.marks import gpus
from tests.memory import device
from tests.memory.device import MIB
from tests.memory.test_compaction import UNIT, seven_buffers
from tests.memory.traces import empty, holds_batch
from tests.strategies import loops
from tests.strategies.plain import Plain
from torchdist import memory
from torchdist.memory import steps

pytestmark = gpus(1)

injects = pytest.mark.skipif(not standin.is_active(), reason="only the stand-in can fail a chosen allocation")


def trained(strategy, run, doomed, with_table=False, **keywords):
    """Three steps, the last of which accumulates on the one before, and fails at that allocation."""
    gc.collect()  # earlier models would add copies of their buffers
    (strategy._step._retrying if isinstance(strategy, td.Strategy) else steps.ALONE).crowded_steps = 0
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    model = copy.deepcopy(loops.mlp(nn.BatchNorm1d(9), nn.Dropout(0.3)))
    table = td.ShardedEmbedding(3, 6) if with_table else nn.Embedding(3, 6)
    whole = nn.ModuleList([model, table])
    optimizer = (td.optim if with_table else torch.optim).Adam(whole.parameters())
    strategy.prepare(whole, optimizer, **keywords)
    (x, y), losses = loops.rows(8, seed=strategy.rank), td.Variable(0.0)
    reached = []

    def step(updates):
        for half in (slice(4), slice(4, 8)):
            with strategy.no_sync() if half.stop == 4 or not updates else contextlib.nullcontext():
                noise = np.random.rand() + random.random()
                strategy.backward(loss := loops.classify(model, (x[half] + noise + table(y[half]), y[half])))
            losses.assign_add(loss)
        if updates:
            reached.append(device.fail_at(-1) if doomed is None else None)
            optimizer.step()
            optimizer.zero_grad()

    run(step, True)
    run(step, False)
    device.fail_at(-1 if doomed is None else doomed)
    try:
        run(step, True)
    finally:
        in_update = device.fail_at(-1)
    state = [
        strategy.state_dict(whole),
        strategy.state_dict(optimizer)["state"],
        losses.read(),
        torch.rand(1),
    ]
    return str(loops._plain_values(state)), reached[-1], in_update


@pytest.fixture
def quick_collections():
    """Each recovery collects garbage, most of whose time would go on torch's own modules."""
    memory.run(gc.collect)
    yield
    gc.unfreeze()


@injects
def test_a_failure_at_every_allocation(gpu, computer, quick_collections):
    torch.set_printoptions(precision=12)
    gpu(100)
    expected, before_update, in_update = trained(Plain(), memory.run, None)
    assert trained(Plain(), lambda fn, *args: fn(*args), None)[0] == expected
    with pytest.raises(torch.OutOfMemoryError):
        trained(Plain(), lambda fn, *args: fn(*args), 5)
    refused = 0
    for doomed in (*range(before_update), *range(before_update, before_update + in_update, 3)):
        if not gc.get_freeze_count():
            gc.collect()
            gc.freeze()
        try:
            assert trained(Plain(), memory.run, doomed)[0] == expected, doomed
        except memory.ResourceExhaustedError as error:
            assert doomed >= before_update and "begun its update" in str(error)
            refused += 1
    assert before_update > 80 and refused < in_update // 3


@injects
@pytest.mark.parametrize(("transport", "shards"), [("shm", False), ("gloo", False), ("shm", True)])
def test_replicas_repeat_together(transport, shards):
    def work(strategy):
        torch.set_printoptions(precision=12)
        memory.run(gc.collect)
        gc.freeze()
        with device.computing():
            expected, before_update, _ = trained(
                strategy, strategy.run, None, not shards, shard_weights=shards
            )
            count = strategy.reduce(before_update, "min")
            for doomed in range(0, count, 13 + 16 * shards):
                mine = doomed if doomed % 3 == 2 or doomed % 3 == strategy.rank else 10**9
                found = trained(strategy, strategy.run, mine, not shards, shard_weights=shards)
                assert found[0] == expected, doomed
        return count

    assert min(pool.run(work, transport=transport, device="cpu")) > 80


def test_if_one_replica_cannot_repeat_all_raise():
    def work(strategy):
        model = loops.mlp()
        model, optimizer = strategy.prepare(model, loops.sgd(model))

        def step():
            strategy.backward(loops.classify(model, loops.rows(4)))
            optimizer.step()
            empty(strategy.rank << 50)

        with pytest.raises(memory.ResourceExhaustedError, match="begun its update"):
            strategy.run(step)
        return strategy.reduce(strategy.global_step.read().item(), "sum")

    assert pool.run(work, device="cpu") == [2, 2]


@pytest.mark.parametrize("defrag", [True, False])
def test_strategy_run_recovers_unless_told_not_to(gpu, defrag):
    buffers = seven_buffers(gpu)
    with contextlib.nullcontext() if defrag else pytest.raises(torch.OutOfMemoryError):
        td.get_strategy(defrag=defrag, device="cuda:0").run(empty, 4 * UNIT * MIB)
    assert all(each.is_intact() for each in buffers)


@pytest.mark.parametrize("changed", ["a parameter", "an argument", "a buffer"])
def test_a_step_that_cannot_be_undone_raises(gpu, computer, changed):
    gpu(100)
    model, argument, calls = nn.Linear(1, 1).to(computer), torch.zeros(1, device=computer), []
    model.register_buffer("queue", torch.zeros(MIB, device=computer))

    def step(argument):
        calls.append(1)
        with torch.no_grad():
            {"a parameter": model.bias, "an argument": argument, "a buffer": model.queue}[changed].add_(1)
        empty(200 * MIB)

    with pytest.raises(memory.ResourceExhaustedError, match=f"{changed}.* changed in place"):
        memory.run(step, argument)
    assert calls == [1]


def test_a_step_that_is_too_large_is_repeated_once_and_leaves_nothing(gpu):
    gpu(100)
    calls, before = [], torch.cuda.memory_allocated()

    def step():
        calls.append(1)
        return [empty(30 * MIB) for _ in range(4)]

    with pytest.raises(memory.ResourceExhaustedError, match=r"Live: 90.00 MiB"):
        memory.run(step)
    assert len(calls) == 2 and torch.cuda.memory_allocated() == before


@pytest.mark.parametrize(
    "guard", [memory.run, lambda fn: memory.auto_defrag()(fn)()], ids=["run", "auto_defrag"]
)
def test_torch_compile_still_compiles_and_only_once(guard):
    graphs, model = [], loops.mlp(nn.BatchNorm1d(9))
    torch.compiler.reset()
    compiled = torch.compile(
        model, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True
    )
    for _ in range(3):
        guard(lambda: compiled(loops.rows(4)[0]).sum().backward())
    assert len(graphs) == 1 and model[0].weight.grad is not None


def failing_once():
    calls = []

    def fail():
        calls.append(1)
        if len(calls) == 1:
            empty(1 << 50)

    return fail


def test_an_all_reduce_that_was_given_up_does_not_reach_the_restored_gradients():
    def work(strategy):
        torch.manual_seed(0)
        model = strategy.prepare(nn.Sequential(*(nn.Linear(600, 600) for _ in range(3))))
        x, results = torch.randn(4, 600), []
        for fail in (lambda: None, failing_once() if strategy.is_chief else lambda: time.sleep(0.12)):

            def step(fail=fail):
                hidden = model[0](x)
                hidden.register_hook(lambda _: fail())
                strategy.backward(model[1:](hidden).sum())

            model.zero_grad()
            for _ in range(2):
                strategy.backward(model(x).sum())
            strategy.run(step)
            results.append(torch.cat([each.grad.view(-1) for each in model.parameters()]))
        return torch.equal(*results)

    assert pool.run(work, transport="gloo", device="cpu") == [True, True]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scaler_arguments_scripted_and_parked_modules_and_gradients_by_hand_are_undone(gpu, computer):
    def train(fail):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), torch.jit.script(nn.BatchNorm1d(2))).to(
            computer
        )
        other, scaler = nn.Linear(1, 1).to(computer), torch.amp.GradScaler(computer.type)
        optimizer, handle = torch.optim.SGD(model.parameters(), 0.1), memory.parked(model)
        with torch.inference_mode():
            handle._evict()

        def step(batch):
            other.bias.grad = torch.ones_like(other.bias) + (
                0 if other.bias.grad is None else other.bias.grad
            )
            with handle:
                scaler.scale(model(batch.pop("x")).prod()).backward()
                scaler.unscale_(optimizer)
                fail()
                scaler.step(optimizer)

        memory.run(step, {"x": torch.randn(3, 2, device=computer)})
        return [each.tolist() for each in (*model.state_dict().values(), other.bias.grad)]

    gpu(100)
    assert train(failing_once()) == train(lambda: None)


@pytest.mark.parametrize("obstacle", ["iterator", "lazy module", "by hand", "changed by hand"])
def test_other_steps_that_cannot_be_undone(gpu, obstacle):
    gpu(100)
    lazy, plain = nn.LazyLinear(1), nn.Linear(1, 1)
    plain.bias.grad = torch.ones(1)

    def step(rows):
        {
            "iterator": lambda: next(rows),
            "lazy module": lambda: lazy(torch.ones(2)),
            "by hand": lambda: plain.bias.grad.add_(1),
            "changed by hand": lambda: (plain.bias.grad.add_(1), plain(torch.ones(1)).backward()),
        }[obstacle]()
        failing_once()()

    with pytest.raises(memory.ResourceExhaustedError, match=obstacle):
        memory.run(step, iter([1]) if obstacle == "iterator" else None)


def test_it_keeps_no_checkpointed_input_alive(computer):
    inputs, x = [], torch.ones(4, device=computer, requires_grad=True)

    def layer(hidden):
        inputs.append(weakref.ref(hidden))
        return hidden.sin()

    def step():
        checkpoint(layer, x * 2, use_reentrant=True).sum().backward()
        return [each() for each in inputs]

    assert memory.run(step) == [None, None]


@pytest.mark.skipif(not standin.is_active(), reason="a GPU's libraries take part of so small a device")
@pytest.mark.parametrize("rows", [33, 37])
def test_varying_lengths_fit_and_small_tensors_keep_their_room(rows):
    assert not holds_batch(rows, lambda step, tokens: step(tokens))
    assert holds_batch(rows, memory.run)
