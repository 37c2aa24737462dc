"""With no count=, a cross entropy is weighted by its own count. Where it cannot be, the user is told."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests import pool
from tests.gpu.marks import NCCL, gpus
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same

TOKENS = 4
SETUPS = [
    pytest.param({"replicas": 2, "device": "cpu"}, id="2-shm"),
    pytest.param({"replicas": 3, "device": "cpu", "transport": "gloo"}, id="3-gloo"),
    pytest.param({"replicas": 3, **NCCL}, id="3-nccl", marks=gpus(3)),
]


def labelled(ignored_from):
    """From that row on, half of the labels are ignored, and all of some slices'."""
    generator = torch.Generator().manual_seed(3)
    x, y = (
        torch.randn(25, TOKENS, 6, generator=generator),
        torch.randint(3, (25, TOKENS), generator=generator),
    )
    is_ignored = torch.rand(y.shape, generator=generator) < 0.5
    is_ignored[16:20], is_ignored[:ignored_from], is_ignored[7::8], is_ignored[24] = True, False, False, False
    return DataLoader(TensorDataset(x, y.masked_fill(is_ignored, -100)), 8)


def flat(logits, y, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


def by_hand(logits, y):
    return flat(logits, y, reduction="sum") / (y >= 0).sum()


LOSSES = {
    "tokens": flat,
    "2-d": lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y),
    "rows": lambda logits, y: F.cross_entropy(logits[:, 0], y[:, 0]),
    "nll": lambda logits, y: F.nll_loss(logits.log_softmax(2).flatten(0, 1), y.flatten()),
    "scaled": lambda logits, y: (0.3 * flat(logits, y) / 2).mean() * logits.new_full((), 1.5),
    "class weights": lambda logits, y: flat(logits, y, weight=logits.new_tensor([0.0, 1.0, 3.0])),
    "smoothed": lambda logits, y: flat(logits, y, label_smoothing=0.1, weight=logits.new_tensor([0.5, 1, 2])),
    "and a mean over rows": lambda logits, y: flat(logits, y) + 0.1 * logits.square().mean(),
    "two counts": lambda logits, y: flat(logits, y) + F.cross_entropy(logits[:, 0, :2], y[:, 0].clamp(max=1)),
    "one for each row": lambda logits, y: (
        sum(F.cross_entropy(logits[i], y[i].abs() % 3, ignore_index=3) for i in range(len(y))) / len(y)
    ),
    "one for each row, smoothed": lambda logits, y: (
        torch.stack(
            [
                F.cross_entropy(logits[i, :3], y[i, :3].clamp(min=-1), ignore_index=-1, label_smoothing=0.1)
                for i in range(len(y))
            ]
        )
        .nan_to_num()
        .mean()
    ),
    "one for each step": lambda logits, y: sum(
        F.cross_entropy(step, y[:, t].where(y[:, t] >= 0, t % 2 - 1), ignore_index=-1).nan_to_num()
        for t, step in enumerate(logits.transpose(0, 1))
    ),
    "and a sum over the rows": lambda logits, y: flat(logits, y) + -0.05 * logits.square().sum() / len(y),
    "zero for no tokens": lambda logits, y: flat(logits, y) if (y >= 0).any() else logits.sum() * 0,
    "a constant for no tokens": lambda logits, y: flat(logits, y) if (y >= 0).any() else logits.new_zeros(()),
}


def train(
    strategy, loss, ignored_from=0, window=1, no_sync=False, to_none=True, norm=False, wrap=None, **options
):
    def loop(strategy, prepare):
        model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(TOKENS) if norm else nn.Tanh(), nn.Linear(5, 3))
        model, optimizer = prepare(model, loops.sgd(model), **options)
        compute = (wrap or (lambda function: function))(lambda x, y: loss(model(x), y))
        for step, (x, y) in enumerate(loops.epochs(strategy, labelled(ignored_from)), start=1):
            with strategy.no_sync() if no_sync and step % window else contextlib.nullcontext():
                strategy.backward(compute(x, y))
            if step % window == 0:
                optimizer.step()
                optimizer.zero_grad(to_none)

    return loops.run_loop(strategy, loop, False)


