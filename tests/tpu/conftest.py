"""These run on real torch_xla, in a pytest process of their own, since importing it changes torch.

scripts/test sets the variables for four CPU devices. On a TPU VM, set PJRT_DEVICE=TPU instead.
"""

import os

import pytest

import torchdist as td
from torchdist.patches import Patches
from torchdist.strategies.tpu.runtime import Runtime

if os.environ.get("PJRT_DEVICE"):
    Runtime("local", Patches())
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def strategy():
    with td.get_strategy() as strategy:
        yield strategy
