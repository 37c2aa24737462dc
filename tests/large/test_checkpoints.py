"""Any layout restores into any other."""

import itertools
import json

import pytest
import torch

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, gpus
from tests.large.loops import Tower, run_loop, tiny_llama
from tests.large.test_tensor_parallel import split
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same

LAYOUTS = {
    "sharded": ({"replicas": 3}, True),
    "split": ({"replicas": 2, "tensor_parallel": 2}, False),
    "both": ({"replicas": 4, "tensor_parallel": 2}, True),
    "hybrid": ({"replicas": 4}, 2),
    "mirrored": ({"replicas": 2}, False),
    "alone": ({"replicas": 1}, True),
    "sharded on GPUs": ({"replicas": 2, **NCCL}, True),
    "split on GPUs": ({"replicas": 2, "tensor_parallel": 2, **NCCL}, False),
}


def leg(folder, steps, is_split):
    """Train on to that step."""

    def train(strategy, prepare):
        model = Tower()
        model.blocks[0].requires_grad_(False)
        model = split(strategy, model.to(strategy.device)) if is_split else model
        model, optimizer = prepare(model, loops.adamw(model))
        loader, checkpointer, done = strategy.distribute(loops.loader(shuffle=True)), None, 0
        if folder is not None:
            checkpointer = td.Checkpointer(folder, model=model, optimizer=optimizer, loader=loader)
            done = checkpointer.steps if checkpointer.restore() else 0
        stream = itertools.chain.from_iterable(itertools.repeat(loader))  # kept, or its epoch would end
        for batch in itertools.islice(stream, steps - done):
            optimizer.zero_grad()
            strategy.backward(loops.classify(model, batch))
            optimizer.step()
            if checkpointer is not None:
                checkpointer.step()
        if checkpointer is not None:
            checkpointer.save()
            checkpointer.wait()

    return train


@pytest.mark.parametrize(
    "route",
    [
        [
            "sharded",
            "split",
            "both",
            "hybrid",
            "both",
            "sharded",
            "mirrored",
            "both",
            "servers",
            "split",
            "alone",
            "hybrid",
        ],
        pytest.param(["sharded on GPUs", "split on GPUs", "sharded on GPUs"], marks=gpus(2)),
    ],
    ids=["cpu", "nccl"],
)
def test_a_run_goes_on_through_every_layout(tmp_path, tasks, route):
    for number, name in enumerate(route, 1):
        setup, shards = LAYOUTS.get(name, ({}, False))
        train = leg(tmp_path, 2 * number, "tensor_parallel" in setup)

        def work(strategy, train=train, shards=shards):
            return run_loop(strategy, train, shard_weights=shards)

        results = tasks(work).results() if name == "servers" else pool.run(work, **{"device": "cpu", **setup})
        expected = run_loop(Plain(), leg(None, 2 * number, False))
        assert_same(results, [expected] * len(results), TOLERANCE, name)
        assert_same(dict(td.load_weights(tmp_path)), expected[0][0], TOLERANCE, name)


def test_each_rank_writes_its_own_shards_and_no_copy_is_written_twice(tmp_path):
    def work(strategy):
        model = strategy.prepare(torch.nn.Linear(64, 600, bias=False), shard_weights=2)
        checkpointer = td.Checkpointer(tmp_path, model=model)
        checkpointer.save()
        checkpointer.wait()

    pool.run(work, replicas=4, device="cpu")
    tensors = json.loads(next(tmp_path.glob("*/manifest.json")).read_text())["tensors"]
    (pieces,) = [each["pieces"] for each in tensors.values() if each["shape"] == [600, 64]]
    assert len(pieces) == len({piece["file"] for piece in pieces}) == 2


def test_a_hugging_face_folder_is_written_with_only_the_chief_holding_the_model(tmp_path):
    transformers = pytest.importorskip("transformers")

    def work(strategy):
        torch.manual_seed(0)
        model = strategy.prepare(tiny_llama(), shard_weights=True)
        with pytest.raises(RuntimeError, match="state_dict="):
            model.save_pretrained(tmp_path / "partial")
        state = strategy.state_dict(model, chief_only=True)
        if has_it := bool(state):
            model.save_pretrained(tmp_path / "whole", state_dict=state)
        return has_it

    assert pool.run(work, device="cpu") == [True, False]
    assert not list(tmp_path.glob("partial/*.safetensors"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    torch.manual_seed(0)
    assert_same(dict(loaded.state_dict()), dict(tiny_llama().state_dict()), 0)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
