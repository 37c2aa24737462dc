import contextlib
import os
import threading
import time

import pytest
import torch.distributed as dist

import torchdist as td
from tests import pool
from tests.jobs import Hosts, Jobs


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    """Fails a test that leaks a variable or a thread, and closes what it left open."""
    environment = dict(os.environ)
    yield
    while td.has_strategy():
        td.current_strategy().close()
    td.abort("the test is over")
    td.reset()
    deadline = time.monotonic() + 3
    while (threads := [t.name for t in threading.enumerate() if t.name.startswith("torchdist")]) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.005)
    assert not threads
    assert not dist.is_initialized()
    changed = {key for key in {*environment, *os.environ} if environment.get(key) != os.environ.get(key)}
    # torch sets variables of its own when its compiler is first imported.
    assert not {key for key in changed if not key.startswith(("PYTEST_", "TORCHINDUCTOR_", "KMP_"))}


@pytest.fixture(autouse=True, scope="session")
def pools():
    yield
    pool.close_all()


@pytest.fixture
def jobs(tmp_path):
    with contextlib.closing(Jobs(tmp_path)) as jobs:
        yield jobs


@pytest.fixture
def hosts():
    with contextlib.closing(Hosts()) as hosts:
        hosts.open()
        yield hosts
