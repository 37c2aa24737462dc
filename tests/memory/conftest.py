"""Those that need the CUDA allocator run in the environment that scripts/test makes for them."""

import contextlib

import pytest

from tests.memory import device


@pytest.fixture
def gpu():
    """Call it with the size, in MiB."""
    with contextlib.ExitStack() as stack:
        yield lambda size, **options: stack.enter_context(device.sized(size * device.MIB, **options))


@pytest.fixture
def computer():
    with device.computing() as found:
        yield found
