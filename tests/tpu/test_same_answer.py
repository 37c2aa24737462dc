"""Promise 1, in float32. Nearly every loop ends its epochs with fewer rows than there are devices."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td
from tests.embedding import test_same_answer as tables
from tests.strategies import combined, loops
from tests.strategies.loops import LOOPS, OF_LOADERS, run_loop
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same
from torchdist.status import command as status

FLOAT32_TOLERANCE = 1e-5
FLOAT64_TOLERANCE = 1e-7  # XLA keeps batch norm's epsilon in float32
# These magnify rounding, as batch norm over two rows does, so they run in float64.
ILL_CONDITIONED = {
    "sparse_gradients", "token_mean", "token_mean_by_hand", "lbfgs", "unprepared_lbfgs", "batch_norm",
    "batch_norm_subclass", "batch_norm_untracked", "reentrant_checkpointing", "checkpointing",
    "validation_in_mid_epoch", "chief_evaluates_alone", "converted_there_and_back", "reloaded_after_prepare",
}  # fmt: skip
REFUSED = {"sparse_adam_sometimes_unused"}
# These compile at every step and take minutes each, so they run only if TORCHDIST_ALL_LOOPS is set.
LEFT_OUT = set() if os.environ.get("TORCHDIST_ALL_LOOPS") else {"lbfgs", "unprepared_lbfgs", "rprop"}
NAMES = [name for name in LOOPS if name not in REFUSED | LEFT_OUT]

pytestmark = pytest.mark.filterwarnings("ignore:XLA has compiled", "ignore:Sparse invariant")


@pytest.mark.parametrize(
    ("shard_update", "name"),
    [pytest.param(False, name, id=f"whole-{name}") for name in NAMES]
    + [pytest.param(True, name, id=f"sharded-{name}") for name in NAMES if name not in OF_LOADERS],
)
def test_loops_match_the_plain_one(strategy, name, shard_update):
    dtype, tolerance = (
        (torch.float64, FLOAT64_TOLERANCE) if name in ILL_CONDITIONED else (torch.float32, FLOAT32_TOLERANCE)
    )
    assert_same(
        run_loop(strategy, name, shard_update, dtype), run_loop(Plain(), name, False, dtype), tolerance
    )


@pytest.mark.parametrize("name", ["convolutions", "tied and clipped"])
def test_sharded_weights_match_the_plain_loop(strategy, name):
    def tied_and_clipped(strategy, prepare):
        model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))
        model[3].weight = model[1].weight
        model, optimizer = prepare(model, loops.sgd(model))
        for batch in loops.epochs(strategy, loops.loader()):
            optimizer.zero_grad()
            strategy.backward(loops.classify(model, batch))
            strategy.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()

    loop = "batch_norm_2d" if name == "convolutions" else tied_and_clipped
    found = run_loop(strategy, loop, False, torch.float32, {"shard_weights": True})
    assert_same(found, run_loop(Plain(), loop, False, torch.float32), FLOAT32_TOLERANCE)


@pytest.mark.parametrize("optimizer", tables.OPTIMIZERS)
@pytest.mark.parametrize("shard_update", [False, True], ids=["whole", "sharded"])
def test_tables_match_the_plain_loop(strategy, optimizer, shard_update):
    seed = 40 + list(tables.OPTIMIZERS).index(optimizer)
    found = tables.train(strategy, seed, optimizer, shard_update=shard_update)
    assert_same(found, tables.train(Plain(), seed, optimizer), TOLERANCE)


@pytest.mark.parametrize("sharded", ["both", "one", "neither"])
@pytest.mark.parametrize("shard_update", [False, True], ids=["whole", "sharded"])
def test_two_tables_and_batches_that_do_not_divide(strategy, sharded, shard_update):
    def recommend(strategy, prepare):
        ours = 0 if isinstance(strategy, Plain) else ["neither", "one", "both"].index(sharded)
        kinds = [
            td.ShardedEmbeddingBag if ours else nn.Embedding,
            [nn.Embedding, td.ShardedEmbedding][ours > 1],
        ]
        seen, user = (
            kind.from_pretrained(torch.randn(rows, 3), freeze=False)
            for kind, rows in zip(kinds, (29, 16), strict=True)
        )
        model = nn.ModuleDict({"user": user, "seen": seen, "head": nn.Linear(3, 4)})
        model, optimizer = prepare(model, torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-3))
        rows = TensorDataset(torch.randint(16, (21,)), torch.randint(29, (21, 5)), torch.randint(4, (21, 1)))
        batches = [each.tolist() for each in torch.arange(21).split([10, 1, 2, 3, 5])]
        for users, items, y in strategy.distribute(DataLoader(rows, batch_sampler=batches)):
            optimizer.zero_grad()
            logits = model.head(user(users) * (seen(items) if ours else seen(items).mean(1)))
            strategy.backward(-F.log_softmax(logits, 1).gather(1, y).mean())
            strategy.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    found, expected = run_loop(strategy, recommend, shard_update), run_loop(Plain(), recommend, False)
    assert_same(found, expected, FLOAT64_TOLERANCE)


FIXED = [each for each in combined.FEATURES if each != "growing"]
CASES = [
    *([each] for each in FIXED),
    FIXED,
    ["bf16"],
    ["bf16", *FIXED],
    ["bf16", "shard_weights", *FIXED[1:]],
]


def test_a_table_that_grows_is_refused(strategy):
    with pytest.raises(ValueError, match="num_embeddings"):
        td.ShardedEmbedding(None, 4)


@pytest.mark.parametrize("features", CASES, ids="+".join)
def test_each_feature_alone_and_all_together(strategy, tmp_path, features):
    combined.check(features, combined.with_features(strategy, features, tmp_path, backend="openxla"))


def test_checkpoints_through_fsspec(strategy, tmp_path):
    features = ["shard_update", "tables", "checkpoints"]
    combined.check(features, combined.with_features(strategy, features, f"memory://{tmp_path.name}"))


def test_status_shows_the_steps(strategy):
    def steps():
        (job,) = [job for job in status.jobs() if job["pid"] == os.getpid()]
        return job["ranks"][0]["step"]

    before = steps()
    combined.with_features(strategy, [], None)
    assert steps() == before + 6
