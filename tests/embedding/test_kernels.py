"""Numba's kernels, torch's operations and Triton's programs against each other."""

import importlib.util
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.embedding import kernel_cases
from tests.gpu.marks import gpus, real_only, stand_in_only
from torchdist.embedding import kernels
from torchdist.embedding.kernels import compiled, reference
from torchdist.embedding.kernels.forms import Cuts


def requests_of(routed):
    """For each owner and feature, its requests' ids and bags, in any order; and each bag's counts."""
    counts = routed.counts[:-1].view(-1, 3)
    ids, links = iter(routed.requests.ids.tolist()), iter(routed.by_request.ids.tolist())
    sizes, order = (
        zip(routed.requests.lengths.tolist(), routed.by_request.lengths.tolist(), strict=False),
        iter(routed.order.tolist()),
    )
    found = [
        sorted(
            ([(next(ids), next(order)) for _ in range(length)], [next(links) for _ in range(repeats)])
            for length, repeats in (next(sizes) for _ in range(requests))
        )
        for _, requests, _ in counts.tolist()
    ]
    return counts.tolist(), found, routed.by_bag.lengths.tolist(), routed.sizes.tolist()


def test_both_ways_of_routing_agree_and_see_the_same_faults():
    for seed in range(400):
        draw = random.Random(seed)
        shards = draw.choice([1, 2, 5])
        features, rank = kernel_cases.draw_features(draw, shards), draw.randrange(shards)
        if seed >= 300:  # every bag goes whole
            features = [
                each._replace(kind=each.kind or Cuts.EVEN, target=draw.randrange(shards), dropped=None)
                for each in features
            ]
        if seed % 3 == 0 and len(
            spoilt := draw.choice(
                [each for one in features for each in (one.ids, one.cuts) if each is not None]
            )
        ):
            spoilt[draw.randrange(len(spoilt))] += draw.choice([-1, 1, 2**62])
        features = [
            each._replace(cuts=each.cuts * 0) if not each.bags and each.cuts is not None else each
            for each in features
        ]
        ours, theirs = (module.route(features, shards, rank, True) for module in (compiled, reference))
        assert ours.counts[-1] == theirs.counts[-1], seed
        if not ours.counts[-1]:
            assert requests_of(ours) == requests_of(theirs), seed
            assert seed < 300 or torch.equal(ours.by_bag.ids, theirs.by_bag.ids), seed


@pytest.mark.parametrize("module", [compiled, reference])
def test_the_index_reserves_no_key(module):
    kernel_cases.check_index(module, "cpu")


@gpus(1)  # for the environment that has Triton. It uses no GPU
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_tritons_programs_without_a_gpu(mode, tmp_path):
    """Each in a process of its own, since Triton chooses its interpreter as it is imported."""
    variables = {"TRITON_INTERPRET": str(int(mode == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.embedding.kernel_cases", mode]
    subprocess.run(command, env=os.environ | variables, cwd=Path(__file__).parents[2], check=True)


@gpus(1)
@real_only
def test_tritons_programs_on_a_gpu():
    module = kernels.for_tensor(torch.empty(0, device="cuda"))
    assert module is not reference
    kernel_cases.check_index(module, "cuda")
    with pytest.MonkeyPatch.context() as patch:  # keys that wait for admission are on the host
        patch.setattr(kernel_cases, "using", lambda module: kernel_cases.contextlib.nullcontext())
        kernel_cases.check_training(module, "cuda")


@gpus(1)
@real_only
@pytest.mark.parametrize("width", [5, 64, 200])
def test_frequent_ids_and_long_bags_on_a_gpu(width):
    """Thousands of programs run at once, and every run must give the same bits."""
    first, second = (kernel_cases.check_long_sums("cuda", 100_000, width) for _ in range(2))
    assert all(map(torch.equal, first, second))


@gpus(1)
@stand_in_only
def test_torchs_operations_serve_where_triton_cannot_launch(monkeypatch, caplog):
    monkeypatch.delenv("TORCHDIST_TRITON")
    assert kernels._for_gpu.__wrapped__(torch.device("cuda", 0)) is reference
    assert "Triton cannot be used" in caplog.text
