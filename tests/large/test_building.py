"""`strategy.building()`."""

import copy
import re
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, gpus
from tests.large.loops import tiny_llama
from tests.strategies.test_same_answer import assert_same


class Wide(nn.Module):
    """Its constructor draws, copies, converts, ties, reads and overwrites weights."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(300, 150), nn.Linear(150, 300)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList([first := nn.Linear(150, 150), copy.deepcopy(first), nn.Linear(150, 150)])
        nn.init.orthogonal_(self.blocks[2].weight)
        self.blocks[1].weight.data = self.blocks[1].weight * 2
        self.register_buffer("noise", torch.randn(3), persistent=False)
        self.register_buffer("total", self.blocks[2].weight.detach().sum())
        self.convolution = nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last)
        nn.init.normal_(self.convolution.weight)
        self.double()

    def forward(self, x):
        return self.head(self.blocks[0](self.embedding(x)))


@pytest.mark.parametrize("shards", [True, False])
@pytest.mark.parametrize(
    "setup", [{"device": "cpu", "replicas": 3}, pytest.param(NCCL, marks=gpus(2))], ids=str
)
def test_the_weights_and_later_draws_are_one_processs(setup, shards):
    def work(strategy):
        torch.manual_seed(strategy.rank)
        with strategy.building():
            model = Wide()
        drawn = torch.rand(2)
        model = strategy.prepare(model, shard_weights=shards)
        assert model.head.weight is model.embedding.weight
        return [
            {key: each.cpu() for key, each in strategy.state_dict(model).items()},
            model.noise.cpu(),
            drawn,
        ]

    results = pool.run(work, **setup)
    torch.manual_seed(0)
    plain = Wide()
    assert_same(results, [[dict(plain.state_dict()), plain.noise, torch.rand(2)]] * len(results), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_from_pretrained(tmp_path, dtype):
    transformers = pytest.importorskip("transformers")
    (plain := tiny_llama()).resize_token_embeddings(4000, mean_resizing=False)
    plain.save_pretrained(tmp_path)

    def work(strategy):
        with strategy.building():
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
        model = strategy.prepare(model, shard_weights=True)
        return dict(strategy.state_dict(model))

    assert_same(pool.run(work, device="cpu"), [dict(plain.to(dtype).state_dict())] * 2, 0)


def own_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_no_rank_holds_the_model():
    def work(strategy):
        strategy.prepare(nn.Linear(2, 2), shard_weights=True)  # for the imports
        start, seen, is_over = own_bytes(), [], threading.Event()

        def watch():
            while not is_over.wait(0.002):
                seen.append(own_bytes())

        (watcher := threading.Thread(target=watch)).start()
        try:
            with strategy.building():
                model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(48)))
            strategy.prepare(model, shard_weights=True)
        finally:
            is_over.set()
            watcher.join()
        return (max(seen) - start) / (48 << 22)

    assert max(pool.run(work, replicas=4, device="cpu")) < 1 / 4 + 1 / 4


def test_ranks_that_build_other_models_are_refused():
    def work(strategy):
        with pytest.raises(td.CollectiveError, match="building"), strategy.building():
            model = nn.Linear(200, 200 + strategy.rank)
        td.reset()
        return model.out_features

    pool.run(work, device="cpu")
