"""`close()` leaves torch, and the user's objects, as they were."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizers

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, gpus
from torchdist.memory import undo

SETUPS = [
    pytest.param({"transport": "shm", "device": "cpu"}, id="shm"),
    pytest.param({"transport": "gloo", "device": "cpu"}, id="gloo"),
    pytest.param(NCCL, id="nccl", marks=gpus(2)),
]


def outline(*holders):
    """Their functions, and the sizes of their tables of hooks."""
    return [
        {
            name: len(value) if isinstance(value, dict) else value
            for name, value in vars(holder).items()
            if ("hooks" in name and isinstance(value, dict))
            or callable(value)
            or name == "_active_ddp_module"
        }
        for holder in holders
    ]


def torchs_outline():
    from torch._dynamo.backends.distributed import DDPOptimizer

    classes = nn.Module, torch.amp.GradScaler, DistributedDataParallel, DDPOptimizer
    return outline(torch.autograd, nn.modules.module, optimizers, *classes)


def train(strategy, model, optimizer):
    def step():
        optimizer.zero_grad()
        strategy.backward(model(torch.randn(4, 3, device=strategy.device)).square().mean())
        optimizer.step()

    for _ in range(2):
        strategy.run(step)


def build():
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def close_and_compare(strategy):
    model, optimizer = build()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = outline(optimizer, *model.modules())
    strategy.prepare(model, optimizer, precision="bf16")
    train(strategy, model, optimizer)
    assert outline(optimizer, *model.modules()) != before
    strategy.close()
    assert outline(optimizer, *model.modules()) == before
    twin, x = copy.deepcopy(model), torch.randn(4, 3, device=strategy.device)
    for each in (model, twin):
        each.zero_grad()
        each(x).pow(3).sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)
    optimizer.step()


@pytest.mark.parametrize("setup", SETUPS)
def test_models_and_optimizers_are_plain_again(setup):
    pool.run(close_and_compare, **setup)


def test_so_they_are_on_one_device():
    close_and_compare(td.get_strategy(device="cpu"))


@pytest.mark.parametrize("setup", SETUPS)
def test_torch_is_as_it_was(setup):
    def work(outer):
        torch.compile(nn.Linear(1, 1), backend="eager")(torch.ones(1))  # the compiler changes torch too
        undo.uninstall()
        before = torchs_outline()
        with td.MirroredStrategy(**setup) as strategy:
            model, optimizer = strategy.prepare(*build())
            train(strategy, model, optimizer)
            torch.compile(model[0], backend="eager")(torch.ones(1, 3, device=strategy.device))
            assert torchs_outline() != before
        assert torchs_outline() == before

    pool.run(work, device="cpu")


def test_a_wrapper_that_was_wrapped_in_turn_only_passes_calls_on():
    def work(strategy):
        model, optimizer = strategy.prepare(*build())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        train(strategy, model, optimizer)
        strategy.close()
        before = model[0].bias.clone()
        model[0].bias.grad = torch.ones(5)
        optimizer.step()
        scheduler.step()
        return torch.equal(model[0].bias, before), int(strategy.global_step.read()), scheduler.get_last_lr()

    assert pool.run(work, device="cpu") == [(False, 2, [0.05])] * 2


def test_an_optimizer_with_a_share_of_its_state_goes_on_raising():
    def work(strategy):
        model, optimizer = strategy.prepare(*build(), shard_update=True)
        train(strategy, model, optimizer)
        strategy.close()
        for call, words in ((optimizer.step, "closed"), (optimizer.state_dict, "one replica's share")):
            with pytest.raises(RuntimeError, match=words):
                call()

    pool.run(work, device="cpu")


def test_an_open_strategy_keeps_no_model_alive():
    def work(strategy):
        model, optimizer = strategy.prepare(*build(), precision="bf16", shard_update=True)
        train(strategy, model, optimizer)
        references = [weakref.ref(each) for each in (optimizer, *model.modules())]
        del model, optimizer
        gc.collect()
        return [reference() for reference in references]

    assert pool.run(work, device="cpu") == [[None] * 4] * 2


def test_two_strategies_on_one_model_close_in_any_order():
    model = nn.Linear(2, 2)
    before = outline(model)
    first, second = td.OneDeviceStrategy(device="cpu"), td.OneDeviceStrategy(device="cpu")
    for strategy in (first, second):
        strategy.prepare(model, precision="bf16")
    first.close()
    assert "forward" in vars(model) and outline(copy.deepcopy(model)) == before
    second.close()
    assert outline(model) == before


def test_on_one_device_step_gets_its_argument_untouched():
    class Told(torch.optim.SGD):
        def step(self, loss):
            return loss

    model = nn.Linear(1, 1)
    _, optimizer = td.get_strategy(device="cpu").prepare(model, Told(model.parameters()))
    assert optimizer.step(3) == 3
