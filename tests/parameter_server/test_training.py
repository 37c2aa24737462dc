import copy
import math
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td
from tests import pool
from tests.jobs import wait_for
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same, oracle
from torchdist.strategies.parameter_server.optimizers import describe


def wide():
    return nn.Sequential(nn.Linear(6, 400), nn.Tanh(), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 3))


def step(strategy, model, optimizer, batch=None):
    optimizer.zero_grad()
    strategy.backward(loops.classify(model, batch or loops.rows(4)))
    optimizer.step()


class Normalised(torch.optim.Optimizer):
    """Needs every gradient at once, and keeps counts in an attribute and in its groups."""

    def __init__(self, parameters, rate):
        super().__init__(parameters, {"lr": rate, "calls": 0})
        self.decay = 1.0

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["calls"], self.decay = group["calls"] + 1, self.decay * 0.9
        self.state["steps"] = self.state.get("steps", 0) + 1
        norm = (
            self.state["steps"] * torch.cat([parameter.grad.view(-1) for parameter in group["params"]]).norm()
        )
        for parameter in group["params"]:
            parameter -= group["lr"] * self.decay / math.sqrt(group["calls"]) * parameter.grad / norm


class Scheduled(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.rule = lambda rate: rate * 0.9

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["lr"] = self.rule(group["lr"])
        for parameter in group["params"]:
            parameter -= group["lr"] * parameter.grad


OPTIMIZERS = {
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "muon": lambda model: torch.optim.Muon([model[2].weight, model[4].weight], 0.01),
    "users": lambda model: Normalised(model.parameters(), 0.1),
    "cut": lambda model: torch.optim.Adam(model.parameters()),
}


def train_wide(strategy, make_optimizer):
    torch.set_default_dtype(torch.float64)
    try:
        torch.manual_seed(0)
        model = wide()
        model, optimizer = strategy.prepare(model, make_optimizer(model))
        seen = []
        optimizer.register_step_post_hook(lambda *_: seen.append(model[4].weight.sum().item()))
        for number, batch in enumerate(strategy.distribute(loops.loader())):
            if number == 2:
                optimizer.state.clear()
                optimizer.decay = 0.5
            if number == 4:
                optimizer.load_state_dict(strategy.state_dict(optimizer))
            step(strategy, model, optimizer, batch)
            model[4].weight.data.clamp_(-0.04, 0.04)  # which leaves the version counter alone
        state = [strategy.state_dict(model), strategy.state_dict(optimizer), seen]
        return loops._plain_values(state), getattr(strategy, "placement", None)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_get_the_tensors_that_they_need(tasks, name):
    ranks = 1 if name == "muon" else 2  # it rounds the summed gradient to bfloat16
    state, placement = tasks(train_wide, OPTIMIZERS[name], ranks=ranks, servers=2).results()[0]
    assert_same(state, train_wide(Plain(), OPTIMIZERS[name])[0], TOLERANCE)
    assert len(placement) == 6 and len(placement["2.weight"]) == (2 if name == "cut" else 1)
    assert len({server for servers in placement.values() for server in servers}) == (
        1 if name == "users" else 2
    )


def test_an_optimizer_that_cannot_be_sent_runs_on_synchronous_workers(tasks):
    def make(model):
        return Scheduled(model.parameters())

    outcome = tasks(train_wide, make).outcome(0)
    assert "its rule is a function" in outcome["warnings"][0]
    assert_same(outcome["result"][0], train_wide(Plain(), make)[0], TOLERANCE)
    assert "cannot run on the parameter servers" in str(tasks(train_wide, make, consistency="async").error(0))


def test_what_cannot_work_raises(tasks):
    def work(strategy):
        class TooLate(torch.optim.SGD):
            pass

        TooLate.__module__ = "late"
        model = loops.mlp()
        model, optimizer = strategy.prepare(model, loops.sgd(model))
        strategy.backward(loops.classify(model, loops.rows(4)))
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(torch.ones(()))
        for wrong in (
            lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
            lambda: nn.utils.clip_grad_value_(model.parameters(), 1),
            lambda: model[0].weight.grad.data.norm(),
            lambda: scaler.unscale_(optimizer),
        ):
            with pytest.raises(RuntimeError, match=r"strategy\.clip_grad_norm_"):
                wrong()
        assert copy.deepcopy(model)[0].weight.grad is None
        strategy.clip_grad_norm_(model.parameters(), math.inf)
        nn.utils.clip_grad_value_(model.parameters(), 1)
        with pytest.raises(RuntimeError, match=r"strategy\.state_dict"):
            optimizer.state_dict()
        optimizer.param_groups[0]["lr"] += strategy.rank
        with pytest.raises(td.CollectiveMismatchError, match="drifted"):
            optimizer.step()
        optimizer.param_groups[0]["params"].pop()
        with pytest.raises(RuntimeError, match="add_param_group"):
            optimizer.step()
        steps = strategy.global_step
        with pytest.raises(RuntimeError, match="update no variable"):
            strategy.update(steps, lambda value: steps.assign_add(1))
        with pytest.raises(RuntimeError, match="forked process"):
            list(
                DataLoader(
                    [0], num_workers=1, collate_fn=lambda _: steps.read(), multiprocessing_context="fork"
                )
            )
        table = td.ShardedEmbedding(5, 2)
        for wrong in (table.state_dict, lambda: copy.deepcopy(table)):
            with pytest.raises(RuntimeError, match=r"strategy\.state_dict"):
                wrong()
        nn.init.normal_(table.weight)
        with pytest.raises(RuntimeError, match="initializer="):
            table(torch.tensor([0]))
        if strategy.is_chief:
            with pytest.raises(ValueError, match="before that call"), strategy.local():
                strategy._parts.replicator.servers.declare(
                    "late", "", "make_optimizer", {0: late(TooLate(model.parameters()))}
                )

    def late(optimizer):
        return {"key": "late", "description": describe(optimizer), "groups": [], "state": {}}

    tasks(work).results()


def test_converting_a_model_that_holds_gradients(tasks):
    name = "converted_there_and_back"
    assert_same(tasks(loops.run_loop, name, False).results()[0], oracle(name), 1e-7)


def test_fp16_skips_an_overflow_together(tasks):
    def work(strategy):
        model = loops.mlp()
        model, optimizer = strategy.prepare(model, loops.sgd(model), precision="fp16")
        changed = []
        for number in range(4):
            before = model[0].weight.clone()
            optimizer.zero_grad()
            loss = loops.classify(model, loops.rows(4)) / 100
            strategy.backward(loss * (math.inf if (number, strategy.rank) == (1, 1) else 1))
            optimizer.step()
            changed.append(not torch.equal(before, model[0].weight))
        return changed, strategy.global_step.read().item()

    assert tasks(work).results() == [([True, False, True, True], 3)] * 2


def test_a_table_is_the_same_on_servers_and_only_its_used_rows_travel(tasks):
    def make():
        torch.manual_seed(0)
        return [
            td.ShardedEmbedding(1001, 4, padding_idx=3),
            td.ShardedEmbedding(7, 2, initializer=nn.init.ones_, padding_idx=0),
        ]

    def work(strategy):
        tables, sizes = make(), []
        local = td.ShardedEmbedding(9, 2, mode="localized:1")
        whole = [table.full_weight() for table in tables]
        strategy.prepare(nn.ModuleDict({"spread": tables[0], "local": local}))
        call_each = strategy._parts.replicator.servers.call_each
        strategy._parts.replicator.servers.call_each = lambda *args: (
            sizes.append(found := call_each(*args)) or found
        )
        tables[0](torch.tensor([4, 7, 7, 9, 4]))
        strategy._parts.replicator.servers.call_each = call_each
        return whole, {server: len(rows[0]) for server, rows in sizes[0].items()}, strategy.placement

    whole, sizes, placement = tasks(work, ranks=1, servers=2).results()[0]
    assert_same(whole, [table.full_weight() for table in make()], 0)
    assert sizes == {0: 1, 1: 2}
    assert placement == {
        "spread.weight": ["/job:ps/task:0", "/job:ps/task:1"],
        "local.weight": ["/job:ps/task:1"],
    }


# Asynchronous training


@pytest.mark.parametrize("consistency", ["async", 2])
def test_digits(tasks, consistency):
    from sklearn.datasets import load_digits  # here, or it would cost each task of this file seconds

    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    held_out = torch.arange(len(x)) % 5 == 0

    def work(strategy):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters(), 0.003))
        loader = strategy.distribute(DataLoader(TensorDataset(x[~held_out], y[~held_out]), 96, shuffle=True))
        for _ in range(15):
            for batch in loader:
                step(strategy, model, optimizer, batch)
        strategy.barrier()
        model.load_state_dict(strategy.state_dict(model))
        tests = strategy.distribute(DataLoader(TensorDataset(x[held_out], y[held_out]), 100))
        right = torch.cat([strategy.gather(model(rows).argmax(1) == truth) for rows, truth in tests])
        return len(right), right.float().mean().item(), strategy.global_step.read().item()

    for rows, accuracy, steps in tasks(work, ranks=3, servers=2, consistency=consistency).results():
        assert (rows, steps) == (360, 15 * 15 * 3) and accuracy >= 0.95


