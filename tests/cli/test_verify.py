import json

import pytest
import torch

from tests.gpu.marks import gpus
from tests.jobs import finish
from torchdist.cli.verify.comparing import Comparer, Update

SCRIPT = """
import os, pathlib, shutil
import torch.nn.functional as F
from torch import nn

class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        if sys.argv[1] == "buffer":
            self.centre.lerp_(x.detach().mean(0), 0.1)
        return x

strategy = td.get_strategy("mirrored")
layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), Codebook(), nn.ReLU(), nn.Linear(8, 3)
model = nn.Sequential(*layers)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
model, optimizer = strategy.prepare(model, optimizer, shard_weights=sys.argv[1] == "masked")
rows = torch.utils.data.TensorDataset(torch.randn(96, 4), torch.randint(3, (96,)))
loader = strategy.distribute(torch.utils.data.DataLoader(rows, 24, shuffle=True))
saver = td.Checkpointer("run", model=model, optimizer=optimizer, loader=loader, every=1)
saver.restore()
for epoch in loader.epochs(1000):
    for x, y in loader:
        optimizer.zero_grad()
        if sys.argv[1] == "mixup":
            x = 0.7 * x + 0.3 * x.flip(0)
        loss = F.cross_entropy(model(x), y, reduction="none")
        kept = x[:, 0] > -0.5 if sys.argv[1] == "masked" else slice(None)
        strategy.backward(loss[kept].mean())
        optimizer.step()
        saver.step()
        if sys.argv[1] == "masked":
            continue
        torch.save(model.state_dict(), "model.pt")
        shutil.copyfile("model.pt", "best")
        with open("last.pth.tmp", "wb") as file:
            torch.save(model.state_dict(), file)
        os.replace("last.pth.tmp", "last.pth")
        assert torch.load("last.pth").keys() == model.state_dict().keys()
        pathlib.Path("old.ckpt").unlink(missing_ok=True)
        shutil.rmtree("older", ignore_errors=True)
        torch.rand(len(x))  # which moves the generator on by another amount than in one process
"""


def verify(jobs, script, *arguments, code, flags=(), **environment):
    return finish(
        jobs.start("-m", "torchdist", "verify", *flags, jobs.script(script), *arguments, **environment), code
    )


@pytest.mark.parametrize("visible", ["", pytest.param("0,1,2", marks=gpus(3))])
def test_a_sound_script_agrees_and_its_checkpoints_are_left_alone(jobs, visible):
    mine = [jobs.folder / name for name in ("model.pt", "best", "last.pth", "old.ckpt", "older/1.pt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text(path.name)
    output = verify(jobs, SCRIPT, "sound", code=0, CUDA_VISIBLE_DEVICES=visible)
    assert "3 ranks agree with one process in the first 5 updates" in output
    assert all(path.read_text() == path.name for path in mine) and not (jobs.folder / "run").exists()


@pytest.mark.parametrize(
    ("fault", "tensor", "cause"),
    [
        ("mixup", "0.weight", "mixup"),
        ("masked", "0.weight", "count="),
        ("buffer", "3.centre", "from the rows"),
    ],
)
def test_it_names_the_first_difference(jobs, fault, tensor, cause):
    report = json.loads(verify(jobs, SCRIPT, fault, code=1, flags=["--json", "-n", 2]))
    assert (report["step"], report["tensor"]) == (1, tensor) and cause in report["message"]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("td.get_strategy(); 1 / 0", "fails in one process"),
        ("td.get_strategy().prepare(torch.nn.Linear(1, 1))", "never steps"),
        ("print('plain')", "does not use torchdist"),
    ],
)
def test_it_says_why_it_cannot_tell(jobs, script, words):
    assert words in verify(jobs, script, code=2)


def test_a_value_that_is_finite_in_one_run_only_is_a_difference():
    theirs = Update({"w": torch.tensor([1.0, 3e38, 3e38])}, {}, {})
    assert Comparer().first_difference(theirs, theirs, {}) is None
    mine = Update({"w": torch.tensor([1.0, 3e38, torch.inf])}, {}, {})
    assert "finite" in Comparer().first_difference(mine, theirs, {}).how


def test_rounding_is_no_difference_but_a_small_error_is():
    gradient, noise, start = torch.randn(50), 1e-9 * torch.randn(5), {"w": torch.ones(50), "b": torch.ones(5)}

    def update(gradient, noise):
        weights = {"w": start["w"] - 0.1 * gradient, "b": start["b"] - 0.1 * noise.sign()}  # as Adam would
        return Update({"w": gradient, "b": noise}, {}, weights)

    theirs = update(gradient, noise)
    assert Comparer().first_difference(update(gradient * (1 + 1e-5), -noise), theirs, start) is None
    assert Comparer().first_difference(update(gradient * 1.01, noise), theirs, start)[:2] == ("gradient", "w")
