"""NCCL takes only tensors on the GPU. Here gloo stands in for it, and notes what it is handed."""

import pytest
import torch

import torchdist as td
from tests.memory import device
from torchdist import trees

pytestmark = pytest.mark.skipif(not device.is_stand_in(), reason="real GPUs run NCCL itself")


def work(first):
    from torchdist.collectives.transports import routes

    handed = []

    class Noting:
        def __init__(self, backend):
            self._backend = backend

        def __getattr__(self, name):
            def call(*args):
                handed.extend((name, tensor.device.type) for tensor in trees.tensors(args))
                return getattr(self._backend, name)(*args)

            return call

    class Nccl(routes.Gloo):
        def __init__(self, store, rank, size, place, watch):
            super().__init__(store, rank, size, "127.0.0.1", watch)
            self._backend = Noting(self._backend)

        def running_since(self):
            return None

    routes.Nccl = Nccl
    strategy = td.MirroredStrategy(device="cuda:0", transport="nccl")
    rank, group = strategy.rank, strategy.group
    for place in ("cpu", "cuda"):
        for size in (3, 300_000):
            mine = torch.full((size,), rank + 1.0).to(place)
            assert group.all_reduce(mine).cpu().tolist() == [3] * size
            assert strategy.gather(mine).cpu().tolist() == [1] * size + [2] * size
            assert group.broadcast(mine, 1).cpu().tolist() == [2] * size
            assert strategy.broadcast({"value": mine})["value"].device.type == place
    assert strategy.gather(["é" * 50_000]) == ["é" * 50_000] * 2 and strategy.reduce(rank, "sum") == 1
    model = torch.nn.Linear(300, 300, bias=False)
    torch.nn.init.constant_(model.weight, rank + 1)
    assert strategy.prepare(model).weight.cpu().unique().tolist() == [1]
    assert [batch.cpu().tolist() for batch in strategy.distribute([torch.arange(2)])] == [[rank]]
    strategy.close()
    return set(handed)


def test_it_is_handed_only_tensors_on_the_gpu():
    assert td.launch(work, device="cpu") == [{("allreduce", "cuda"), ("broadcast", "cuda")}] * 2
