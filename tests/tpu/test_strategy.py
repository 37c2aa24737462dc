import contextlib
import os
import signal

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_xla.core.xla_model import wait_device_ops
from torch_xla.debug import metrics

import torchdist as td
from tests import snippets
from tests.jobs import finish
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import assert_same
from tests.tpu.test_same_answer import FLOAT32_TOLERANCE
from torchdist import memory

DEVICES = 4


def compilations():
    return metrics.counter_value("UncachedCompile") or 0


def executions():
    wait_device_ops()
    return (metrics.metric_data("ExecuteReplicatedTime") or [0])[0]


def shard_shapes(tensor):
    wait_device_ops()
    return [tuple(data.shape) for data, _ in torch_xla._XLAC._get_local_shards([tensor])[0]]


def train(strategy, model, optimizer, loader, after=lambda: None):
    for batch in loader:
        optimizer.zero_grad()
        strategy.backward(loops.classify(model, batch))
        optimizer.step()
        after()


def test_a_process_drives_every_device(strategy):
    assert (strategy.name, strategy.world_size, strategy.num_replicas, strategy.device.type) == (
        "tpu",
        1,
        DEVICES,
        "xla",
    )
    batches = strategy.distribute(DataLoader([{"x": torch.ones(2, 3), "y": 1, "name": "a"}] * 14, 8))
    whole, ragged = batches
    assert shard_shapes(whole["x"]) == [(2, 2, 3)] * DEVICES and shard_shapes(whole["y"]) == [(2,)] * DEVICES
    assert shard_shapes(ragged["x"]) == [(3, 2, 3)] * DEVICES and batches.local_rows == 6
    assert strategy.gather(ragged["name"]) == ["a"] * 6 and strategy.gather(ragged["y"].sum()).tolist() == [6]
    assert strategy.reduce(ragged["y"].sum(), "sum").item() == 6 and strategy.reduce(2.5) == 2.5
    assert strategy.broadcast(ragged["y"]).device == strategy.device


@pytest.mark.parametrize("rows", [5, 6])
def test_an_embedding_on_rows_that_do_not_divide(strategy, rows):
    model = strategy.prepare(nn.Embedding(7, 2))
    for ids in strategy.distribute([torch.arange(rows)]):
        strategy.backward(model(ids).sum())
    assert model.weight.grad[:, 0].tolist() == [1] * rows + [0] * (7 - rows)


def test_variables(strategy):
    total, local = td.Variable(10), td.Variable(0.0, synchronization="on_read")
    assert total.assign_add(1).item() == 11 and strategy.update(total, torch.mul, 2).item() == 22
    assert (
        local.assign_add(0.5).item() == local.read().item() == 0.5 and total.read().device == strategy.device
    )
    with strategy.scope():
        assert td.utils.call_replica_local_fn(td.in_cross_replica_context)


OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.01),
    "sgd": loops.sgd,
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), lr_decay=0.1),
    "nadam": lambda model: torch.optim.NAdam(model.parameters()),
    "td.adam": lambda model: td.optim.Adam(model.parameters()),
}


class WithTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = td.ShardedEmbedding(11, 6)
        self.dense = loops.mlp(nn.BatchNorm1d(9, momentum=None), nn.Dropout(0.1))

    def forward(self, x):
        return self.dense(x + self.table((x[:, 0].abs() * 7).long() % 11))


@pytest.mark.parametrize("shard_update", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_nothing_recompiles_after_warming_up(strategy, name, shard_update):
    model = WithTable() if name == "td.adam" else loops.mlp(nn.BatchNorm1d(9), nn.Dropout(0.1))
    model, optimizer = strategy.prepare(model, OPTIMIZERS[name](model), shard_update=shard_update)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, total_steps=40, pct_start=0.25, cycle_momentum=name != "adagrad"
    )

    def after():
        scheduler.step()
        strategy.global_step.read().item()

    train(strategy, model, optimizer, strategy.distribute(loops.loader(32)), after)
    before = compilations()
    train(strategy, model, optimizer, strategy.distribute(loops.loader(96)), after)
    assert compilations() == before
    if name != "td.adam":  # whose ids are read back, by a program of its own
        for _ in range(2):
            train(strategy, model, optimizer, strategy.distribute(loops.loader(43)), after)
        assert compilations() <= before + 1


