"""Loops that one process runs, and replicas cannot run unchanged: each is right, or is told why not."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, gpus
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same

DEVICES = [pytest.param({"device": "cpu"}, id="cpu"), pytest.param(NCCL, id="nccl", marks=gpus(2))]
on_each_device = pytest.mark.parametrize("setup", DEVICES)


def warned(function, **setup):
    return pool.run_with_warnings(function, **{"device": "cpu", **setup})[1]


def train(strategy, model=None, before_step=lambda model: None, steps=12, **options):
    model = model or loops.mlp()
    model, optimizer = strategy.prepare(model, loops.sgd(model), **options)
    for x, y in strategy.distribute(loops.loader(8 * steps)):
        optimizer.zero_grad()
        strategy.backward(loops.classify(model, (x, y)))
        before_step(model)
        optimizer.step()
    return model


# Calls carry their identity


@on_each_device
@pytest.mark.parametrize("kind", ["batch norm", "loader", "lookup"])
def test_ranks_that_choose_apart_are_not_paired(setup, kind):
    def work(strategy):
        make = {"batch norm": lambda: nn.BatchNorm1d(2), "lookup": lambda: td.ShardedEmbedding(4, 2)}
        layers = [strategy.prepare(nn.Sequential(make.get(kind, nn.Identity)())) for _ in range(2)]
        loaders = [iter(strategy.distribute(DataLoader(range(8), 4))) for _ in range(2)]
        x = torch.ones(3, 2, device=strategy.device, dtype=torch.int64 if kind == "lookup" else None)
        with pytest.raises(td.CollectiveMismatchError, match=rf"{kind}.*random\.Random\(0\)"):
            next(loaders[strategy.rank]) if kind == "loader" else layers[strategy.rank](x)

    pool.run_with_warnings(work, **setup)


@pytest.mark.parametrize("backward", ["ours", "bare"])
def test_a_batch_that_one_rank_skips_is_named(backward):
    def work(strategy):
        model = strategy.prepare(nn.Linear(1, 1))
        loader = DataLoader(
            torch.ones(8, 1), 2, num_workers=1, prefetch_factor=8, multiprocessing_context="fork"
        )
        with pytest.raises(
            td.CollectiveMismatchError, match=r"on batch 4 of loader 0.* on batch 3 of loader 0"
        ):
            for number, x in enumerate(strategy.distribute(loader), start=1):
                if (number, strategy.rank) != (3, 1):
                    (strategy.backward if backward == "ours" else torch.Tensor.backward)(model(x).mean())

    pool.run(work, device="cpu")


# The audit


class Tally(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("total", torch.zeros(9), persistent)

    def forward(self, x):
        self.total += x.detach().sum(0)
        return x


def add_noise(model):
    model[-1].bias.data.add_(1e-3 * torch.randn_like(model[-1].bias))


@on_each_device
def test_the_audit_names_what_has_drifted(setup):
    def buffer(strategy):
        strategy.state_dict(train(strategy, loops.mlp(Tally())))

    def noise(strategy):
        strategy.state_dict(train(strategy, before_step=add_noise))

    for work, words in ((buffer, "buffer 1.total differs on rank 1"), (noise, "parameter 2.bias differs")):
        assert [[words in text for text in each] for each in warned(work, **setup)] == [[True]] * 2


def test_it_also_runs_at_a_save_and_blames_the_odd_rank_out(tmp_path):
    def work(strategy):
        model = train(strategy)
        model[0].weight.data[0, 0] += 1e-3 * strategy.is_chief
        td.Checkpointer(tmp_path, model=model).save()

    assert all("0.weight differs on rank 0," in each[0] for each in warned(work, replicas=3))


def test_it_can_be_turned_off_and_spares_what_is_meant_to_differ():
    pool.run(lambda strategy: train(strategy, before_step=add_noise) and None, device="cpu", audit=False)
    model = loops.mlp(Tally(persistent=False), nn.BatchNorm1d(9))
    pool.run(lambda strategy: train(strategy, model, sync_batchnorm=False) and None, device="cpu")


def test_under_servers_it_finds_a_buffer(tasks):
    outcome = tasks(lambda strategy: train(strategy, loops.mlp(Tally())) and None).outcome(0)
    assert ["buffer 1.total" in text for text in outcome["warnings"]] == [True]


# Hooks on gradients

HOOKS = {
    "a clamp that is not yet reached": (lambda gradient: gradient.clamp(-100, 100), True),
    "a clamp in place": (lambda gradient: gradient.clamp_(-0.01, 0.01), True),
    "normalising": (lambda gradient: gradient / gradient.norm(), True),
    "a mask": (lambda gradient: gradient * torch.arange(3, device=gradient.device), False),
    "looking": (lambda gradient: None, False),
}


@on_each_device
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_is_not_linear_is_warned_of(setup, name):
    hook, is_wrong = HOOKS[name]

    def work(strategy):
        model = loops.mlp()
        handle = model[-1].bias.register_hook(hook)
        strategy.state_dict(train(strategy, model, steps=3))
        assert model[-1].bias._backward_hooks[handle.id] is hook

    assert [["register_hook" in text for text in each] for each in warned(work, **setup)] == [
        [True] * is_wrong
    ] * 2


def test_a_step_inside_the_backward_pass_is_refused():
    def work(strategy):
        model = strategy.prepare(nn.Linear(2, 1))
        optimizer = torch.optim.SGD([model.weight], 0.1)
        model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        with pytest.raises(RuntimeError, match="middle of the backward pass"):
            strategy.backward(model(torch.ones(1, 2)).sum())

    pool.run(work, device="cpu")


# Padding


@pytest.mark.parametrize(
    ("side", "table", "width", "is_wrong"),
    [
        ("left", "wpe", 0, True),
        ("right", "wpe", 0, False),
        ("left", "wte", 0, False),
        ("left", "wpe", 9, False),
    ],
)
def test_padding_that_moves_positions_is_warned_of(side, table, width, is_wrong):
    def collate(rows):
        padded = nn.utils.rnn.pad_sequence([*rows, torch.ones(width)], batch_first=True, padding_side=side)
        return {"attention_mask": padded[:-1].long()}

    def work(strategy):
        model = strategy.prepare(nn.ModuleDict({table: nn.Embedding(2, 2)}))
        for batch in strategy.distribute(
            DataLoader([torch.ones(n) for n in (1, 2, 5, 6)], 4, collate_fn=collate)
        ):
            strategy.backward(model[table](batch["attention_mask"]).sum((1, 2)).mean())

    assert [["position_ids" in text for text in each] for each in warned(work)] == [[True] * is_wrong] * 2


# Evaluation


@on_each_device
def test_gather_pads(setup):
    def work(strategy):
        found = []
        for lengths in strategy.distribute(DataLoader([1, 2, 3, 4, 5], 4)):
            ids = torch.ones(len(lengths), int(lengths.max()), device=strategy.device, requires_grad=True)
            if not found:
                with pytest.raises(td.CollectiveMismatchError, match="pad=0"):
                    strategy.gather(ids)
            whole = strategy.gather({"ids": ids, "array": np.ones(ids.shape)}, pad=-1)
            whole["ids"].sum().backward()
            assert np.array_equal(whole["array"], whole["ids"].detach().cpu())
            assert ids.grad.unique().tolist() == [2 * bool(strategy.rank == 0 or not found)]
            found.append(whole["ids"].tolist())
        return found

    assert pool.run(work, **setup) == [[[[1, 1, -1, -1]] * 2 + [[1] * 4] * 2, [[1] * 5]]] * 2


@on_each_device
def test_gather_takes_a_list_of_rows(setup):
    def work(strategy):
        found, loader = [], strategy.distribute(DataLoader(range(5), 4))
        for images in loader:
            rows = [{"boxes": images.new_full((int(each) + 3, 4), each), "id": int(each)} for each in images]
            with pytest.raises(ValueError, match="rows=True"):
                strategy.gather(rows)
            found += strategy.gather(rows, rows=True)
            assert loader.offset + len(images) <= len(strategy.gather(images))
        assert all(each["boxes"].device == strategy.device for each in found)
        return [(each["id"], len(each["boxes"])) for each in found]

    assert pool.run(work, **setup) == [[(image, image + 3) for image in range(5)]] * 2


@pytest.mark.parametrize("skips_stand_ins", [False, True])
def test_a_library_that_combines_results_is_told_of_stand_ins(skips_stand_ins):
    def work(strategy):
        loader = strategy.distribute(DataLoader(range(5), 4))
        return sum(len(x) for x in loader if not skips_stand_ins or loader.local_rows)

    assert ["if loader.local_rows" in each[0] for each in warned(work)] == [not skips_stand_ins] * 2


# Optimizers


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.slow = inner, None
        self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, inner.defaults

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step(closure)
        fast = self.param_groups[0]["params"]
        self.slow = [each.clone() for each in fast] if self.slow is None else self.slow
        for slow, each in zip(self.slow, fast, strict=True):
            each.copy_(slow.lerp_(each, 0.5))

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        self.slow = [
            slow.to(each.device)
            for slow, each in zip(state["slow"], self.param_groups[0]["params"], strict=True)
        ]


class Totalling(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5, "total": torch.zeros(())})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        group["total"].add_(sum(each.grad.square().sum() for each in group["params"]).cpu())
        for each in group["params"]:
            each.sub_(each.grad * group["lr"] / group["total"].sqrt())


class Averaging(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.sub_(each.grad, alpha=0.1)
            self.state[each].setdefault("average", each.clone()).lerp_(each, 0.2)

    @torch.no_grad()
    def eval(self):
        for each in self.param_groups[0]["params"]:
            each.copy_(self.state[each]["average"])


def wild_optimizers(strategy, folder):
    """Each is stopped, restored into a new model, and trained on."""

    def loop(strategy, prepare):
        makers = [
            lambda model: Lookahead(loops.adamw(model)),
            lambda model: Totalling(model.parameters()),
            lambda model: Averaging(model.parameters()),
        ]
        models = []
        for number, make in enumerate(makers):
            model = optimizer = None
            for half in range(2):
                if model is None or folder:
                    with torch.random.fork_rng([]):
                        model = loops.mlp()
                    model, optimizer = strategy.prepare(model, make(model))
                if folder:
                    saver = td.Checkpointer(folder / str(number), model=model, optimizer=optimizer)
                    assert saver.restore() == bool(half)
                for batch in strategy.distribute(list(loops.loader(16))):
                    optimizer.zero_grad()
                    strategy.backward(loops.classify(model, batch))
                    optimizer.step()
                if folder:
                    saver.save()
                    saver.wait()
            getattr(optimizer, "eval", int)()
            models.append(strategy.state_dict(model))
        return models

    return loops.run_loop(strategy, loop, False)


@on_each_device
def test_optimizers_from_the_wild(setup, tmp_path):
    assert_same(pool.run(wild_optimizers, tmp_path, **setup)[1], wild_optimizers(Plain(), None), TOLERANCE)


def test_so_they_are_under_servers(tasks, tmp_path):
    outcome = tasks(wild_optimizers, tmp_path).outcome(1)
    assert_same(outcome.get("result", outcome), wild_optimizers(Plain(), None), TOLERANCE)
    assert {text.split()[0] for text in outcome["warnings"]} == {"Lookahead", "Averaging"}


def test_reading_state_that_is_on_the_servers_is_warned_of(tasks):
    def work(strategy):
        model = nn.Linear(1, 1)
        return strategy.prepare(model, loops.adamw(model))[1].state[model.bias]

    assert "strategy.state_dict(optimizer)" in tasks(work, ranks=1).outcome(0)["warnings"][0]


@pytest.mark.parametrize("setup", [*DEVICES, pytest.param({"device": "cpu", "transport": "gloo"}, id="gloo")])
def test_an_embedding_is_resized_after_prepare(setup):
    def work(strategy):
        model = strategy.prepare(nn.Embedding(4, 2))
        for rows in (4, 4, 6, 6):
            if rows > len(model.weight):
                model.weight.data, model.weight.grad = (
                    torch.cat([model.weight.data, model.weight.data[:2]]),
                    None,
                )
                with pytest.raises(RuntimeError, match=r"resized.*prepare again"):
                    strategy.backward(model.weight.sum())
                strategy.prepare(model)
            model.zero_grad()
            strategy.backward(model(torch.tensor(rows - 1 - strategy.rank, device=strategy.device)).sum())
        return model.weight.grad[:, 0].tolist()

    assert pool.run(work, **setup) == [[0, 0, 0, 0, 0.5, 0.5]] * 2
