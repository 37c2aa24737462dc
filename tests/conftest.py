import contextlib
import os
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torchdist as td
from tests import pool
from tests.gpu import marks
from tests.jobs import Hosts, Jobs
from tests.tasks import Tasks
from torchdist.checkpoint import ownership

# Some tests of every package, by the words in their ids.
QUICK = (
    "test_layout.py", "tests/test_variables.py", "test_its_links", "test_the_reference", "cluster/",
    "test_anywhere.py", "test_matching.py", "test_operations.py", "test_loader.py", "test_lost_rows.py",
    "test_tables.py", "test_storage.py", "test_loader_states.py", "test_rpc.py", "test_placement_and_sums",
    "test_tpu_hosts.py", "test_calls.py", "test_closing.py", "test_any_loop.py", "test_one_device_matches",
    "[2-shm-", "test_rounding_is_no_difference",
)  # fmt: skip


def pytest_configure(config):
    # Before any process starts, so that all inherit it. Each of xdist's workers has its own.
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads spin, on cores that other processes need
    torch.set_num_threads(1)
    os.environ["HOST_GPU_FAULTS"] = str(Path(folder.name, "faults"))


def gpus_needed(item):
    return max((mark.args[0] for mark in item.iter_markers("gpu")), default=0)


def pytest_runtest_setup(item):
    if (needed := gpus_needed(item)) and needed > marks.most_ranks():
        pytest.skip(f"it needs {needed} GPUs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if marks.ranks_share_the_gpu():  # the others have run without it
        items[:] = [item for item in items if gpus_needed(item) > 1]
    for item in items:
        if "jobs" in item.fixturenames or item.path.name in (
            "test_faults.py",
            "test_launch.py",
            "test_strangers.py",
            "test_preemption.py",
        ):
            item.add_marker("slow")
        elif any(words in item.nodeid for words in QUICK):
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def gpu_faults():
    """Fails a test in any of whose processes the stand-in saw a RACE or a MISMATCH. Call it to take them."""
    path = Path(os.environ["HOST_GPU_FAULTS"])

    def take():
        found = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return found

    yield take
    assert not take()


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    """Fails a test that leaks a variable or a thread, and closes what it left open."""
    environment = dict(os.environ)
    yield
    while td.has_strategy():
        td.current_strategy().close()
    ownership.release_all()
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
