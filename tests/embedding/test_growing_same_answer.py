"""Tables that grow, against a plain dictionary in one process."""

import pytest
import torch

import torchdist as td
from tests import pool
from tests.embedding.growing import OPTIMIZERS, train
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import DEVICES, SETUPS
from torchdist.embedding import kernels


def assert_same(found, expected, seed):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9, msg=lambda text: f"seed {seed}: {text}")


def with_reference_kernels(strategy, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "for_tensor", lambda tensor: kernels.reference)
        return train(strategy, *arguments)


@pytest.mark.parametrize("setup", SETUPS)
def test_they_match_the_dictionary(setup):
    first = 20 * setup["replicas"] + 10 * (setup["transport"] == "shm")
    for seed, optimizer in enumerate(OPTIMIZERS, first):
        expected = train(Plain(), seed, optimizer)
        for result in pool.run(train if seed % 4 else with_reference_kernels, seed, optimizer, **setup):
            assert_same(result, expected, seed)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("seed", "optimizer"), list(enumerate(OPTIMIZERS)))
def test_on_one_device(seed, optimizer, device):
    assert_same(train(td.get_strategy(device=device), seed, optimizer), train(Plain(), seed, optimizer), seed)


@pytest.mark.parametrize(
    ("seed", "optimizer", "before", "after", "device"),
    [
        (100, "Adam", 2, 3, "cpu"),
        (101, "RowwiseAdagrad", 3, 1, "cpu"),
        (102, "nesterov", 1, 2, "cpu"),
        (103, "Adagrad", 3, 3, "cpu"),
        pytest.param(104, "Adam", 2, 3, "cuda", marks=pytest.mark.gpu(3)),
    ],
)
def test_a_checkpoint_resumes_on_another_number_of_ranks(tmp_path, seed, optimizer, before, after, device):
    pool.run(train, seed, optimizer, tmp_path, 6, replicas=before, device=device)
    for result in pool.run(train, seed, optimizer, tmp_path, replicas=after, device=device):
        assert_same(result, train(Plain(), seed, optimizer), seed)
