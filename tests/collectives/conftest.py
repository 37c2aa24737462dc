import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchdist as td
from tests import pool
from tests.gpu.marks import gpus, most_ranks, ranks_share_the_gpu

TRANSPORTS = ["shm", "gloo", pytest.param("nccl", marks=gpus(2))]
_names = itertools.count()


class Seat:
    """What a test's function gets in each member: its rank, and a way to make groups."""

    def __init__(self, rank, size, transport, name, meet):
        self.rank, self.size, self.meet = rank, size, meet
        self._transport, self._name = transport, name
        self.device = torch.device(
            f"cuda:{rank % torch.cuda.device_count()}" if transport == "nccl" else "cpu"
        )

    def group(self, key="", size=None, rank=None, timeout=30):
        size, rank = size or self.size, self.rank if rank is None else rank
        return td.Group(f"{self._name}{key}", size, rank, transport=self._transport, timeout=timeout)

    def tensor(self, values, **options):
        return torch.tensor(values, device=self.device, **options)


def _in_process(strategy, function, transport, name):
    # The default group is apart from ours, so it still works after an abort.
    return function(Seat(strategy.rank, strategy.world_size, transport, name, torch.distributed.barrier))


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(params=["threads", "processes"])
def members(request, transport):
    """Runs a function in each of `size` members, and returns the results by rank."""

    def run(function, size=2):
        if transport == "nccl" and (
            size > most_ranks() or (request.param == "threads" and ranks_share_the_gpu())
        ):
            pytest.skip(f"NCCL needs {size} GPUs")
        name = f"test {next(_names)}"
        if request.param == "processes":
            return pool.run(_in_process, function, transport, name, replicas=size, device="cpu")
        meeting = threading.Barrier(size, timeout=30)
        with ThreadPoolExecutor(size) as executor:
            seats = [Seat(rank, size, transport, name, meeting.wait) for rank in range(size)]
            return list(executor.map(function, seats))

    return run
