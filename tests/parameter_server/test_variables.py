import pytest
import torch

import torchdist as td
from tests.jobs import wait_for
from torchdist.strategies.parameter_server import roles

WORKERS = 3
CLUSTERS = pytest.mark.parametrize(
    "setup",
    [
        {"launcher": "tf_config", "consistency": "async"},
        {"launcher": "tf_config with chief"},
        {"ranks": 6, "replicas_per_worker": 2},
        {"ranks": 6, "replicas_per_worker": 2, "consistency": "async"},
    ],
    ids=str,
)


def on(server):
    return f"/job:ps/task:{server}"


def place(strategy):
    strategy.prepare(torch.nn.Linear(2, 2))
    n, x = td.Variable(10.0, name="n"), td.Variable(10.0, name="x")
    with strategy.colocate_vars_with(x):
        y = td.Variable(20.0, name="y")
    with torch.device("meta"):
        z, ordinary = td.Variable(10.0, name="z"), torch.ones(1)
        assert ordinary.is_meta and z.device.type == "cpu" and z.read().device == strategy.device
    later = [td.Variable(0), td.Variable(0)]
    assert [v.placement for v in (n, x, y, z, *later)] == [on(0), on(1), on(1), on(0), on(1), on(0)]
    assert td.utils.is_distributed_variable(x)
    return x, y, z


def add_once(strategy):
    summed, first = td.Variable(10.0), td.Variable(30.0, aggregation="only_first")
    scoped, counter, doubled = td.Variable(0), td.Variable(0), td.Variable(1.0)
    strategy.run(summed.assign_add, 1)
    first.assign_add(1)
    strategy.global_step.assign_add(1)
    with strategy.scope():
        scoped.assign_add(1)
    for _ in range(20):
        counter.assign_add(1)
        strategy.update(counter, torch.add, 100)
        strategy.update(doubled, torch.mul, 2)
    strategy.barrier()
    return [v.read().item() for v in (summed, first, strategy.global_step, scoped, counter, doubled)]


def descend(strategy):
    """By hand, on every worker at once."""
    weight = td.Variable(torch.zeros(2))
    target, errors = strategy.broadcast(torch.tensor([1.0, -2.0]) + strategy.rank), []
    for _ in range(8):
        value = weight.read().requires_grad_()
        error = (value - target).square().sum()
        gradient = strategy.reduce(torch.autograd.grad(error, value)[0])
        errors.append(strategy.reduce(error.item()))
        strategy.update(weight, lambda old, step: old - 0.05 * step, gradient)
        strategy.barrier()
    return errors


@CLUSTERS
def test_placement_and_sums(tasks, setup):
    def work(strategy):
        place(strategy)
        return add_once(strategy), descend(strategy)

    ranks = setup.get("ranks", WORKERS)
    for sums, errors in tasks(work, **{"ranks": ranks, "servers": 2, **setup}).results():
        assert sums == [10 + ranks, 30 + WORKERS, WORKERS, WORKERS, 20 * ranks + 2000 * WORKERS, 2.0**60]
        assert errors[0] == pytest.approx(5) and errors[-1] < 0.1 and errors == sorted(errors, reverse=True)


def test_a_chain_of_updates(tasks):
    def work(strategy):
        x, y, z = place(strategy)
        if strategy.rank == 1:
            c = torch.tensor(3.0)
            z.assign_add(y.assign_add(x.assign_add(c)))
        strategy.barrier()
        return [y.read().item(), z.read().item(), z.read().item() + 3]

    assert tasks(work, ranks=WORKERS, servers=2).results() == [[33, 43, 46]] * WORKERS


@pytest.mark.parametrize("launcher", ["agent", "tf_config"])
def test_workers_wait_for_the_chiefs_values_and_start_order_does_not_matter(tasks, tmp_path, launcher):
    def work(strategy):
        (tmp_path / str(strategy.rank)).touch()
        return td.Variable(10 + strategy.rank).read().item()

    job = tasks(work, launcher=launcher, consistency="async", starts=False)
    job.start(1)
    job.start(2)
    wait_for((tmp_path / "1").exists)
    job.start(0)
    assert job.results() == [10, 10]


def test_workers_that_make_different_variables_are_told(tasks):
    job = tasks(lambda strategy: td.Variable(torch.zeros(2 + strategy.rank)) and None, consistency="async")
    error = job.error(1)
    assert isinstance(error, td.CollectiveMismatchError) and "float32[3] where the servers have" in str(error)


@pytest.mark.parametrize("consistency", ["sync", "async"])
def test_central_storage(tasks, consistency):
    def work(strategy):
        assert (td.Variable(0).placement, td.Variable(0).device.type) == ("local", "cpu")
        return add_once(strategy)

    job = tasks(work, servers=0, replicas_per_worker=2, consistency=consistency)
    assert job.results() == [[12, 31, 1, 1, 2040, 2.0**20]] * 2


@pytest.mark.parametrize(("gpus", "device"), [(0, "cpu"), (1, "cuda:0"), (2, "cpu")])
def test_central_storage_is_on_the_gpu_only_if_there_is_just_one(monkeypatch, gpus, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert roles.central_device() == torch.device(device)


def test_one_process_alone():
    with td.get_strategy("parameter_server", device="cpu") as strategy:
        assert add_once(strategy) == [11, 31, 1, 1, 2020, 2.0**20]
        variable = td.Variable(0)
    with pytest.raises(RuntimeError, match="closed"):
        variable.read()
