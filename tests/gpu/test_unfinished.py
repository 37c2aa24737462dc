"""A GPU lags its host. No transfer that it has not finished may be taken for a result."""

import contextlib
import os
import signal
import time

import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.gpu import device, standin
from tests.gpu.marks import NCCL, gpus, stand_in_only
from tests.jobs import finish
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same, oracle

pytestmark = gpus(2)

MIRRORED = {"strategy": "mirrored", "servers": 0, "device": "cuda"}
LAG_MS = 1000


def train(strategy, last_update=contextlib.nullcontext):
    """With `shard_update` no kernel follows the last transfer, so the stand-in's host runs ahead."""
    torch.manual_seed(0)
    model, x = nn.Linear(300, 300, bias=False).double(), torch.randn(4, 300).double().to(strategy.device)
    model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1), shard_update=True)
    for update in (contextlib.nullcontext, last_update):
        optimizer.zero_grad()
        strategy.backward(model(x).square().mean())
        with update():
            optimizer.step()
    return model, optimizer


def behind():
    return device.lagging(LAG_MS)


@pytest.mark.parametrize("name", ["token_mean_with_batch_norm", "gan", "unused_parameters", "contrastive"])
def test_a_device_that_lags_gives_the_same_answer(name):
    def work(strategy):
        with device.lagging(3 * strategy.rank):
            return loops.run_loop(strategy, name, True)

    assert_same(pool.run(work, **NCCL), [oracle(name)] * 2, TOLERANCE)


@pytest.mark.parametrize("how", ["returns", "raises", "resets"])
def test_a_rank_that_goes_first_completes_its_transfers(tasks, how):
    def work(strategy):
        model, _ = train(strategy, behind)
        if how == "resets":
            td.reset()
        if strategy.is_chief:
            return model.state_dict()["weight"].cpu()
        if how == "raises":
            raise KeyError

    assert_same(tasks(work, **MIRRORED).result(0), train(Plain())[0].weight.detach(), TOLERANCE)


SAVES = {
    "strategy.state_dict": lambda strategy, model, folder: strategy.state_dict(model),
    "its own state_dict": lambda strategy, model, folder: model.state_dict(),
    "a container's": lambda strategy, model, folder: nn.Sequential(model).state_dict(),
    "a checkpoint": lambda strategy, model, folder: td.Checkpointer(folder, model=model).save(),
    "close": lambda strategy, model, folder: strategy.close(),
}


@pytest.mark.parametrize("save", SAVES)
def test_a_peers_death_in_the_last_step_is_reported(tasks, tmp_path, save):
    def work(strategy):
        model, _ = train(strategy, device.hanging)
        if strategy.rank:
            os.kill(os.getpid(), signal.SIGKILL)
        for attempt in (save, "its own state_dict"):
            with pytest.raises(td.PeerLostError, match=r"rank 1 .* was killed") as caught:
                SAVES[attempt](strategy, model, tmp_path)
        return caught.value.ranks

    assert tasks(work, **MIRRORED).result(0) == [1]
    assert not list(tmp_path.iterdir())


def test_it_is_not_followed_by_exit_code_0(jobs):
    script = """
    from tests.gpu.test_unfinished import device, train
    strategy = td.get_strategy()
    train(strategy, device.hanging)
    if strategy.rank:
        os.kill(os.getpid(), signal.SIGKILL)
    """
    chief, _ = jobs.ranks(script, CUDA_VISIBLE_DEVICES="0,1")
    assert "A transfer between GPUs did not complete" in finish(chief, 1)


def test_spoilt_weights_stay_refused_after_a_reset_until_they_are_restored(tmp_path):
    def work(strategy):
        model, optimizer = train(strategy)
        (saver := td.Checkpointer(tmp_path, model=model, optimizer=optimizer)).save()
        saver.wait()
        saved = model.weight.detach().clone()
        strategy.backward(model.weight.sum())
        with device.hanging():
            optimizer.step()
        torch.distributed.barrier()
        td.abort("the network is down")
        td.reset()
        model.load_state_dict({}, strict=False)
        for use in (
            model.state_dict,
            optimizer.step,
            saver.save,
            lambda: strategy.state_dict(nn.Linear(1, 1)),
        ):
            with pytest.raises(td.CollectiveAbortedError, match=r"cannot be trusted.*the network is down"):
                use()
        assert saver.restore() and torch.equal(model.state_dict()["weight"], saved)
        optimizer.step()

    pool.run(work, **NCCL)


@stand_in_only
@pytest.mark.parametrize(("hangs", "frozen"), [(True, False), (True, True), (False, False)])
def test_nccls_own_error_names_a_rank_long_before_the_timeout(tasks, hangs, frozen):
    def work(strategy):
        model, _ = train(strategy, device.hanging if strategy.rank else lambda: standin.network_cut(hangs))
        if strategy.rank and frozen:
            os.kill(os.getpid(), signal.SIGSTOP)
        strategy.state_dict(model)

    error = tasks(work, timeout=1000, **MIRRORED).error(0)
    assert isinstance(error, td.PeerLostError) and "NCCL reports an error" in str(error)
    assert error.ranks == [int(frozen)] and ("rank 1 (host" in str(error)) == frozen


def test_a_gpu_that_crashes_is_named_to_the_others(tasks):
    def work(strategy):
        model, _ = train(strategy, device.crashing if strategy.rank else device.hanging)
        strategy.state_dict(model)

    job = tasks(work, timeout=1000, **MIRRORED)
    for error in map(job.error, range(2)):
        assert error.ranks == [1] and "device-side assert" in str(error)


def test_a_transfer_that_hangs_ends_at_the_groups_timeout():
    def work(strategy):
        model, _ = train(strategy, device.hanging)
        with pytest.raises(td.CollectiveTimeoutError, match="a transfer between GPUs timed out"):
            model.state_dict()

    pool.run(lambda strategy: train(strategy) and None, **NCCL)  # a GPU's libraries take seconds to load
    pool.run(work, timeout=5, **NCCL)


def test_memory_recovery_lets_the_step_before_finish():
    def work(strategy):
        model, _ = train(strategy, behind)
        failures = iter([1 << 50] * strategy.rank)

        def step():
            if size := next(failures, 0):
                raise torch.OutOfMemoryError(f"Tried to allocate {size} bytes")
            time.sleep(0.01)

        strategy.run(step)
        return model.state_dict()["weight"].cpu()

    assert_same(pool.run(work, **NCCL), [train(Plain())[0].weight.detach()] * 2, TOLERANCE)
