"""The tutorial and the recipes, run as they are written. tests/tpu has the TPU's."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import language, snippets
from tests.jobs import finish, wait_for_output
from tests.strategies.test_same_answer import assert_same

FLOAT64 = "import torch\ntorch.set_default_dtype(torch.float64)\n"
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Sends rank 1 a signal in the job's first run.
FAULT = """
def hook(*_):
    if checkpointer.steps == 50 and strategy.rank == 1 and not os.path.exists("done"):
        open("done", "w").close()
        os.kill(os.getpid(), signal.{})
optimizer.register_step_pre_hook(hook)
"""


def recipe(name, language="python"):
    return snippets.of(f"docs/recipes/{name}.md", language)


def start(jobs, command):
    program, *words = shlex.split(command)
    return jobs.start(*{"python": [], "torchdist": ["-m", "torchdist"]}[program], *words)


def weights(folder):
    return torch.load(folder / "model.pt")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The weights at the end of the tutorial's plain loop, after as many epochs as its last script has."""
    before, names = torch.get_default_dtype(), {}
    plain = snippets.sides("docs/tutorial.md")[0].replace("range(5)", "range(20)")
    # A validation pass draws a seed, so this one does too.
    plain = plain.replace("\nprint(", "    iter(DataLoader(data))\nprint(")
    try:
        exec(FLOAT64 + plain, names)
    finally:
        torch.set_default_dtype(before)
    return names["model"].state_dict()


def test_the_tutorials_first_script_and_commands(jobs):
    plain, ported = snippets.sides("docs/tutorial.md")
    jobs.script(plain)
    expected = finish(jobs.start("train.py")).strip()
    jobs.script(ported)
    commands = "".join(snippets.of("docs/tutorial.md", "sh")).splitlines()
    alone, together, _ = (finish(start(jobs, each)) for each in commands)
    assert (alone.count(expected), together.count(expected)) == (1, 3)


def test_the_tutorials_last_script_resumes_on_fewer_ranks(jobs, undisturbed):
    jobs.script(FLOAT64 + snippets.tutorial(before_run=FAULT.format("SIGKILL")))
    finish(start(jobs, "torchdist run -n 3 train.py"), 128 + signal.SIGKILL)
    assert "epoch 2:" not in finish(start(jobs, "torchdist run -n 2 train.py"))
    assert_same(weights(jobs.folder), undisturbed, 1e-9)


def _with_tiny_model(jobs, tasks, scripts, output):
    """What each script writes: the first in one process, and the second on two ranks."""
    language.save_model(jobs.folder / "tiny")
    language.save_text(jobs.folder / "text.txt")

    def work(_, script, folder):
        os.chdir(folder)
        exec(FLOAT64 + script.replace(PRETRAINED, "tiny").replace("float32", "float64"), {})

    for script, name, ranks in zip(scripts, ("one_device", "mirrored"), (1, 2), strict=True):
        tasks(work, script, jobs.folder, strategy=name, ranks=ranks, servers=0).results()
        yield load_file(jobs.folder / output)
        (jobs.folder / output).unlink()


def test_lora(jobs, tasks):
    plain, ported = _with_tiny_model(
        jobs, tasks, snippets.sides("docs/recipes/lora.md"), "adapter/adapter_model.safetensors"
    )
    assert_same(ported, plain, 1e-6)  # transformers computes the loss in float32
    assert min(each.abs().max() for each in plain.values()) > 1e-3


def test_a_model_that_does_not_fit(jobs, tasks):
    alone, sharded = _with_tiny_model(jobs, tasks, recipe("large-model") * 2, "out/model.safetensors")
    assert_same(sharded, alone, 1e-8)
    first = load_file(jobs.folder / "tiny/model.safetensors")
    assert min((alone[name] - first[name]).abs().max() for name in first) > 1e-5


def _on_one_and_three(tasks, folder, script, result):
    def work(strategy):
        (place := folder / str(strategy.world_size)).mkdir(exist_ok=True)
        os.chdir(place)
        exec(FLOAT64 + script, names := {})
        return result(names)

    return [tasks(work, strategy="mirrored", ranks=ranks, servers=0).results()[0] for ranks in (1, 3)]


def test_evaluation(tasks, tmp_path):
    pytest.importorskip("torchmetrics")
    script = (
        snippets.tutorial().replace("epochs(20)", "epochs(1)").replace("=256", "=333")
        + recipe("evaluation")[0]
    )
    alone, together = _on_one_and_three(tasks, tmp_path, script, lambda names: names["metrics"])
    assert_same(together, alone, 1e-9)
    assert 0.5 < alone["auroc"] < 1