@pytest.mark.parametrize("kind", ["indexed", "own generator", "stream", "sharded"])
def test_asynchronous_workers_share_out_each_row_once(tasks, kind):
    def work(strategy):
        torch.manual_seed(strategy.rank)
        model = nn.Linear(1, 1)
        model, optimizer = strategy.prepare(model, loops.sgd(model))
        source = {
            "indexed": lambda: DataLoader(range(13), 4, shuffle=True),
            "own generator": lambda: DataLoader(
                range(13), 4, True, generator=torch.Generator().manual_seed(strategy.rank)
            ),
            "stream": lambda: Shuffled(),
            "sharded": lambda: torch.arange(strategy.rank, 13, 3).split(2),
        }[kind]()
        loader, passes = strategy.distribute(source, sharded=kind == "sharded"), []
        for _ in range(2):
            passes.append([])
            for rows in loader:
                torch.rand(strategy.rank)
                passes[-1] += rows[: loader.local_rows].tolist()
                strategy.backward(model(rows[:, None] / 100).mean())
                optimizer.step()
        strategy.barrier()
        return passes, strategy.global_step.read().item()

    class Shuffled:
        def __iter__(self):
            return iter(torch.randperm(13).split(4))

    passes, steps = zip(*tasks(work, ranks=3, consistency="async").results(), strict=True)
    for by_worker in zip(*passes, strict=True):
        assert sorted(row for rows in by_worker for row in rows) == list(range(13))
    assert (passes[0][0] == passes[0][1]) == (kind == "sharded")
    assert steps[0] == 2 * (7 if kind == "sharded" else 10)  # a stand-in row makes no update


