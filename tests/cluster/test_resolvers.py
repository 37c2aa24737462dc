import json
import os
import shutil
import subprocess

import pytest

import torchdist as td
from tests.jobs import finish
from torchdist import cli, cluster

TORCHRUN = {
    "RANK": "6",
    "WORLD_SIZE": "8",
    "LOCAL_RANK": "2",
    "MASTER_ADDR": "lead.test",
    "MASTER_PORT": "999",
}
JOBS = {"chief": ["lead.test:7"], "worker": ["one.test:8", "two.test:8"], "ps": ["store.test:9"]}


def srun(hosts, tasks=6, **more):
    step = {
        "STEP_ID": 2,
        "JOB_ID": 31,
        "STEP_NODELIST": hosts,
        "STEP_NUM_TASKS": tasks,
        "PROCID": 4,
        "LOCALID": 1,
    }
    return {f"SLURM_{name}": str(value) for name, value in {**step, **more}.items()}


def mpirun(size, local_size, rank=1):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


BY_HAND = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "22"}
EXPORTED = {"WORLD_SIZE": "6", "MASTER_ADDR": "b", "MASTER_PORT": "5"}
SLICES = {
    "MEGASCALE_NUM_SLICES": "3",
    "MEGASCALE_SLICE_ID": "2",
    "MEGASCALE_COORDINATOR_ADDRESS": "lead:8080",
}


def config(**keys):
    return {"TF_CONFIG": json.dumps(keys)}


def task(kind, index, jobs=JOBS):
    return {"TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": kind, "index": index}, "more": 1})}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"TF_CONFIG": "{}"}, {"launcher": "none", "role": "worker", "rank": 0, "world_size": 1}),
        (
            {**srun("a"), **task("ps", 0), **TORCHRUN},
            {"launcher": "torchrun", "rank": 6, "local_rank": 2, "port": 999},
        ),
        (
            srun("gpu[007-009,12],big"),
            {"launcher": "slurm", "rank": 4, "world_size": 6, "local_rank": 1, "host": "gpu007"},
        ),
        (srun("row[2,4]-n[01-99]"), {"host": "row2-n01", "local_world_size": None}),
        (srun("solo", STEP_TASKS_PER_NODE=6), {"host": "solo", "local_world_size": 6}),
        (srun("n[0000001-9999999]", 10**6), {"host": "n0000001"}),
        (
            {**srun("a"), "MASTER_ADDR": "b", "MASTER_PORT": "5", "PMI_RANK": "4", "PMI_SIZE": "6"},
            {"launcher": "slurm", "host": "b", "port": 5},
        ),
        (srun("a", STEP_ID=""), {"world_size": 1}),
        (srun("a", STEP_ID=4294967290), {"world_size": 1}),
        ({**srun("a"), **mpirun(2, 2)}, {"launcher": "mpi", "rank": 1, "world_size": 2, "host": "127.0.0.1"}),
        ({"PMI_RANK": "2", "PMI_SIZE": "3", "MASTER_ADDR": "b"}, {"launcher": "mpi", "rank": 2, "host": "b"}),
        (
            {"TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "p, q"},
            {"launcher": "tpu", "rank": 1, "world_size": 2, "host": "p"},
        ),
        (
            task("worker", "1"),
            {"rank": 2, "world_size": 3, "host": "lead.test", "port": 7, "servers": ("store.test:9",)},
        ),
        (task("master", 0), {"role": "worker", "rank": 0}),
        (task("workerpool2", 0), {"role": "ps", "rank": 0, "world_size": 3}),
        (task("evaluator", 0), {"role": "evaluator"}),
        (
            task("worker", 0, {"worker": {"1": "b:1", "0": "[::1]:2"}}),
            {"host": "::1", "port": 2, "world_size": 2},
        ),
        ({**srun("a"), **EXPORTED}, {"rank": 4, "local_rank": 1, "host": "b", "port": 5}),
        ({**srun("a"), **EXPORTED, "RANK": "0", "LOCAL_RANK": "0"}, {"rank": 4, "local_rank": 1}),
        ({**srun("a"), "RANK": "4", "LOCAL_RANK": "1"}, {"rank": 4, "world_size": 6}),
        ({**srun("a"), **EXPORTED, "RANK": "0", "TORCHELASTIC_RUN_ID": "x"}, {"rank": 0}),
        ({**srun("a"), "RANK": "0", "WORLD_SIZE": "1"}, {"world_size": 1}),
        ({**mpirun(6, 3), **EXPORTED}, {"rank": 1, "local_world_size": 3}),
        (srun("a", PROCID=0, PTY_PORT=1) | {"PMI_RANK": "0", "PMI_SIZE": "6"}, {"world_size": 1}),
        (srun("a", PROCID=0, PTY_PORT=1, TASK_PID=os.getpid()), {"world_size": 6}),
        (srun("a", PROCID=0, PTY_PORT=1, TASK_PID=1 << 28), {"world_size": 6}),
        (
            srun("a", PROCID=1, TASK_PID=os.getpid())
            | {"RANK": "0", "WORLD_SIZE": "6", "MASTER_ADDR": "b", "MASTER_PORT": "7"},
            {"rank": 0},
        ),
        ({"WORD_SIZE": "64", "HF_CONFIG": '{"a": 1}'}, {"world_size": 1}),
        ({"PMIX_RANK": "3", **EXPORTED}, {"launcher": "mpi", "rank": 3, "world_size": 6}),
        ({"PMIX_RANK": "0", **srun("a", 1, PROCID=0)}, {"world_size": 1}),
        ({"SM_HOSTS": '["algo-2", "algo-1"]', "SM_CURRENT_HOST": "algo-2"}, {"rank": 1, "host": "algo-1"}),
        ({"SM_HOSTS": '["algo-1"]'}, {"world_size": 1}),
        (
            {"TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "p,q", **SLICES},
            {"rank": 5, "world_size": 6, "host": "lead"},
        ),
        *(
            (BY_HAND | {"MASTER_ADDR": text}, {"host": host, "port": 22})
            for text, host in {
                ' "a" ': "a",
                "TCP://a:22": "a",
                "[fd00::1]:22": "fd00::1",
                "::1": "::1",
            }.items()
        ),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a:7"}, {"host": "a", "port": 7}),
        (
            config(Cluster={"Worker ": [" a:1", "b:1 "]}, TASK={"Type": " WORKER", "Index": 1}),
            {"rank": 1, "host": "a"},
        ),
        (config(cluster=JOBS, task={"type": "worker", "trial": "7"}), {"rank": 1}),
        (config(task={"type": "chief", "index": 0}, job={"args": []}), {"world_size": 1}),
    ],
)
def test_environments(environ, expected):
    found = cluster.resolve(environ)
    assert {name: getattr(found, name) for name in expected} == expected


