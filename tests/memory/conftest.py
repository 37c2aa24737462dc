"""Those that need the CUDA allocator run in the environment that scripts/test makes for them."""

import contextlib

import pytest
import torch

from tests.memory import device

if not torch.cuda.is_available():
    collect_ignore = ["test_compaction.py", "test_evictables.py", "test_nccl_routing.py", "test_steps.py"]


@pytest.fixture
def gpu():
    """Call it with the size, in MiB."""
    with contextlib.ExitStack() as stack:
        yield lambda size, **options: stack.enter_context(device.sized(size * device.MIB, **options))


@pytest.fixture
def computer():
    with device.computing() as found:
        yield found