def test_bags_of_any_size_share_a_program_and_ids_are_checked(strategy):
    model = nn.ModuleList([td.ShardedEmbeddingBag(13, 3, mode="localized:3"), td.ShardedEmbedding(5, 3)])
    model, optimizer = strategy.prepare(model, td.optim.RowwiseAdagrad(model.parameters()))
    batches = [(torch.randint(13, (9 + n,)), torch.arange(8), torch.randint(5, (8,))) for n in range(8)]
    counts = []
    for ids, offsets, others in strategy.distribute(batches):
        optimizer.zero_grad()
        strategy.backward((model[0](ids, offsets) * model[1](others)).sum())
        optimizer.step()
        counts.append((compilations(), executions()))
    assert [(a - counts[3][0], b - counts[3][1]) for a, b in counts[4:]] == [(0, 1), (0, 2), (0, 3), (0, 4)]
    model.load_state_dict(strategy.state_dict(model))
    torch_xla.sync()
    assert shard_shapes(model[0].weight) == [(4, 3)] * DEVICES and model[0].full_weight().shape == (13, 3)
    assert shard_shapes(optimizer.state[model[0].weight]["sum"]) == [(4,)] * DEVICES
    for wrong in (others + 5, others.add_(5)):
        with pytest.raises(IndexError, match="out of range"):
            model[1](wrong)


def test_shard_weights_cuts_the_weights_and_their_state_through_a_checkpoint(strategy, tmp_path):
    with strategy.building():
        model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 7), nn.Linear(7, 3))
    model, optimizer = strategy.prepare(model, loops.adamw(model), shard_weights=True)
    checkpointer = td.Checkpointer(tmp_path, model=model, optimizer=optimizer)
    expected = [[shape] * DEVICES for shape in [(2, 6), (2,), (7, 2), (7,), (3, 7), (3,)]]
    for _ in range(2):
        train(strategy, model, optimizer, strategy.distribute(loops.loader(16)))
        assert list(map(shard_shapes, model.parameters())) == expected
        assert [shard_shapes(optimizer.state[each]["exp_avg"]) for each in model.parameters()] == expected
        checkpointer.save()
        assert checkpointer.restore()
        assert torch.equal(td.load_weights(tmp_path)["1.weight"], model[1].weight.cpu())


def test_shard_update_cuts_the_state_and_reads_nothing_back(strategy):
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 7), nn.Linear(7, 3))
    model, optimizer = strategy.prepare(model, loops.adamw(model), shard_update=True)
    for _ in range(2):
        reads = metrics.metric_data("TransferFromDeviceTime")
        train(strategy, model, optimizer, strategy.distribute(loops.loader(80)))
        assert (metrics.metric_data("TransferFromDeviceTime") or [0])[0] == (reads or [0])[0]
        for key in ("exp_avg", "exp_avg_sq"):
            shapes = [shard_shapes(optimizer.state[parameter][key]) for parameter in model.parameters()]
            assert shapes == [[shape] * DEVICES for shape in [(2, 6), (2,), (7, 2), (2,), (3, 2), (1,)]]
        assert all(shard_shapes(each) == [tuple(each.shape)] * DEVICES for each in model.parameters())
        optimizer.load_state_dict(strategy.state_dict(optimizer))
    assert optimizer.state_dict()["state"][4]["exp_avg"].shape == (3, 7)


@pytest.mark.parametrize("distributed", [True, False])
def test_evaluation_does_not_grow_a_graph(strategy, distributed):
    model, total, sizes = strategy.prepare(loops.mlp()), 0, []
    with torch.no_grad():
        for x, y in strategy.distribute(loops.loader(96)) if distributed else loops.loader(96):
            total = total + (model(x.to(strategy.device)).argmax(1) == y.to(strategy.device)).sum()
            sizes.append(len(torch_xla._XLAC._get_xla_tensors_text([total]).splitlines()))
    assert len(set(sizes[2:])) == 1


