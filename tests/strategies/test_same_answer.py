"""Promise 1. A new strategy joins by adding its setups."""

import functools

import pytest
import torch

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, ONE_GPU, gpus
from tests.strategies.loops import LOOPS, OF_LOADERS, run_loop
from tests.strategies.plain import Plain
from tests.strategies.toy import ChiefStrategy

TOLERANCE = 1e-9

ON_EVERY_TORCH = {(1, "gloo"), (2, "shm"), (3, "gloo")}  # each count and each transport
SETUPS = [
    pytest.param(
        {"replicas": replicas, "transport": transport, "device": "cpu"},
        id=f"{replicas}-{transport}",
        marks=() if (replicas, transport) in ON_EVERY_TORCH else pytest.mark.slow,
    )
    for replicas in (1, 2, 3)
    for transport in ("shm", "gloo")
] + [
    pytest.param({"replicas": 2, **NCCL}, id="2-nccl", marks=gpus(2)),
    pytest.param({"replicas": 3, **NCCL, "strategy": "multi_worker_mirrored"}, id="3-nccl", marks=gpus(3)),
    pytest.param({"replicas": 2, **ONE_GPU}, id="2-sharing-a-gpu", marks=gpus(1)),
]
DEVICES = ["cpu", pytest.param("cuda:0", marks=gpus(1))]


@functools.cache
def oracle(name):
    return run_loop(Plain(), name, False)


def assert_same(actual, expected, tolerance, path="result"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, tolerance, f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=tolerance, msg=lambda text: f"{path}: {text}"
        )
    else:
        assert actual == expected, path


@pytest.mark.parametrize(
    ("shard_update", "name"),
    [pytest.param(False, name, id=f"whole-{name}") for name in LOOPS]
    + [pytest.param(True, name, id=f"sharded-{name}") for name in LOOPS if name not in OF_LOADERS],
)
@pytest.mark.parametrize("setup", SETUPS)
def test_replicas_match_the_plain_loop(setup, shard_update, name):
    chiefs, *others = pool.run(run_loop, name, shard_update, **setup)
    assert_same(chiefs, oracle(name), TOLERANCE)
    for result in others:
        assert_same(result, chiefs, 0)


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.filterwarnings("error::torchdist.TorchdistWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_one_device_matches_the_plain_loop(name, device):
    assert_same(run_loop(td.get_strategy("one_device", device=device), name, True), oracle(name), TOLERANCE)


@pytest.mark.parametrize("name", LOOPS)
def test_a_strategy_that_only_builds_its_parts_matches_the_plain_loop(name):
    for result in pool.run(run_loop, name, False, strategy=ChiefStrategy, device="cpu"):
        assert_same(result, oracle(name), TOLERANCE)
