"""Promise 1, in float32."""

import os

import pytest
import torch

from tests.embedding import test_same_answer as tables
from tests.strategies import combined
from tests.strategies.loops import LOOPS, run_loop
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same

FLOAT32_TOLERANCE = 1e-5
FLOAT64_TOLERANCE = 1e-7  # XLA keeps batch norm's epsilon in float32
# Each loop takes seconds to compile, so these stand for the rest unless TORCHDIST_ALL_LOOPS is set.
CHOSEN = [
    "ragged", "shuffled", "nested", "tied_weights", "window_of_tokens", "fused_adamw", "no_sync", "closure",
    "groups_schedulers_and_clipping", "torchs_own_clipping_and_scaler", "bare_backward", "batch_norm_2d",
    "instance_norm", "class_weights", "contrastive", "token_mean", "validation_in_mid_epoch", "checkpointing",
]  # fmt: skip
SHARDED = [
    "adagrad",
    "large_layers",
    "tied_weights",
    "groups_schedulers_and_clipping",
    "reloaded_after_prepare",
]
# These magnify rounding, as batch norm over two rows does, so they run in float64.
ILL_CONDITIONED = {
    "sparse_gradients", "token_mean", "token_mean_by_hand", "lbfgs", "unprepared_lbfgs", "batch_norm",
    "batch_norm_subclass", "batch_norm_untracked", "reentrant_checkpointing", "checkpointing",
    "validation_in_mid_epoch", "chief_evaluates_alone", "converted_there_and_back", "reloaded_after_prepare",
}  # fmt: skip
REFUSED = {"sparse_adam_sometimes_unused"}
NAMES = [name for name in LOOPS if name not in REFUSED] if os.environ.get("TORCHDIST_ALL_LOOPS") else CHOSEN

pytestmark = pytest.mark.filterwarnings("ignore:XLA has compiled", "ignore:Sparse invariant")


@pytest.mark.parametrize(
    ("name", "shard_update"), [(name, False) for name in NAMES] + [(name, True) for name in SHARDED]
)
def test_loops_match_the_plain_one(strategy, name, shard_update):
    dtype, tolerance = (
        (torch.float64, FLOAT64_TOLERANCE) if name in ILL_CONDITIONED else (torch.float32, FLOAT32_TOLERANCE)
    )
    assert_same(
        run_loop(strategy, name, shard_update, dtype), run_loop(Plain(), name, False, dtype), tolerance
    )


@pytest.mark.parametrize("optimizer", ["td.SGD nesterov", "td.RowwiseAdagrad", "td.Adam", "torch.AdamW"])
def test_tables_match_the_plain_loop(strategy, optimizer):
    seed = 40 + list(tables.OPTIMIZERS).index(optimizer)
    assert_same(tables.train(strategy, seed, optimizer), tables.train(Plain(), seed, optimizer), TOLERANCE)


@pytest.mark.parametrize("features", [each for each in combined.CASES if "fp16" not in each], ids="+".join)
def test_each_feature_alone_and_all_together(strategy, tmp_path, features):
    combined.check(features, combined.with_features(strategy, features, tmp_path, backend="openxla"))
