"""cuDNN, flash attention, inductor and CUDA graphs, none of which the stand-in has."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests import pool
from tests.gpu.marks import ALONE, ALONE_OR_NCCL, NCCL, ONE_GPU, gpus, real_only
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same
from torchdist import memory

pytestmark = [gpus(1), real_only]

LAYOUTS = [
    pytest.param(ALONE, {}, id="alone"),
    pytest.param(ONE_GPU, {"shard_update": True}, id="gloo-shard_update"),
    pytest.param(NCCL, {}, id="nccl", marks=gpus(2)),
    pytest.param(NCCL, {"shard_update": True}, id="nccl-shard_update", marks=gpus(2)),
    pytest.param(NCCL, {"shard_weights": True}, id="nccl-shard_weights", marks=gpus(2)),
]


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(2, 5, 2, batch_first=True, bidirectional=True), nn.Linear(10, 3)

    def forward(self, x):
        return self.head(self.rnn(x.view(-1, 3, 2))[0][:, -1])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(("setup", "options"), LAYOUTS)
def test_cudnns_rnns_keep_their_weights_in_one_chunk(setup, options, kind):
    def train(strategy, prepare):
        def loss(model, batch):
            memory.defragment() if len(batch[0]) == 1 else None
            return loops.classify(model, batch)

        with warnings.catch_warnings():
            if "shard_weights" not in options:  # FSDP2 gathers each weight by itself
                warnings.filterwarnings("error", "RNN module weights")
            loops.train(strategy, prepare, model=Recurrent(kind), loss=loss, **options)

    expected = loops.run_loop(Plain(), train, False)
    for result in pool.run(loops.run_loop, train, False, **setup):
        assert_same(result, expected, TOLERANCE)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Linear(6, 3 * 8 * 16), nn.Linear(8 * 16, 3)

    def forward(self, x):
        parts = self.tokens(x).view(-1, 3, 8, 16).chunk(3, 1)
        return self.head(F.scaled_dot_product_attention(*parts, is_causal=True).flatten(1))


@pytest.mark.parametrize(("setup", "options"), LAYOUTS)
def test_flash_attention_in_bf16(setup, options):
    def change(strategy, kernel):
        torch.manual_seed(0)
        model = Attending()
        start = nn.utils.parameters_to_vector(model.parameters()).detach().clone()
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            loops.train(strategy, strategy.prepare, loops.loader(42), model, precision="bf16", **options)
        return torch.cat([each.cpu().ravel() for each in strategy.state_dict(model).values()]) - start

    expected = change(Plain(), "MATH")
    for found in pool.run(change, "FLASH_ATTENTION", **setup):
        assert 0 < (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize(("setup", "options"), LAYOUTS)
def test_inductor(setup, options, mode):
    def train(strategy, prepare):
        torch.compiler.reset()
        model = loops.mlp(nn.BatchNorm1d(9))
        model, optimizer = prepare(model, loops.sgd(model), **options)
        forward = model if isinstance(strategy, Plain) else torch.compile(model, mode=mode)
        for batch in loops.epochs(strategy, loops.loader(40)):
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            strategy.backward(loops.classify(forward, batch))
            optimizer.step()

    expected = loops.run_loop(Plain(), train, False)
    for result in pool.run(loops.run_loop, train, False, timeout=250, **setup):
        assert_same(result, expected, TOLERANCE)


@pytest.mark.parametrize("setup", ALONE_OR_NCCL)
def test_a_whole_step_is_captured_and_replayed(setup):
    def train(strategy, prepare):
        model = loops.mlp()
        side = None if isinstance(strategy, Plain) else torch.cuda.Stream()
        with contextlib.nullcontext() if side is None else torch.cuda.stream(side):
            model, optimizer = prepare(model, loops.sgd(model))
        batches = list(loops.epochs(strategy, loops.loader(40)))
        static = [each.clone() for each in batches[0]]

        def step():
            optimizer.zero_grad()
            strategy.backward(loops.classify(model, static), count=len(static[0]))
            optimizer.step()

        def feed(batches, run):
            for batch in batches:
                torch._foreach_copy_(static, list(batch))
                run()

        if side is None:
            return feed(batches, step)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            feed(batches[:3], step)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            step()
        feed(batches[3:], graph.replay)
        torch.cuda.synchronize()

    expected = loops.run_loop(Plain(), train, False)
    for result in pool.run(loops.run_loop, train, False, **setup):
        assert_same(result, expected, TOLERANCE)