@pytest.mark.parametrize("bound", [0, 3])
def test_the_staleness_bound_is_kept_and_reached(tasks, bound):
    def work(strategy):
        model = loops.mlp()
        model, optimizer = strategy.prepare(model, loops.sgd(model))
        leads = []
        for done in range(1, 11):
            if strategy.rank == 1:  # goes only when the other can go no further
                ahead = min(done - 1 + max(bound, 1), 10)
                wait_for(lambda: strategy.global_step.read() >= done - 1 + ahead)  # noqa: B023
                time.sleep(0.02)
                leads.append(strategy.global_step.read().item() - 2 * (done - 1))
            step(strategy, model, optimizer)
        return leads

    assert max(tasks(work, consistency=bound).results()[1]) == max(bound, 1)


def test_a_slow_worker_holds_nobody_up_and_a_finished_one_fails_only_calls_that_need_all(tasks, tmp_path):
    def work(strategy):
        model = loops.mlp(nn.BatchNorm1d(9))
        model, optimizer = strategy.prepare(model, loops.sgd(model))
        if strategy.is_chief:
            for _ in range(20):
                step(strategy, model, optimizer)
            return copy.deepcopy(strategy.state_dict(model))
        wait_for(lambda: strategy.global_step.read() == 20)
        with pytest.raises(td.PeerLostError, match="rank 0, which has finished") as caught:
            strategy.barrier()
        assert caught.value.ranks == [0]
        state = copy.deepcopy(strategy.state_dict(model))
        step(strategy, model, optimizer)
        return state

    chiefs, others = tasks(work, consistency="async", launcher="hand").results()
    assert_same(others, chiefs, 0)
    assert chiefs["1.num_batches_tracked"] == 20


