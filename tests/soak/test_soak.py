"""A few of the soak's runs: the seeded property test over every strategy, feature and fault."""

import json
import os

import pytest

from tests.checkpoint.test_buckets import server  # noqa: F401
from tests.gpu.marks import gpus, stand_in_only
from tests.jobs import finish
from tests.soak.trial import Trial

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [3])
def test_drawn_features_and_faults(tmp_path, server, seed):  # noqa: F811
    assert Trial(tmp_path, seed, is_root=os.geteuid() == 0, server=server).run()


@gpus(4)
@stand_in_only
@pytest.mark.parametrize("seed", [5000])
def test_the_same_on_gpus(tmp_path, seed):
    assert Trial(tmp_path, seed, "cuda").run()


@pytest.mark.parametrize(
    ("features", "options"),
    [
        (["shard_weights", "tables", "growing", "run", "compile", "bf16"], {}),
        (["shard_update", "growing", "fp16"], {"min_replicas": 1}),
        (["tensor_parallel", "tables", "growing"], {"tensor_parallel": 2}),
    ],
    ids=str,
)
def test_verify_takes_every_feature(jobs, features, options):
    plan = {"features": features, "options": options, "faults": [], "directory": "run"}
    (jobs.folder / "plan.json").write_text(json.dumps(plan))
    script = jobs.script("from tests.soak import loop\nloop.main()")
    finish(
        jobs.start(
            "-m", "torchdist", "verify", "-n", 2 * options.get("tensor_parallel", 1), "--steps=2", script
        )
    )
