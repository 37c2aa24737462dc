import contextlib
import os
import threading
import time

import pytest
import torch.distributed as dist

import torchdist as td
from tests import pool
from tests.jobs import Hosts, Jobs
from tests.tasks import Tasks


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "jobs" in item.fixturenames or item.path.name in (
            "test_faults.py",
            "test_launch.py",
            "test_preemption.py",
        ):
            item.add_marker("slow")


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
def tasks():
    """Makes jobs with parameter servers, and ends what is left of them."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Tasks(*args, **options))


@pytest.fixture
def hosts():
    with contextlib.closing(Hosts()) as hosts:
        hosts.open()
        yield hosts
