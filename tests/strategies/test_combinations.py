"""Every cell of docs/combinations.md but the TPU's, which tests/tpu has."""

import random

import pytest

from tests.strategies import combined
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same

SETUPS = {
    "one_device": {"strategy": "one_device", "ranks": 1, "servers": 0},
    "mirrored": {"strategy": "mirrored", "servers": 0},
    "multi_worker_mirrored": {"strategy": "multi_worker_mirrored", "servers": 0, "transport": "gloo"},
    "parameter_server": {"servers": 2},
    "parameter_server async": {"consistency": "async", "replicas_per_worker": 2},  # one worker, to compare
}


@pytest.mark.parametrize("name", SETUPS)
def test_each_feature_alone_and_all_together(tasks, tmp_path, name):
    def work(strategy):
        return [combined.with_features(strategy, features, tmp_path) for features in combined.CASES]

    for features, change in zip(combined.CASES, tasks(work, **SETUPS[name]).results()[0], strict=True):
        combined.check(features, change)


@pytest.mark.parametrize("seed", range(6))
def test_drawn_models_loaders_and_replicas(tasks, seed):
    draw, seeds = random.Random(seed), range(100 * seed, 100 * seed + 6)
    setup = {"servers": draw.randint(1, 2)} if seed % 2 else {"strategy": "mirrored", "servers": 0}
    job = tasks(
        lambda strategy: [combined.run_drawn(strategy, each) for each in seeds],
        ranks=draw.randint(2, 5),
        **setup,
    )
    expected = [combined.run_drawn(Plain(), each) for each in seeds]
    for result in job.results():
        assert_same(result, expected, TOLERANCE)