def test_steps_of_one_job_meet_on_different_ports():
    ports = [cluster.resolve(srun("a", STEP_ID=step, PROCID=rank)).port for step in (0, 1) for rank in (0, 1)]
    assert ports[0] == ports[1] != ports[2] == ports[3]


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        (srun("n[1-"), "SLURM_STEP_NODELIST"),
        (srun("a", PROCID=6), "SLURM_PROCID='6'"),
        (mpirun(4, 2), "MASTER_ADDR"),
        ({"PMI_RANK": "0"}, "PMI_SIZE"),
        ({"TPU_WORKER_HOSTNAMES": "p,q"}, "TPU_WORKER_ID"),
        ({"TPU_WORKER_HOSTNAMES": "p," * 10**6 + "q"}, "TPU_WORKER_HOSTNAMES"),
        ({"TF_CONFIG": '{"cluster": '}, "TF_CONFIG is not valid JSON"),
        ({"TF_CONFIG": "[]"}, "TF_CONFIG is not a JSON object"),
        ({"TF_CONFIG": json.dumps({"cluster": JOBS})}, "TF_CONFIG has no task"),
        ({"TF_CONFIG": json.dumps({"sparseCluster": JOBS})}, "sparseCluster"),
        (task("worker", 2), "index 2, but 2 worker tasks"),
        (task("worker", -1), "index -1"),
        (task("trainer", 0), "unknown job 'trainer'"),
        (task("worker", 0, {"worker": ["a"]}), "'a', which is not host:port"),
        (task("worker", 0, {"worker": {"1": "a:1"}}), "without gaps"),
        (task("chief", 0, {"chief": ["a:1"], "master": ["b:1"]}), "more than one chief"),
        (task("chief", 0, {"chief": ["a:1"], "ps": ["b:1", "b:1"]}), "server b:1 twice"),
        (config(clustre=JOBS, task={"type": "chief"}), "'clustre' but no \"cluster\""),
        (config(**JOBS, task={"type": "chief"}), "'chief' but no \"cluster\""),
        (config(task={"type": "worker", "index": 1}), 'but no "cluster"'),
        (config(cluster=JOBS, task={"type": "worker", "id": 1}), "'id' but no index"),
        (config(cluster=JOBS, tsak={"type": "worker"}), "no task with a type among .*tsak"),
        ({"TF_CONFIG": "{'cluster': 1}"}, "{'cluster': 1}"),
        ({"tf_config": task("ps", 0)["TF_CONFIG"]}, "tf_config=.* spell it TF_CONFIG"),
        ({"rank": "1", "world_size": "2"}, "world_size='2' is set"),
        (BY_HAND | {"MASTER_ADDRESS": "a"}, "Is MASTER_ADDRESS meant for MASTER_ADDR"),
        (BY_HAND | {"MASTER_ADDR": "a:23"}, "'a:23' has a port, and MASTER_PORT is another"),
        *(
            (BY_HAND | {"MASTER_ADDR": text}, "is not one host")
            for text in ("a b", "a[1-2]", "a,b", "$(hostname)")
        ),
        (srun("a") | EXPORTED | {"WORLD_SIZE": "12"}, "WORLD_SIZE='12', but slurm has started 6"),
        ({"PMIX_RANK": "0"}, "PMIX_RANK=0 but not WORLD_SIZE"),
        ({"SM_HOSTS": '["a", "b"]', "SM_CURRENT_HOST": "c"}, "SM_CURRENT_HOST='c'"),
        ({"SM_HOSTS": "a,b"}, "SM_HOSTS='a,b'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named(environ, words):
    with pytest.raises(ValueError, match=words):
        cluster.resolve(environ)


def test_mpich_jobs_are_told_apart_by_their_launchers_past_wrapper_scripts(monkeypatch):
    ranks = {"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}
    rank = "sh -c 'echo $$; read _'"  # it stands for the wrapper, whose child we pretend to be
    ports = []
    for _ in range(2):
        command = ["sh", "-c", f"for each in 0 1; do PMI_RANK=$each {rank}; done"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
            for _ in range(2):
                monkeypatch.setattr(os, "getppid", int(launcher.stdout.readline()).__int__)
                ports.append(cluster.resolve(ranks).port)
                launcher.stdin.write(b"\n")
                launcher.stdin.flush()
    assert ports[0] == ports[1] != ports[2] == ports[3]


def test_the_env_command(monkeypatch, capsys):
    monkeypatch.setenv("TF_CONFIG", task("ps", 0)["TF_CONFIG"])
    assert cli.main(["env", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"role": "ps", "servers": ["store.test:9"]}.items()
    monkeypatch.setenv("RANK", "1")
    assert cli.main(["env"]) == 1 and "WORLD_SIZE" in capsys.readouterr().err


def test_an_evaluator_stands_alone_and_servers_are_refused(monkeypatch):
    monkeypatch.setenv("TORCHDIST_STRATEGY", "multi_worker_mirrored")
    monkeypatch.setenv("TF_CONFIG", task("evaluator", 0)["TF_CONFIG"])
    with td.get_strategy() as strategy:
        assert (strategy.name, strategy.cluster.role, strategy.world_size) == ("one_device", "evaluator", 1)
    monkeypatch.setenv("TF_CONFIG", task("ps", 0)["TF_CONFIG"])
    with pytest.raises(ValueError, match="parameter servers"):
        td.get_strategy()


@pytest.mark.parametrize("launcher", ["tf_config", "slurm", "mpi"])
def test_the_check_command(jobs, launcher):
    command, port = ("-m", "torchdist", "check", "--json"), jobs.port()
    if launcher == "tf_config":
        workers = {"worker": [f"127.0.0.1:{port}", "127.0.0.1:1"]}
        processes = [jobs.start(*command, **task("worker", rank, workers)) for rank in range(2)]
    elif launcher == "slurm":
        processes = [
            jobs.start(*command, **srun("127.0.0.1", 2, PROCID=rank, LOCALID=rank), MASTER_PORT=port)
            for rank in range(2)
        ]
    elif shutil.which("mpirun.openmpi"):
        flags = ("--allow-run-as-root", "--oversubscribe", "--host", "localhost:2", "-n", "2")
        processes = [jobs.start(*command, prefix=("mpirun.openmpi", *flags))]
    else:
        pytest.skip("Open MPI is not installed")
    (line,) = [line for process in processes for line in finish(process).splitlines() if line.startswith("{")]
    facts = json.loads(line)
    assert (facts["launcher"], facts["strategy"], facts["world_size"], facts["hosts"]) == (
        launcher,
        "mirrored",
        2,
        1,
    )
    assert facts["latency_us"] > 0 < facts["bandwidth_mb_per_s"]


@pytest.mark.parametrize(
    ("text", "host"), [("fd00::1", "fd00::1"), ("[fd00::1]:8471", "fd00::1"), ("p:8471", "p"), ("p:1:q", "p")]
)
def test_a_tpu_hosts_address_loses_only_its_port(text, host):
    from torchdist.cluster import tpu

    assert tpu.resolve({"TPU_WORKER_HOSTNAMES": text}).host == host
