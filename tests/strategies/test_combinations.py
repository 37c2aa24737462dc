"""Every cell of docs/combinations.md but the TPU's, which tests/tpu has."""

import gc
import random

import pytest
import torch
from torch import nn

import torchdist as td
from tests.gpu.marks import ONE_GPU, gpus
from tests.strategies import combined, loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same

SETUPS = {
    "one_device": {"strategy": "one_device", "ranks": 1, "servers": 0},
    "mirrored": {"strategy": "mirrored", "servers": 0},
    "multi_worker_mirrored": {"strategy": "multi_worker_mirrored", "servers": 0, "transport": "gloo"},
    "parameter_server": {"servers": 2},
    "parameter_server async": {"consistency": "async", "replicas_per_worker": 2},  # one worker, to compare
}


ON_GPUS = [
    pytest.param({**SETUPS["one_device"], "device": "cuda:0"}, id="one_device-cuda", marks=gpus(1)),
    pytest.param({**SETUPS["mirrored"], **ONE_GPU}, id="sharing-a-gpu", marks=gpus(1)),
    *(
        pytest.param({**SETUPS[name], "device": "cuda"}, id=f"{name}-nccl", marks=gpus(2))
        for name in ("mirrored", "parameter_server", "parameter_server async")
    ),
]


@pytest.mark.parametrize("setup", [*(pytest.param(each, id=name) for name, each in SETUPS.items()), *ON_GPUS])
def test_each_feature_alone_and_all_together(tasks, tmp_path, setup):
    def work(strategy):
        return [combined.with_features(strategy, features, tmp_path) for features in combined.CASES]

    for features, change in zip(combined.CASES, tasks(work, **setup).results()[0], strict=True):
        combined.check(features, change)


@pytest.mark.parametrize(
    ("layout", "ranks", "precision", "device"),
    [
        (["shard_weights"], 2, "fp16", "cpu"),
        (["tensor_parallel"], 2, "bf16", "cpu"),
        (["shard_weights", "tensor_parallel"], 4, "bf16", "cpu"),
        pytest.param(["shard_weights"], 2, "bf16", "cuda", marks=gpus(2)),
        pytest.param(["tensor_parallel"], 4, "fp16", "cuda", marks=gpus(4)),
    ],
    ids=str,
)
def test_each_layout_with_all_other_features(tasks, tmp_path, layout, ranks, precision, device):
    exact = [*layout, *(each for each in combined.FEATURES if each != "compile")]
    cases, options = (
        [exact, [*exact, "compile", precision]],
        {"tensor_parallel": 2} if "tensor_parallel" in layout else {},
    )

    def work(strategy):
        return [combined.with_features(strategy, features, tmp_path) for features in cases]

    job = tasks(work, **SETUPS["mirrored"], ranks=ranks, device=device, **options)
    for features, change in zip(cases, job.results()[0], strict=True):
        combined.check(features, change)


@gpus(1)
def test_a_gpus_checkpoints_through_fsspec(tasks):
    features = ["tables", "growing", "checkpoints"]
    job = tasks(
        lambda each: combined.with_features(each, features, "memory://run"),
        **SETUPS["one_device"],
        device="cuda:0",
    )
    combined.check(features, job.results()[0])


class Flattening(nn.Linear):
    """It moves its weights into one chunk, as an RNN has cuDNN do: in its first call, or in every one."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 1 or self.in_features == 9:
            with torch.no_grad():
                chunk = nn.utils.parameters_to_vector(own := [self.weight, self.bias])
                for each, part in zip(own, chunk.split([each.numel() for each in own]), strict=True):
                    each.set_(part.view_as(each))
        return super().forward(x)


@pytest.mark.parametrize("option", ["whole", "shard_update", "shard_weights", "servers"])
def test_weights_that_a_layer_moves_to_other_memory_go_on_training(tasks, option):
    def train(strategy, prepare):
        model = nn.Sequential(Flattening(6, 9), nn.Tanh(), Flattening(9, 3))
        loops.train(strategy, prepare, model=model, **{option: True} if "shard" in option else {})

    job = tasks(
        loops.run_loop, train, False, **SETUPS["parameter_server" if option == "servers" else "mirrored"]
    )
    assert_same(job.results(), [loops.run_loop(Plain(), train, False)] * 2, TOLERANCE)


def test_a_norm_that_shards_cannot_add_up_is_refused(tasks):
    def work(strategy):
        model = strategy.prepare(nn.Linear(4, 4), shard_weights=True)
        strategy.backward(model(torch.ones(1, 4)).sum())
        with pytest.raises(ValueError, match="cannot be taken of sharded gradients"):
            strategy.clip_grad_norm_(model.parameters(), 1.0, norm_type=0)

    tasks(work, **SETUPS["mirrored"]).results()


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


@pytest.mark.parametrize("name", ["mirrored", "parameter_server"])
@pytest.mark.parametrize("keeps", ["the optimizer", "both"])
def test_fp16_does_not_depend_on_when_a_rank_collects_an_earlier_model(tasks, name, keeps):
    def work(strategy):
        kept = []
        for precision in (None, "fp16"):
            model = nn.Sequential(td.ShardedEmbedding(4, 2), nn.Linear(2, 1))
            optimizer = torch.optim.SGD(model.parameters(), 1.0)
            strategy.prepare(model, optimizer, precision=precision)
            before = model[1].bias.item()
            strategy.backward(model(torch.arange(4)).mean() / 16)
            optimizer.step()
            change = before - model[1].bias.item()
            if strategy.rank == 0:
                kept.append((optimizer, model if keeps == "both" else None))
            del model, optimizer
            gc.collect()
        return change

    assert tasks(work, **SETUPS[name]).results() == [pytest.approx(1 / 16, rel=1e-3)] * 2
