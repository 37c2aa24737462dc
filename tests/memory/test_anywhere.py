"""What needs no CUDA allocator."""

import json
import pickle
import random

import pytest
import torch

from torchdist import memory
from torchdist.cli import main
from torchdist.memory.heap import MIB, Block, Heap, Pool, Segment
from torchdist.memory.planning import Planner, Request

LARGE = Pool(0, False)


def test_on_a_cpu_everything_is_harmless():
    tensor, loads = torch.ones(2), []
    handle = memory.evictable(lambda: loads.append(1) or tensor)
    assert not handle.loaded
    with memory.auto_defrag(), handle as first, handle as second, memory.parked(torch.nn.ReLU()) as layer:
        assert memory.run(torch.add, first, other=layer(second)).tolist() == [2, 2]
    with memory.cuda_graph(torch.neg, tensor) as replay:
        assert replay(memory.pin(tensor)).tolist() == [-1, -1]
    assert loads == [1] and memory.report("cpu").reserved == memory.defragment("cpu").moved_bytes == 0
    for wrong in (memory.pin, memory.evictable, memory.parked):
        with pytest.raises(TypeError, match="not int"):
            wrong(3)


def heap_of(*segments, unreserved=0):
    """Sizes in MiB, negative for holes."""
    made, address = [], 0
    for sizes in segments:
        blocks = []
        for size in sizes:
            blocks.append(Block(address, abs(size) * MIB, max(size, 0) * MIB))
            address += abs(size) * MIB
        made.append(Segment(blocks[0].address, address - blocks[0].address, LARGE, False, blocks))
    return Heap(made, unreserved * MIB)


@pytest.mark.parametrize(
    ("heap", "cost"),
    [
        (heap_of([-30, 25, -30, 40, -30, 2, -30]), (2, False)),
        (heap_of([-20, 50, -20, 45, -25]), (95, True)),
        (heap_of([-35, 20, -35], [100], unreserved=20), (20, False)),
        (heap_of([30, -20], [25, -25], [5, -35], unreserved=5), (30, True)),
        (heap_of([30, -20], [25, -25]), None),
    ],
)
def test_the_plan_moves_the_least(heap, cost):
    plan = Planner(heap, {block.address for block in heap.blocks()}).cheapest(
        Request(LARGE, 60 * MIB, 60 * MIB)
    )
    assert (plan and (plan.cost[0] // MIB, plan.cost[1])) == cost


def snapshot(*sizes):
    blocks = [
        {"size": abs(size) * MIB, "state": "inactive" if size < 0 else "active_allocated"} for size in sizes
    ]
    segment = {
        "device": 0,
        "address": 0,
        "total_size": sum(map(abs, sizes)) * MIB,
        "stream": 0,
        "segment_type": "large",
        "blocks": blocks,
    }
    return {"segments": [segment], "device_traces": [[]]}


@pytest.mark.parametrize(
    ("sizes", "verdict"), [((-20, 20, -20, 20), "fragmentation"), ((60, -20), "no fragmentation")]
)
def test_a_snapshot_without_a_history(tmp_path, capsys, sizes, verdict):
    (path := tmp_path / "snapshot").write_bytes(pickle.dumps(snapshot(*sizes)))
    assert main(["memory", "--json", str(path)]) == 0
    assert json.loads(capsys.readouterr().out)["devices"][0]["verdict"] == verdict


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_damaged_and_hostile_snapshots_are_refused(tmp_path, capsys):
    whole, path = pickle.dumps(snapshot(-20, 20)), tmp_path / "snapshot"
    repeated = snapshot(*[1] * 2000)
    repeated["segments"] *= 2000
    for data in (
        b"",
        whole[:-9],
        random.Random(0).randbytes(100),
        pickle.dumps(Touches(tmp_path / "touched")),
        pickle.dumps({"segments": [{"blocks": "\x1b[2J"}]}),
        pickle.dumps(repeated),
        b"\x80\x04Nr\xff\xff\xff\x7f.",  # a memo of 32 GB
        b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.",  # a key nested too deep to hash
    ):
        path.write_bytes(data)
        assert main(["memory", str(path)]) == 1
        assert "is refused as an allocator snapshot" in capsys.readouterr().err
    assert not (tmp_path / "touched").exists() and main(["memory", str(tmp_path)]) == 1
