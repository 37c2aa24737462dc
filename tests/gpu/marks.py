"""What a test needs. `scripts/test` runs those with the `gpu` mark in an environment that has CUDA."""

import pytest

from tests.gpu import standin


def gpus(count):
    return pytest.mark.gpu(count)


stand_in_only = pytest.mark.skipif(not standin.is_active(), reason="it reads or steers the stand-in")

# Keywords for `pool.run` and `tasks`: every way that replicas use GPUs.
NCCL = {"transport": "nccl", "device": "cuda"}
ONE_GPU = {"transport": "gloo", "device": "cuda:0"}
TWO_RANKS = [
    pytest.param(NCCL, id="nccl", marks=gpus(2)),
    pytest.param(ONE_GPU, id="sharing-a-gpu", marks=gpus(1)),
]
