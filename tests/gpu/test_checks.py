"""Each check that a CPU makes has a twin on GPUs, which may report a step later."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, TWO_RANKS, gpus
from tests.jobs import finish
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same


@pytest.mark.parametrize("setup", TWO_RANKS)
def test_batch_norm_on_one_row(setup):
    def work(strategy):
        model = strategy.prepare(loops.mlp(nn.BatchNorm1d(9)))
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            for batch in strategy.distribute(loops.loader(17)):
                strategy.backward(loops.classify(model, batch))
        return bool(model[1].running_var.isfinite().all())

    assert pool.run(work, **setup) == [True, True]


@pytest.mark.parametrize("setup", [pytest.param({"device": "cpu"}, id="cpu"), *TWO_RANKS])
@pytest.mark.parametrize("shape", [(6,), (2, 3)], ids=str)
def test_batch_norm_on_rows_of_which_one_rank_has_chosen_none(setup, shape):
    def train(strategy, prepare):
        model = nn.ModuleList([nn.Linear(6, 6), nn.BatchNorm1d(shape[0]), nn.Linear(6, 3)])
        model, optimizer = prepare(model, loops.sgd(model))
        for x, y, is_chosen in strategy.distribute([(*loops.rows(8), torch.arange(8) < 3)] * 3):
            hidden, chosen = model[0](x), is_chosen.nonzero()[:, 0]
            hidden = hidden.index_add(0, chosen, model[1](hidden[chosen].unflatten(1, shape)).flatten(1))
            optimizer.zero_grad()
            strategy.backward(F.cross_entropy(model[2](hidden), y))
            optimizer.step()

    assert_same(
        pool.run(loops.run_loop, train, False, **setup),
        [loops.run_loop(Plain(), train, False)] * 2,
        TOLERANCE,
    )


ENDINGS = {
    "the next step": lambda strategy, model: (torch.cuda.synchronize(), strategy.backward(model.bias.sum())),
    "state_dict": lambda strategy, model: strategy.state_dict(model),
    "its own state_dict": lambda strategy, model: model.state_dict(),
    "close": lambda strategy, model: strategy.close(),
}
MISTAKES = {
    "detached": (3, RuntimeError, "does not require a gradient"),
    "NaN": (math.nan, ValueError, "cannot be nan"),
    "negative": (-2, ValueError, "cannot be -2"),
    "infinite": (math.inf, ValueError, "cannot be inf"),
}


@gpus(1)
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_bad_count_or_a_constant_loss_is_reported_with_its_line(mistake, ending):
    count, error, words = MISTAKES[mistake]
    strategy = td.MirroredStrategy(device="cuda:0")
    model = strategy.prepare(nn.Linear(4, 2))
    with torch.set_grad_enabled(mistake != "detached"):
        loss = model(torch.ones(3, 4, device="cuda")).mean()
    strategy.backward(loss, count=torch.full((), count, device="cuda"))
    with pytest.raises(error, match=rf"{words}.*test_checks.py:\d+"):
        ENDINGS[ending](strategy, model)


@pytest.mark.parametrize("setup", TWO_RANKS)
@pytest.mark.parametrize("mistake", ["detached", "negative"])
def test_one_ranks_mistake_is_saved_by_none(setup, mistake):
    def work(strategy):
        count, error, words = MISTAKES[mistake]
        model = strategy.prepare(nn.Linear(4, 2))
        with torch.set_grad_enabled(mistake != "detached" or strategy.is_chief):
            loss = model.bias.sum()
        strategy.backward(loss, count=torch.full((), count, device="cuda") if strategy.rank else 4)
        for kind in (error, RuntimeError):
            with pytest.raises(kind, match=rf"(?=.*on rank 1).*{words}"):
                model.state_dict()
        model.load_state_dict(nn.Linear(4, 2).state_dict())
        model.state_dict()

    pool.run(work, **setup)


@gpus(1)
def test_with_a_count_on_the_host_they_are_refused_at_once():
    strategy = td.MirroredStrategy(device="cuda:0")
    with pytest.raises(RuntimeError, match="does not require grad"):
        strategy.backward(torch.ones((), device="cuda"), count=3)
    with pytest.raises(ValueError, match="cannot be nan"):
        strategy.reduce(torch.ones((), device="cuda"), count=math.nan)


@gpus(1)
def test_a_fault_of_the_last_step_fails_the_process(jobs):
    script = """
    import atexit
    atexit.register(print, "other exit handlers still run")
    strategy = td.get_strategy("mirrored", device="cuda:0")
    strategy.backward(torch.ones((), device="cuda"), count=torch.ones((), device="cuda"))
    """
    output = finish(jobs.start(jobs.script(script), CUDA_VISIBLE_DEVICES=0), 1)
    assert "does not require a gradient" in output and "other exit handlers still run" in output


class Opaque(torch.autograd.Function):
    """A fused loss, which divides by the count inside."""

    @staticmethod
    def forward(ctx, losses, mask):
        ctx.mask = mask
        return (losses * mask).sum() / mask.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask / ctx.mask.sum(), None


def long_after_the_mean(losses, mask):
    loss = (losses * mask).sum() / mask.sum()
    for _ in range(40):
        loss = loss * 1.01
    return loss


MEANS = {
    "long after the mean": long_after_the_mean,
    "by column": lambda losses, mask: ((losses * mask).sum(0) / mask.sum()).sum(),
    "in a Function": Opaque.apply,
    "under a Function": lambda losses, mask: Opaque.apply(
        (losses * mask).sum() / mask.sum(), mask.new_ones(())
    ),
    "a constant": lambda losses, mask: losses[mask].mean() if mask.any() else losses.new_zeros(()).detach(),
}


@pytest.mark.parametrize("setup", TWO_RANKS)
@pytest.mark.parametrize(
    ("mean", "layer"),
    [
        (mean, layer)
        for mean in MEANS
        for layer in ("", "norm", "sparse", "table")
        if mean != "a constant" or layer in ("", "sparse")  # every rank must run backward through the others
    ],
)
def test_a_count_of_zero_spreads_no_nan(setup, mean, layer):
    def train(strategy, prepare):
        model = loops.Language(norm=layer == "norm", sparse=layer == "sparse")
        if layer == "table" and not isinstance(strategy, Plain):
            model.embedding = td.ShardedEmbedding.from_pretrained(model.embedding.weight, freeze=False)
        model, optimizer = prepare(model, td.optim.SGD(model.parameters(), 0.1))
        for step, (tokens, targets) in enumerate(strategy.distribute(loops.sparse_targets())):
            losses, mask = F.cross_entropy(model(tokens).mT, targets, reduction="none"), targets > 0
            with contextlib.nullcontext() if step % 2 else strategy.no_sync():
                # Ranks may differ in where their count is.
                count = mask.sum() if step or strategy.rank else int(mask.sum())
                strategy.backward(MEANS[mean](losses, mask), count=count)
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()

    for result in pool.run(loops.run_loop, train, False, **setup):
        assert_same(result, loops.run_loop(Plain(), train, False), TOLERANCE)


@pytest.mark.parametrize("setup", TWO_RANKS)
def test_learning_rates_that_are_tensors_on_the_gpu_may_not_drift(setup):
    def work(strategy):
        model, rate = nn.Linear(4, 2), torch.full((), 0.5, device=strategy.device)
        strategy.prepare(model, optimizer := torch.optim.SGD(model.parameters(), rate))
        strategy.backward(model.bias.sum())
        strategy.state_dict(optimizer)
        rate.div_(1 + strategy.rank)
        strategy.backward(model.bias.sum())
        with pytest.raises(td.CollectiveMismatchError, match=r"\[0.5\] on rank 0 but \[0.25\] on rank 1"):
            strategy.state_dict(model)

    pool.run(work, **setup)


@gpus(1)
@pytest.mark.parametrize("consistency", ["sync", "async"])
def test_an_edit_through_data_reaches_the_servers(tasks, consistency):
    def train(strategy, prepare):
        model = nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 300), nn.Linear(300, 3))
        model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.01))
        for batch in strategy.distribute(loops.loader()):
            optimizer.zero_grad()
            strategy.backward(loops.classify(model, batch))
            optimizer.step()
            # Asynchronous workers look at a sample of each tensor, on any device.
            model[1].weight.data[(5, 7) if consistency == "sync" else slice(None)] *= -0.9

    job = tasks(loops.run_loop, train, False, ranks=1, device="cuda:0", consistency=consistency)
    assert_same(job.results()[0], loops.run_loop(Plain(), train, False), TOLERANCE)


OPTIMIZERS = {
    "SGD": lambda parameters, **how: torch.optim.SGD(parameters, 0.01, 0.9, dampening=0.5, **how),
    "AdamW": lambda parameters, **how: torch.optim.AdamW(parameters, 0.01, **how),
}


def with_overflows(strategy, kind, how, shard_update):
    """In the first step, in that which first uses a layer, and in a steady one."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that unwritten memory holds NaN
    model = nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)])
    # torch's fused SGD cannot take a parameter whose first gradient comes late.
    late = 0 if (kind, how) == ("SGD", {"fused": True}) else 3
    optimizer = OPTIMIZERS[kind](model.to(strategy.device).parameters(), **how)
    strategy.prepare(model, optimizer, precision="fp16", shard_update=shard_update)
    x = torch.ones(3, 4, device=strategy.device)
    try:
        for step in range(9):
            optimizer.zero_grad()
            loss = (
                model[0](x).mean() + model[1](x).mean() * (step >= 3) if step >= late else model[0](x).mean()
            )
            strategy.backward(loss * (1e30 if step in (0, 3, 6) and strategy.is_chief else 1 / 16))
            optimizer.step()
    finally:
        torch.use_deterministic_algorithms(False)
    assert optimizer.param_groups[0]["fused"] == how.get("fused")
    return loops._plain_values([model[0].state_dict(), strategy.global_step.read()])


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("how", [{"fused": True}, {}], ids=["fused", "default"])
@pytest.mark.parametrize(
    "setup",
    [
        pytest.param({"replicas": 1, "device": "cuda:0"}, id="alone", marks=gpus(1)),
        pytest.param(NCCL, id="sharded", marks=gpus(2)),
    ],
)
def test_a_step_that_the_gpu_skips_is_as_one_that_the_host_skips(kind, how, setup):
    found, expected = (
        pool.run(with_overflows, kind, each, True, **setup) for each in (how, {"foreach": False})
    )
    assert_same(found, expected, 1e-6)
    assert found[0][1] == 6
