import contextlib
import copy
import gc
import random

import numpy as np
import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.memory import device
from tests.memory.device import MIB
from tests.memory.test_compaction import UNIT, seven_buffers
from tests.memory.traces import empty
from tests.strategies import loops
from tests.strategies.plain import Plain
from torchdist import memory
from torchdist.memory import steps

injects = pytest.mark.skipif(
    not device.is_stand_in(), reason="only the stand-in can fail a chosen allocation"
)


def trained(strategy, run, doomed, with_table=False):
    """Three steps, the last of which accumulates on the one before, and fails at that allocation."""
    gc.collect()  # earlier models would add copies of their buffers
    getattr(strategy, "_replicas_in_run", steps._alone).crowded_steps = 0
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    model = copy.deepcopy(loops.mlp(nn.BatchNorm1d(9), nn.Dropout(0.3)))
    table = td.ShardedEmbedding(3, 6) if with_table else nn.Embedding(3, 6)
    whole = nn.ModuleList([model, table])
    _, optimizer = strategy.prepare(whole, (td.optim if with_table else torch.optim).Adam(whole.parameters()))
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


@injects
def test_a_failure_at_every_allocation(gpu, computer):
    torch.set_printoptions(precision=12)
    gpu(100)
    expected, before_update, in_update = trained(Plain(), memory.run, None)
    assert trained(Plain(), lambda fn, *args: fn(*args), None)[0] == expected
    with pytest.raises(torch.OutOfMemoryError):
        trained(Plain(), lambda fn, *args: fn(*args), 5)
    refused = 0
    for doomed in range(before_update + in_update):
        try:
            assert trained(Plain(), memory.run, doomed)[0] == expected, doomed
        except memory.ResourceExhaustedError as error:
            assert doomed >= before_update and "begun its update" in str(error)
            refused += 1
    assert before_update > 80 and refused < in_update


@injects
@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_replicas_repeat_together(transport):
    def work(strategy):
        torch.set_printoptions(precision=12)
        gc.freeze()
        with device.computing():
            expected, before_update, _ = trained(strategy, strategy.run, None, True)
            count = strategy.reduce(before_update, "min")
            for doomed in range(0, count, 13):
                mine = doomed if doomed % 3 == 2 or doomed % 3 == strategy.rank else 10**9
                assert trained(strategy, strategy.run, mine, True)[0] == expected, doomed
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
        td.get_strategy(defrag=defrag).run(empty, 4 * UNIT * MIB)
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