def test_running_out_of_memory_unloads_and_repeats_once_where_that_is_safe(strategy):
    cache, calls = memory.evictable(list, name="cache"), []
    model = strategy.prepare(nn.Linear(1, 1))

    def step(trains, hopeless):
        calls.append(cache.loaded)
        if trains:
            strategy.backward(model.bias.sum())
        rows = 1 << 22 if cache.loaded or hopeless else 2
        x = torch.rand(rows, device=strategy.device)
        return (x[:, None] * x).sort(0).values[1, 1].item()

    for trains, hopeless, expected in (
        (False, False, [True, False]),
        (False, True, [True, False]),
        (True, False, [True]),
    ):
        with cache:
            calls.clear()
        fails = trains or hopeless
        with pytest.raises(memory.ResourceExhaustedError) if fails else contextlib.nullcontext():
            strategy.run(step, trains, hopeless)
        assert calls == expected


def test_bf16(strategy):
    torch.manual_seed(0)
    model, seen = loops.mlp(), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    with pytest.raises(ValueError, match="bf16"):
        strategy.prepare(model, precision="fp16")
    before = loops.classify(model, loops.rows(40)).item()
    model, optimizer = strategy.prepare(model, loops.adamw(model), precision="bf16")
    train(strategy, model, optimizer, strategy.distribute([loops.rows(40)] * 30))
    assert seen[-1] == torch.bfloat16 and model[0].weight.dtype == torch.float32
    assert loops.classify(model, [each.to(strategy.device) for each in loops.rows(40)]).item() < 0.8 * before


def test_sparse_adam_is_refused(strategy):
    model = nn.Embedding(3, 2, sparse=True)
    with pytest.raises(ValueError, match=r"td\.optim\.Adam"):
        strategy.prepare(model, torch.optim.SparseAdam(model.parameters()))


@pytest.mark.parametrize("cause", ["shapes keep changing", "Python number"])
def test_a_loop_that_keeps_compiling_is_told_once(strategy, cause):
    model = nn.Linear(1, 1)
    model, optimizer = strategy.prepare(model, loops.sgd(model))
    with pytest.warns(td.TorchdistWarning, match=cause) as caught:
        for number, x in enumerate(
            strategy.distribute(torch.ones(4 + n * ("shapes" in cause), 1) for n in range(16))
        ):
            strategy.backward(model(x).roll(number * ("number" in cause)).sum())
            optimizer.step()
    assert len(caught) == 1


def resumable(strategy, folder, stop, dropout):
    torch.manual_seed(0)
    model = WithTable()
    model.dense[2].p = dropout
    model, optimizer = strategy.prepare(model, td.optim.Adam(model.parameters()), shard_update=True)
    loader = strategy.distribute(loops.loader(24, shuffle=True))
    steps = td.Variable(0, aggregation="only_first")
    checkpointer = td.Checkpointer(folder, model=model, optimizer=optimizer, loader=loader, steps=steps)
    checkpointer.restore()

    def after():
        steps.assign_add(1)
        if checkpointer.steps + 1 == stop:
            os.kill(os.getpid(), signal.SIGTERM)
        checkpointer.step()

    with checkpointer.watch():
        for _ in loader.epochs(3):
            train(strategy, model, optimizer, loader, after)
    return loops._plain_values(
        [
            strategy.state_dict(model),
            strategy.state_dict(optimizer),
            steps.read(),
            strategy.global_step.read(),
        ]
    )


def attempt(folder, stop, dropout):
    with td.get_strategy() as strategy:
        return resumable(strategy, folder, stop, dropout)


