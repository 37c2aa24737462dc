"""A real GPU's host runs steps ahead of it, which the stand-in's cannot. Nothing may be read too early."""

import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.gpu import device, test_costs
from tests.gpu.marks import ALONE_OR_NCCL, ONE_GPU, gpus, real_only
from tests.strategies import combined, loops
from tests.strategies.test_combinations import ON_GPUS
from tests.strategies.test_same_answer import TOLERANCE, assert_same, oracle
from torchdist import gpu

pytestmark = [gpus(1), real_only]

LOOPS = [
    "shuffled", "iterable_dataset", "nested_in_a_list", "looking_ahead", "token_mean_with_batch_norm",
    "no_sync_keeping_zeros", "groups_schedulers_and_clipping", "reloaded_after_prepare", "gan",
    "validation_in_mid_epoch", "contrastive", "large_layers",
]  # fmt: skip


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("setup", [*ALONE_OR_NCCL, pytest.param(ONE_GPU, id="gloo")])
def test_a_loop_gives_the_same_answer(setup, name):
    def work(strategy):
        with device.far_behind(2 + strategy.rank):
            return loops.run_loop(strategy, name, True)

    for result in pool.run(work, **setup):
        assert_same(result, oracle(name), TOLERANCE)


@pytest.mark.parametrize("setup", ON_GPUS)
def test_so_do_tables_checkpoints_and_fp16(tasks, tmp_path, setup):
    exact = [each for each in combined.FEATURES if each != "compile"]
    cases = [["checkpoints"], exact, [*exact, "fp16"]]

    def work(strategy):
        with device.far_behind(5):
            return [combined.with_features(strategy, features, tmp_path) for features in cases]

    for features, change in zip(cases, tasks(work, **setup).results()[0], strict=True):
        combined.check(features, change)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_batch_may_be_refilled_before_the_gpu_has_used_it(pinned):
    buffer, sums = torch.empty(1 << 20, pin_memory=pinned), []
    for batch in td.get_strategy(device="cuda:0").distribute(buffer.fill_(number) for number in range(20)):
        with torch.cuda.stream(gpu._copying_stream(batch.device)):
            device.stall(10)  # the next upload
        device.stall(20)  # and this batch's use
        sums.append(batch.mean())
    assert torch.stack(sums).tolist() == list(range(20))


def steps_ahead(source, step):
    """Whether two steady steps return while the GPU has yet to begin them."""
    stream = iter(source)
    for _ in range(test_costs.WARM):
        step(*next(stream))
    torch.cuda.synchronize()
    device.stall(1500)
    begun = torch.cuda.current_stream().record_event()
    for _ in range(2):
        step(*next(stream))
    return not begun.query()


@pytest.mark.parametrize("name", test_costs.FEATURES)
@pytest.mark.parametrize("setup", ALONE_OR_NCCL)
def test_the_host_never_waits(setup, name):
    assert all(
        pool.run(
            lambda each: test_costs.ours(each, measure=steps_ahead, **test_costs.FEATURES[name]), **setup
        )
    )


def test_a_step_that_does_wait_is_noticed():
    model = nn.Linear(6, 3).cuda()
    assert not steps_ahead(test_costs.batches(), lambda x, y: model(x.cuda()).sum().item())