def check(setup, *args, **options):
    expected = train(Plain(), *args, **options)
    for result in pool.run(lambda strategy: train(strategy, *args, **options), **setup):
        assert_same(result, expected, TOLERANCE)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("setup", SETUPS)
def test_each_loss_matches_the_plain_loop(setup, name):
    check(setup, LOSSES[name], norm=name == "tokens")


@pytest.mark.parametrize(
    "options",
    [{}, {"norm": True}, {"window": 2}, {"window": 3, "no_sync": True}, {"to_none": False}],
    ids=str,
)
@pytest.mark.parametrize("setup", SETUPS)
def test_so_it_does_when_the_first_ignored_label_comes_late(setup, options):
    check(setup, LOSSES["rows"], ignored_from=16, **options)


@pytest.mark.parametrize("setup", SETUPS)
def test_and_when_the_first_slice_with_no_token_comes_late(setup):
    check(setup, LOSSES["zero for no tokens"], ignored_from=16)


def test_a_mean_over_samples_of_many_lengths_stays_one():
    def work(strategy):
        def loop(strategy, prepare):
            model = nn.Linear(6, 3)
            model, optimizer = prepare(model, loops.sgd(model))
            for x, y in loops.epochs(strategy, DataLoader(TensorDataset(*labelled(25).dataset[:12]), 5)):
                ends = [1 + int(row[0]) for row in y]
                losses = [
                    F.cross_entropy(model(row[:end]), labels[:end].roll(shift))
                    for row, labels, end in zip(x, y, ends, strict=True)
                    for shift in (0, 1)
                ]
                optimizer.zero_grad()
                strategy.backward(torch.stack(losses).mean())
                optimizer.step()

        return loops.run_loop(strategy, loop, False)

    assert_same(pool.run(work, device="cpu")[0], work(Plain()), TOLERANCE)


@pytest.mark.parametrize("setup", SETUPS[::2])
def test_two_heads_are_not_taken_for_two_rows(setup):
    check(
        setup,
        lambda logits, y: sum(F.cross_entropy(logits[:, t], y[:, t]) for t in (0, 1)) / 2,
        ignored_from=25,
    )


def checkpointed(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


@pytest.mark.parametrize("setup", SETUPS[::2])
def test_a_checkpointed_loss_is_computed_no_more_often(setup):
    check(setup, flat, ignored_from=25, norm=True, wrap=checkpointed)


def test_a_detached_loss_still_raises():
    def work(strategy):
        model = strategy.prepare(nn.Linear(6, 3))
        for step, (x, y) in enumerate(strategy.distribute(labelled(0))):
            with pytest.raises(RuntimeError, match="require grad") if step else contextlib.nullcontext():
                strategy.backward(flat(model(x), y).detach() if step else flat(model(x), y))
            if step:
                return True

    assert pool.run(work, device="cpu") == [True, True]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpus(2))])
def test_under_servers(tasks, device):
    def work(strategy):
        return [train(strategy, LOSSES[name], start) for name, start in (("rows", 16), ("two counts", 0))]

    for result in tasks(work, device=device).results():
        assert_same(result, work(Plain()), TOLERANCE)


def test_a_loop_that_weights_its_own_loss_is_left_alone():
    def work(strategy):
        def loss(logits, y):
            tokens, rows = (y >= 0).sum(), len(y)
            everyones = strategy.reduce(torch.stack([tokens, torch.tensor(rows)]), "sum")
            return flat(logits, y).nan_to_num() * (tokens / everyones[0] * everyones[1] / rows)

        return train(strategy, loss)

    assert_same(pool.run(work, device="cpu")[0], train(Plain(), flat), TOLERANCE)


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", dynamic=True)


