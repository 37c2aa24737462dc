"""What a test needs. `scripts/test` runs those with the `gpu` mark in an environment that has CUDA."""

import os

import pytest
import torch

from tests.gpu import standin


def gpus(count):
    return pytest.mark.gpu(count)


def ranks_share_the_gpu():
    """Whether tests/gpu/sharing is in force."""
    return "RANKS_SHARE_THE_GPU" in os.environ


def most_ranks():
    """That NCCL takes."""
    return 4 if ranks_share_the_gpu() else torch.cuda.device_count()


real_only = pytest.mark.skipif(standin.is_active(), reason="the stand-in cannot show it")
stand_in_only = pytest.mark.skipif(not standin.is_active(), reason="it reads or steers the stand-in")

# Keywords for `pool.run` and `tasks`: every way that replicas use GPUs.
NCCL = {"transport": "nccl", "device": "cuda"}
ONE_GPU = {"transport": "gloo", "device": "cuda:0"}
TWO_RANKS = [
    pytest.param(NCCL, id="nccl", marks=gpus(2)),
    pytest.param(ONE_GPU, id="sharing-a-gpu", marks=gpus(1)),
]
ALONE = {"replicas": 1, "device": "cuda:0"}
ALONE_OR_NCCL = [pytest.param(ALONE, id="alone"), pytest.param(NCCL, id="nccl", marks=gpus(2))]
