"""Sharded weights follow a change of ranks: from a surviving copy if there is one, or else a checkpoint."""

import itertools

import pytest

from tests.elastic.runs import Run
from tests.gpu.marks import NCCL, gpus
from torchdist.checkpoint import shards

KILL = "SIGKILL"
HSDP, FSDP = {"shard_weights": 2}, {"shard_weights": True}


@pytest.mark.parametrize("options", [{}, pytest.param(NCCL, marks=gpus(4))], ids=["cpu", "gpu"])
def test_a_surviving_copy_is_used_and_then_a_checkpoint(jobs, options):
    faults = [["0", 5, "backward"], ["2", 13, "forward"], ["3", 19, "update"]]
    run = Run(jobs, 4, faults=[[*each, KILL] for each in faults], prepare=HSDP, options=options)
    assert run.survive(1) == [[4, 0], [3, 4], [2, 8], [1, 16]]
    assert run.output().count("the newest checkpoint, since model is spread over the ranks") == 2


def test_a_joiner_gets_its_shards_from_the_members(jobs):
    run = Run(jobs, 1, faults=[["0", 8, "forward", "await a joiner"]], prepare=FSDP, every=100, restores=True)
    run.join("new")
    assert run.survive(0, "new") == [[1, 0], [2, 10]]
    assert [each.name for each in (run.folder / "run").glob("0*")] == ["000001-step-0"]


@pytest.mark.parametrize(("prepare", "saves"), [(HSDP, 1), (FSDP, 2)], ids=["a copy stays", "none does"])
def test_a_rank_leaves_with_nothing_repeated(jobs, prepare, saves):
    run = Run(jobs, 4, faults=[["1", 5, "forward", "SIGTERM"]], prepare=prepare, every=100)
    assert run.survive(0, 2, 3) == [[4, 0], [3, 6]]
    assert len(list((run.folder / "run").glob("0*"))) == saves


def test_a_death_while_the_shards_move_goes_back_to_a_checkpoint(jobs):
    run = Run(jobs, 4, faults=[["3", 11, "forward", KILL], ["0", 0, "moving shards", KILL]], prepare=HSDP)
    assert run.survive(1, 2) == [[4, 0], [2, 8]]


def test_some_ranks_make_a_copy_only_with_every_shard_of_every_model():
    held = [[[2, rank % 2], [3, rank % 3]] for rank in range(6)]
    for ranks in (each for count in range(1, 7) for each in itertools.combinations(range(6), count)):
        is_whole = len({each % 2 for each in ranks}) == 2 and len({each % 3 for each in ranks}) == 3
        assert shards.cover_every_shard(held[each] for each in ranks) == is_whole
