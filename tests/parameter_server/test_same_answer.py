"""Synchronous servers keep promise 1."""

import pytest
import torch

from tests import pool
from tests.embedding import growing
from tests.embedding import test_same_answer as tables
from tests.gpu.marks import gpus
from tests.strategies.loops import LOOPS, run_loop
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same, oracle

# With several replicas, torch's clipping is refused, and gradients that are rounded to float32 before they
# are summed round differently. test_training has both.
REFUSED = {"torchs_own_clipping_and_scaler", "converted_there_and_back"}


def run_loops(strategy, names):
    return {name: run_loop(strategy, name, False) for name in names}


@pytest.mark.parametrize(
    "setup",
    [
        {"ranks": 3, "servers": 2},
        {"ranks": 2, "servers": 1, "replicas_per_worker": 2},
        {"ranks": 2, "servers": 0},
        {"ranks": 1, "servers": 2},
        pytest.param({"ranks": 3, "servers": 2, "device": "cuda"}, marks=gpus(3)),
        pytest.param({"ranks": 1, "servers": 0, "device": "cuda:0"}, marks=gpus(1)),
    ],
    ids=str,
)
def test_every_loop_matches_the_plain_one(tasks, setup):
    names = [name for name in LOOPS if name not in REFUSED or setup["ranks"] == 1]
    names = names[1::4] if setup["ranks"] == 2 else names  # these setups add little to the others
    chiefs, *others = tasks(run_loops, names, **setup).results()
    assert_same(chiefs, {name: oracle(name) for name in names}, TOLERANCE)
    for result in others:
        assert_same(result, chiefs, 0)


def test_one_asynchronous_worker_of_two_replicas_matches_too(tasks):
    names = [
        name for name in LOOPS if name not in REFUSED and "lbfgs" not in name and "unprepared" not in name
    ]
    chiefs, _ = tasks(run_loops, names, servers=2, replicas_per_worker=2, consistency="async").results()
    assert_same(chiefs, {name: oracle(name) for name in names}, TOLERANCE)


def test_over_torchs_rpc(tasks):
    names = ["large_layers", "sparse_gradients", "groups_schedulers_and_clipping"]
    for result in tasks(run_loops, names, servers=2, rpc="torch").results():
        assert_same(result, {name: oracle(name) for name in names}, TOLERANCE)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("ranks", "servers", "device"), [(3, 2, "cpu"), (1, 1, "cpu"), pytest.param(2, 2, "cuda", marks=gpus(2))]
)
def test_tables_match_the_plain_loop(tasks, ranks, servers, device):
    cases = [
        (1000 * ranks + 10 * number + seed, name)
        for number, name in enumerate(tables.OPTIMIZERS)
        for seed in range(3)
    ]

    def train(strategy):
        return {case: tables.train(strategy, *case) for case in cases}

    job = tasks(train, ranks=ranks, servers=servers, device=device)
    expected = train(Plain())
    for result in job.results():
        assert_same(result, expected, TOLERANCE)


@pytest.mark.parametrize(
    ("ranks", "servers", "device"), [(2, 3, "cpu"), (1, 1, "cpu"), pytest.param(2, 2, "cuda", marks=gpus(2))]
)
def test_growing_tables_match_the_dictionary(tasks, ranks, servers, device):
    cases = list(enumerate(growing.OPTIMIZERS, 100 * ranks + 10 * servers))

    def train(strategy):
        return {case: growing.train(strategy, *case) for case in cases}

    job = tasks(train, ranks=ranks, servers=servers, device=device)
    expected = train(Plain())
    for result in job.results():
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-9)


def test_growing_tables_move_between_servers_and_ranks_by_checkpoints(tasks, tmp_path):
    case = 100, "Adam", tmp_path / "checkpoints"
    pool.run(growing.train, *case, 4, replicas=3)
    tasks(growing.train, *case, 8, ranks=2, servers=2).results()
    for result in pool.run(growing.train, *case):
        torch.testing.assert_close(result, growing.train(Plain(), *case[:2]), rtol=0, atol=1e-9)