def test_tensorboard(tasks, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    _on_one_and_three(tasks, tmp_path, snippets.tutorial(before_run=recipe("tensorboard")[0]), len)
    alone, together = (
        {
            each.step: each.value
            for each in events.EventAccumulator(f"{tmp_path}/{ranks}/logs").Reload().Scalars("loss")
        }
        for ranks in (1, 3)
    )
    assert list(alone) == list(range(0, 80, 10))
    assert_same(together, alone, 1e-6)


def test_streaming(tasks, tmp_path):
    (tmp_path / "shards").mkdir()
    for number in range(4):
        rows = [{"x": [number, row / 50], "y": row % 2} for row in range(40 + 10 * number)]
        (tmp_path / f"shards/{number}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    by_chief, by_each = (each.replace('"shards"', '"../shards"') for each in recipe("streaming"))
    script = snippets.tutorial(by_chief).replace("epochs(20)", "epochs(2)") + by_each
    script += "rows = sorted(row for x, _ in loader for row in strategy.gather(x).tolist())"
    alone, together = _on_one_and_three(
        tasks, tmp_path, script, lambda names: [names["weights"], names["rows"]]
    )
    assert_same(together, alone, 1e-9)
    assert len(alone[1]) == 220


def _shell(jobs, script, **variables):
    """With this environment's programs on the path, and the folder's own before them."""
    path = os.pathsep.join([str(jobs.folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    return jobs.start("-c", f"import os; os.execlp('bash', 'bash', '-c', {script!r})", PATH=path, **variables)


def test_the_sbatch_file(jobs, undisturbed):
    """srun is imitated by its variables. scripts/launchers has the real one."""
    jobs.script(FLOAT64 + snippets.tutorial(before_run=FAULT.format("SIGTERM")))
    step = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=localhost"
    programs = {
        "srun": f'export {step}; SLURM_PROCID=1 "$@" & SLURM_PROCID=0 "$@"; status=$?; wait; exit $status',
        "scontrol": 'echo "scontrol $*"',
    }
    for name, text in programs.items():
        (jobs.folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (jobs.folder / name).chmod(0o755)
    for code in (75, 0):
        output = finish(_shell(jobs, recipe("slurm", "sh")[0], SLURM_JOB_ID=7, MASTER_PORT=jobs.port()), code)
        assert ("scontrol requeue 7" in output) == (code == 75)
    assert_same(weights(jobs.folder), undisturbed, 1e-9)


def test_the_kubernetes_job(jobs, undisturbed):
    import yaml

    service, job = yaml.safe_load_all(recipe("kubernetes", "yaml")[0])
    pod, name = job["spec"]["template"]["spec"], job["metadata"]["name"]
    assert (service["metadata"]["name"], service["spec"]["selector"]) == (
        pod["subdomain"],
        {"job-name": name},
    )
    command = pod["containers"][0]["args"][0].replace(f"{name}-0.{pod['subdomain']}", "127.0.0.1")
    command = command.replace("29500", str(jobs.port())).replace("node=8", "node=1")
    jobs.script(FLOAT64 + snippets.tutorial())
    for each in [
        _shell(jobs, command, JOB_COMPLETION_INDEX=index) for index in range(job["spec"]["completions"])
    ]:
        finish(each)
    assert_same(weights(jobs.folder), undisturbed, 1e-9)


def test_spot_machines(jobs, undisturbed):
    jobs.script(FLOAT64 + snippets.tutorial(before_run=FAULT.format("SIGKILL")))
    assert re.search("Going on with 2 ranks from step 5[01]", finish(start(jobs, recipe("spot", "sh")[0])))
    assert_same(weights(jobs.folder), undisturbed, 1e-9)


def test_a_stuck_job(jobs):
    script = snippets.tutorial(before_run=f"print('here')\n{recipe('stuck')[0]}")
    ranks = jobs.ranks(script)
    for each in ranks:
        wait_for_output(each, "here")
    line = (jobs.folder / "train.py").read_text().splitlines().index("    time.sleep(600)") + 1
    command = [sys.executable, "-m", *recipe("stuck", "sh")[0].split()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "waiting for rank 1" in shown and f"train.py:{line}" in shown