def test_a_preempted_run_resumes_bit_for_bit(tmp_path):
    expected = attempt(tmp_path / "calm", None, 0.3)
    with pytest.raises(SystemExit, match="75"):
        attempt(tmp_path / "stopped", 4, 0.3)
    assert_same(attempt(tmp_path / "stopped", None, 0.3), expected, 0)


def test_checkpoints_move_to_and_from_mirrored(tmp_path):
    expected = attempt(tmp_path / "calm", None, 0)
    with pytest.raises(SystemExit, match="75"):
        attempt(tmp_path / "moved", 2, 0)
    with pytest.raises(SystemExit, match="75"):
        td.launch(resumable, tmp_path / "moved", 5, 0)
    assert_same(attempt(tmp_path / "moved", None, 0), expected, FLOAT32_TOLERANCE)


def test_a_backward_pass_on_the_cpu_may_come_first_and_a_name_needs_a_tpu(jobs):
    script = """
    torch.ones(1, requires_grad=True).sum().backward()
    del os.environ["PJRT_DEVICE"]
    try:
        td.get_strategy(tpu="my-pod")
    except ValueError as error:
        print(error)
    strategy = td.get_strategy()
    model = strategy.prepare(torch.nn.Linear(1, 1))
    strategy.backward(model(torch.ones(3, 1, device=strategy.device)).sum())
    print("gradient", model.bias.grad.item())
    """
    output = finish(jobs.start(jobs.script(script)))
    assert "gcloud compute tpus" in output and "gradient 3.0" in output


def test_processes_that_xla_has_not_joined_are_refused(monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost,localhost")
    monkeypatch.setenv("TPU_WORKER_ID", "0")
    with pytest.raises(ValueError, match="2 processes, but XLA has joined 1"):
        td.get_strategy()


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_repeats_the_same_dropout(strategy, reentrant):
    x = torch.ones(64, device=strategy.device, requires_grad=True)
    strategy.backward((y := checkpoint(F.dropout, x, use_reentrant=reentrant)).sum())
    assert torch.equal(x.grad.cpu(), y.cpu()) and 0 < y.sum().item() < 128


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_recurrent_layers_weight_norm_and_hooks_survive_prepare(strategy):
    def run(strategy):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.LSTM(2, 3), nn.GRU(3, 3), nn.utils.weight_norm(nn.Linear(3, 1))])
        model[2].bias.register_hook(torch.zeros_like)
        _, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for x in strategy.distribute([torch.randn(4, 2, 2)] * 2):
            strategy.backward(model[2](model[1](model[0](x)[0])[0]).mean())
            optimizer.step()
        return loops._plain_values(strategy.state_dict(model))

    assert_same(run(strategy), run(Plain()), FLOAT32_TOLERANCE)


def test_a_plain_embeddings_ids_and_a_tied_table_are_refused(strategy):
    model = nn.Sequential(td.ShardedEmbedding(11, 4), nn.Linear(4, 11))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="shares the weight"):
        strategy.prepare(model)
    with pytest.raises(IndexError, match="99"):
        strategy.prepare(nn.Embedding(10, 2))(next(iter(strategy.distribute([torch.tensor([99])]))))


def test_the_recipe_runs_the_tutorial(jobs):
    *variables, _, script = snippets.of("docs/recipes/tpu-pod.md", "sh")[0].split()
    jobs.script(snippets.tutorial().replace("epochs(20)", "epochs(3)") + "print(strategy.name)")
    *_, last_epoch, name = finish(
        jobs.start(script, **dict(each.split("=") for each in variables))
    ).splitlines()
    assert name == "tpu" and float(last_epoch.split()[-1]) > 0.9


def test_a_graph_break_does_not_freeze_an_input(strategy):
    uncompiled = torch.compiler.disable(lambda tensor: tensor)
    compiled = torch.compile(lambda ids: uncompiled(ids % 5) + ids % 3, backend="openxla")
    batches = torch.arange(12).split(4)
    for ids, plain in zip(strategy.distribute(batches), batches, strict=True):
        assert strategy.gather(compiled(ids)).tolist() == (plain % 5 + plain % 3).tolist()
