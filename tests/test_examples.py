"""Each example, small and in float64: killed on several processes and resumed, against one on a CPU."""

import os
import random
import runpy
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file

import torchdist as td
from tests import language
from tests.gpu.marks import gpus, ranks_share_the_gpu
from tests.jobs import ROOT, finish
from tests.strategies.test_same_answer import TOLERANCE, assert_same

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpus(2))]),
]


def example(strategy, name, arguments, dies_at):
    torch.set_default_dtype(torch.float64)
    plain, first = td.Checkpointer.step, []

    def step(checkpointer):
        first.append(checkpointer.steps)
        if checkpointer.steps == dies_at:
            checkpointer.wait()
            if strategy.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        plain(checkpointer)

    td.Checkpointer.step = step
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv[1:] = map(str, arguments)
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return first[0]


def alone_and_disturbed(tasks, folder, name, arguments, dies_at, **setup):
    calm, troubled = ([*arguments, "--output", folder / each] for each in ("calm", "troubled"))
    alone = tasks(example, name, calm, None, strategy="one_device", ranks=1, servers=0)
    assert isinstance(tasks(example, name, troubled, dies_at, **setup).error(0), td.PeerLostError)
    resumed = tasks(example, name, troubled, None, **setup).results()
    assert all(0 < step <= dies_at + 1 for step in resumed)  # a survivor saves the update that it had made
    assert alone.results() == [0]
    return folder / "calm", folder / "troubled"


def test_the_demo(jobs, device):
    if device == "cuda" and ranks_share_the_gpu():
        pytest.skip("with one GPU the demo takes the CPU")
    visible = {"cpu": "", "cuda": "0,1"}[device]
    output = finish(jobs.start(ROOT / "examples/digits.py", "--epochs=2", CUDA_VISIBLE_DEVICES=visible))
    accuracy, distance = (float(line.rpartition(" ")[2]) for line in output.splitlines()[-2:])
    assert f"replicas ({device})" in output and accuracy > 0.9 and distance < TOLERANCE


@pytest.mark.parametrize(
    ("script", "flags"), [("language_model.py", ["--no-dropout"]), ("large_model.py", [])]
)
def test_the_language_models(tasks, tmp_path, device, script, flags):
    language.save_model(tmp_path / "tiny", 0.1 * len(flags))
    language.save_text(tmp_path / "text")
    arguments = [
        tmp_path / "text",
        "--model",
        tmp_path / "tiny",
        "--epochs=2",
        "--save-every=3",
        *flags,
    ]
    folders = alone_and_disturbed(
        tasks, tmp_path, script, arguments, 7, strategy="mirrored", servers=0, device=device
    )
    start, alone, resumed = (
        load_file(each / "model.safetensors")
        for each in (tmp_path / "tiny", *(each / "model" for each in folders))
    )
    assert_same(resumed, alone, 1e-8)  # transformers computes the loss in float32
    assert min((alone[name] - start[name]).abs().max() for name in start) > 1e-5


def test_the_resnet(tasks, tmp_path, device):
    folders = alone_and_disturbed(
        tasks, tmp_path, "resnet.py", ["--epochs=1"], 13, strategy="mirrored", servers=0, device=device
    )
    assert_same(*(td.load_weights(each, "final") for each in folders), TOLERANCE)


def test_the_recommender_on_parameter_servers(tasks, tmp_path, device):
    draw = random.Random(0)
    (tmp_path / "ratings").write_text(
        "".join(f"{draw.randrange(90)},{draw.randrange(70)},{draw.randint(1, 5)}\n" for _ in range(6000))
    )
    arguments = [tmp_path / "ratings", "--epochs=4", "--save-every=2"]
    folders = alone_and_disturbed(tasks, tmp_path, "recommender.py", arguments, 7, servers=2, device=device)
    assert_same(*(td.load_weights(each, "final") for each in folders), TOLERANCE)
