"""Fine-tunes a pretrained model, sharded and with checkpoints in a bucket, through a kill. Plots its loss."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import fsspec
import torch
from matplotlib import pyplot
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.buckets import minio
from benchmarks.harness import show

ROOT, MODEL, BUCKET = Path(__file__).parents[1], "HuggingFaceTB/SmolLM2-135M-Instruct", "s3://runs/smol"
STEPS, BATCH, SAVE_EVERY, KILLED_AT = 40, 8, 10, 25
TORCHDIST = [sys.executable, "-m", "torchdist"]

Curve = dict[int, float]


def _lines() -> list[str]:
    """Prose from the Python language reference, which every Python has."""
    lines = (line for text in topics.values() for line in text.splitlines())
    return [line for line in dict.fromkeys(lines) if len(line) > 60 and line[0].isalpha()][: STEPS * BATCH]


def _plainly(lines: list[str]) -> tuple[Curve, dict[str, torch.Tensor]]:
    """What examples/large_model.py means, in one process without torchdist."""
    torch.manual_seed(0)
    tokenizer, curve = AutoTokenizer.from_pretrained(MODEL), {}
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    for step, texts in enumerate(DataLoader(lines, BATCH, shuffle=True)):
        batch = tokenizer([each + tokenizer.eos_token for each in texts], padding=True, return_tensors="pt")
        loss = model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve[step] = loss.item()
    return curve, model.state_dict()


def _sharded(folder: Path, ranks: int, killed_at: int | None) -> Curve:
    script = [ROOT / "examples/large_model.py", folder / "text", f"--output={folder}"]
    command = [
        *TORCHDIST,
        "run",
        "-n",
        str(ranks),
        *script,
        f"--checkpoints={BUCKET}",
        f"--save-every={SAVE_EVERY}",
    ]
    curve = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        for found in filter(None, (re.search(r"step (\d+): loss (\S+)", line) for line in job.stdout or ())):
            curve[int(found[1])] = float(found[2])
            if int(found[1]) == killed_at:
                children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
                os.kill(int(children[-1]), signal.SIGKILL)
    assert job.returncode == (0 if killed_at is None else 128 + signal.SIGKILL), job.returncode
    return curve


def _plot(plain: Curve, runs: dict[str, Curve], path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "torchdist"})
    figure, axes = pyplot.subplots(figsize=(7, 2.8), layout="constrained")
    axes.plot(*zip(*plain.items(), strict=True), color="0.6", label="one process, plain PyTorch")
    for (label, curve), marker in zip(runs.items(), "ox", strict=True):
        axes.plot(*zip(*curve.items(), strict=True), marker, fillstyle="none", label=label)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch, minio(f"{scratch}/minio"):
        folder, lines = Path(scratch).resolve(), _lines()
        fsspec.filesystem("s3").mkdir("runs")
        (folder / "text").write_text("\n".join(lines), encoding="utf-8")
        runs = {"3 ranks, until one is killed": _sharded(folder, 3, KILLED_AT)}
        runs["2 ranks, resumed from the bucket"] = _sharded(folder, 2, None)
        saved = AutoModelForCausalLM.from_pretrained(folder / "model").state_dict()
        (folder / "export").mkdir()
        (folder / "model/config.json").rename(folder / "export/config.json")
        subprocess.run([*TORCHDIST, "export", BUCKET, folder / "export/model.safetensors"], check=True)
        exported = AutoModelForCausalLM.from_pretrained(folder / "export").state_dict()
        assert all(torch.equal(exported[name], saved[name]) for name in saved)
        plain, expected = _plainly(lines)
        first = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).state_dict()
        off, moved = (
            torch.stack([(each[name] - expected[name]).norm() for name in first]).norm()
            for each in (exported, first)
        )
    gap = max(abs(loss - plain[step]) for curve in runs.values() for step, loss in curve.items())
    _plot(plain, runs, ROOT / "docs/whole-job.svg")
    columns = [
        "resumed at step",
        "largest gap in the loss",
        "the weights' gap, over the distance that they moved",
    ]
    show(
        f"{MODEL}, {STEPS} steps",
        columns,
        [[str(min([*runs.values()][1])), f"{gap:.1e}", f"{off / moved:.1e}"]],
    )
    assert gap < 1e-3 and off < moved / 100