def test_asynchronous_workers_can_work_together(tasks):
    def work(strategy):
        rank, group = strategy.rank, strategy.group
        large = torch.arange(100_000.0)
        assert torch.equal(
            strategy.gather(large[: 50_000 * rank + 1]), torch.cat([large[:1], large[:50_001]])
        )
        assert torch.equal(group.all_reduce(large), 2 * large)
        assert [
            part.tolist() for part in group.all_to_all([torch.tensor([rank]), torch.tensor([rank + 2])])
        ] == [[2 * rank], [2 * rank + 1]]
        assert (strategy.broadcast({"a": rank}), strategy.reduce(rank, "max")) == ({"a": 0}, 1)
        with strategy.chief_first(local=True):
            pass
        with pytest.raises(td.CollectiveMismatchError, match="same order"):
            strategy.barrier() if rank else strategy.reduce(1)
        with pytest.raises(RuntimeError, match="local"), strategy.local():
            strategy.barrier()
        model = loops.mlp()
        strategy.prepare(model)
        with pytest.raises(ValueError, match=r"strategy\.prepare"):
            loops.sgd(model).step()
        if rank == 0:
            with pytest.raises(td.CollectiveTimeoutError, match="rank 1"):
                group.barrier(timeout=0.2)
            strategy.global_step.assign(1)
        wait_for(strategy.global_step.read)

    tasks(work, consistency="async").results()


def test_a_worker_never_gets_weights_that_are_half_updated(tasks):
    def work(strategy):
        model = nn.Linear(2000, 2000, bias=False)
        nn.init.zeros_(model.weight)
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
        strategy.backward(-model.weight.sum())
        for _ in range(12):
            optimizer.step()
            assert model.weight.min() == model.weight.max()

    tasks(work, ranks=3, consistency="async").results()


# Checkpoints


def resumable(strategy, folder, stop, **options):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model = nn.ModuleDict({"table": td.ShardedEmbedding(11, 6), "dense": wide()})
    model, optimizer = strategy.prepare(model, td.optim.Adam(model.parameters()), **options)
    loader, seen = strategy.distribute(loops.loader(shuffle=True)), td.Variable(0)
    checkpointer = td.Checkpointer(folder, model=model, optimizer=optimizer, loader=loader, seen=seen)
    checkpointer.restore()
    for _ in loader.epochs(2):
        for x, y in loader:
            step(
                strategy, model["dense"], optimizer, (x + model["table"]((x[:, 0].abs() * 7).long() % 11), y)
            )
            seen.assign_add(loader.local_rows)
            checkpointer.step()
            if checkpointer.steps == stop:
                return checkpointer.save()
    strategy.barrier()
    states = [
        strategy.state_dict(model),
        strategy.state_dict(optimizer),
        seen.read(),
        strategy.global_step.read(),
    ]
    return loops._plain_values(states)


def test_checkpoints_move_to_and_from_servers(tasks, tmp_path):
    expected = tasks(resumable, tmp_path / "calm", None, servers=2).results()[0]
    tasks(resumable, tmp_path / "same", 4, servers=2).results()
    assert_same(tasks(resumable, tmp_path / "same", None, servers=2).results()[0], expected, 0)
    pool.run(lambda strategy: resumable(strategy, tmp_path / "moved", 2, shard_update=True))
    tasks(resumable, tmp_path / "moved", 5, ranks=3, servers=2).results()
    tasks(resumable, tmp_path / "moved", 8, ranks=1, servers=3, consistency="async").results()
    assert_same(pool.run(resumable, tmp_path / "moved", None)[0], expected, TOLERANCE)


def test_a_restarted_chief_does_not_take_the_servers_back_to_its_checkpoint(tasks, tmp_path):
    def work(strategy):
        model = loops.mlp()
        model, optimizer = strategy.prepare(model, loops.sgd(model))
        checkpointer = td.Checkpointer(tmp_path / "run", model=model, optimizer=optimizer)
        if checkpointer.restore() and strategy.is_chief:
            (tmp_path / "back").touch()
            return strategy.global_step.read().item(), F.mse_loss(
                model[0].weight, torch.load(tmp_path / "latest")
            ).item()
        if strategy.is_chief:
            checkpointer.save()
            checkpointer.wait()
            step(strategy, model, optimizer)
            torch.save(model[0].weight, tmp_path / "latest")
            (tmp_path / "ready").touch()
        wait_for((tmp_path / "back").exists)

    job = tasks(work, consistency="async")
    wait_for((tmp_path / "ready").exists)
    job.kill(0)
    job.start(0)
    assert job.results()[0] == (1, 0)
