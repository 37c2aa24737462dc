"""What a steady step with sharded weights costs a GPU, beside stock FSDP2."""

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from tests import pool
from tests.gpu import standin
from tests.gpu.marks import NCCL, gpus, stand_in_only
from tests.gpu.test_costs import batches, cost
from tests.large.loops import Tower
from tests.strategies import loops

pytestmark = [gpus(2), stand_in_only]


def measure(strategy, model, backward, source):
    """Also, for each block in a step's two passes, the NCCL calls that had begun when it was computed."""
    optimizer, begun = loops.adamw(model), []

    def note(*_):
        begun.append(standin.count("collectives"))

    def hook_gradient(module, args, output):
        note()
        output.register_hook(note)

    for block in model.blocks:
        block.up.register_forward_hook(hook_gradient)

    def step(*batch):
        x, y = (each.to(strategy.device, non_blocking=True) for each in batch)
        begun.clear()
        optimizer.zero_grad()
        backward(F.cross_entropy(model(x), y))
        optimizer.step()

    return cost(source, step) | {"begun": [each - begun[0] for each in begun]}


def test_no_wait_no_more_calls_and_the_same_prefetching():
    def work(strategy):
        stock, mesh = Tower(), DeviceMesh.from_group(torch.distributed.new_group(backend="nccl"), "cuda")
        for unit in (*stock.blocks, stock):
            fully_shard(unit, mesh=mesh)
        theirs = measure(strategy, stock, torch.Tensor.backward, batches())
        model = strategy.prepare(Tower(), shard_weights=True)
        return theirs, measure(strategy, model, strategy.backward, strategy.distribute(batches()))

    for theirs, ours in pool.run(work, **NCCL):
        assert not ours["waits"]
        assert ours["collectives"] <= theirs["collectives"] + 2
        ahead = [mine - stock for mine, stock in zip(ours["begun"], theirs["begun"], strict=True)]
        assert ahead == [0] * 3 + [ours["collectives"] - theirs["collectives"]] * 3