@pytest.mark.parametrize(
    ("loss", "wrap"),
    [
        (by_hand, None),
        (lambda logits, y: -(logits[..., 0] * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1), None),
        (lambda logits, y: flat(logits, y, reduction="none")[y.flatten() >= 0].mean(), None),
        (lambda logits, y: F.mse_loss(logits[y >= 0], logits[y >= 0].detach() / 2), None),
        (lambda logits, y: flat(logits, y).exp(), None),
        (flat, compiled),
        (flat, checkpointed),
    ],
    ids=["by hand", "negated", "indexed", "regression", "not linear", "compiled", "checkpointed"],
)
@pytest.mark.parametrize("setup", SETUPS[::2])
def test_a_hidden_count_is_asked_for(setup, loss, wrap):
    _, warned = pool.run_with_warnings(lambda strategy: train(strategy, loss, wrap=wrap), **setup)
    assert all(len(each) == 1 and "count=" in each[0] for each in warned)


@pytest.mark.parametrize(("loss", "wrap"), [(by_hand, None), (flat, compiled)], ids=["by hand", "compiled"])
def test_but_not_where_it_goes_with_the_rows(loss, wrap):
    check({"device": "cpu"}, loss, ignored_from=25, wrap=wrap)


@pytest.mark.parametrize(
    "loss",
    [
        functools.partial(flat, reduction="sum"),
        lambda logits, y: nn.MSELoss(reduction="sum")(logits[..., 0], y / 100),
        lambda logits, y: (
            F.binary_cross_entropy(logits[..., 0].sigmoid(), (y > 0).to(logits), reduction="sum")
            + -0.5 * (1 - logits.square()).sum()
        ),
    ],
    ids=["cross entropy", "regression", "as in a VAE"],
)
@pytest.mark.parametrize("setup", SETUPS[::2])
def test_a_sum_that_is_passed_as_a_mean_is_pointed_out(setup, loss):
    _, warned = pool.run_with_warnings(lambda strategy: train(strategy, loss), **setup)
    assert all(len(each) == 1 and "reduction='sum'" in each[0] for each in warned)


def test_but_not_a_sum_over_gathered_rows_or_a_summed_penalty():
    def penalty(model):
        return F.mse_loss(model.weight, torch.zeros_like(model.weight), reduction="sum")

    def normalised(logits, y):
        weights = torch.ones_like(logits) / logits.numel()
        return F.binary_cross_entropy_with_logits(logits, (logits > 0).to(logits), weights, reduction="sum")

    def work(strategy):
        def loop(strategy, prepare):
            model = nn.Linear(6, 4)  # as many rows as a slice
            model, optimizer = prepare(model, loops.sgd(model))
            for x, y in loops.epochs(strategy, labelled(25)):
                optimizer.zero_grad()
                strategy.backward(flat(model(x), y) + penalty(model))
                strategy.backward(penalty(model))
                optimizer.step()

        return [
            train(strategy, lambda *pair: flat(*strategy.gather(pair), reduction="sum")),
            loops.run_loop(strategy, loop, False),
            train(strategy, normalised),
        ]

    results, warned = pool.run_with_warnings(work, device="cpu")
    assert not any(warned)
    for found, expected in zip(results[0], work(Plain()), strict=True):
        assert_same(found, expected, TOLERANCE)


def test_a_closure_gives_the_global_token_mean():
    def work(strategy):
        model = nn.Linear(6, 3)
        torch.manual_seed(0)
        model.reset_parameters()
        model, optimizer = strategy.prepare(model, loops.sgd(model))
        x, y = next(batches := iter(strategy.distribute(labelled(0))))
        loss = optimizer.step(lambda: (strategy.backward(loss := flat(model(x), y)), loss)[1])
        del batches  # its pass had to be under way until now
        return float(loss.detach())

    assert pool.run(work, device="cpu")[1] == pytest.approx(work(Plain()), rel=1e-6)
