"""How ranks meet when the launcher's variables are odd or wrong."""

import json
import socket

import pytest

import torchdist as td
from tests.gpu.marks import gpus, stand_in_only
from tests.jobs import finish
from torchdist.collectives.control import stores

MEET = "print('sum', td.get_strategy().reduce(1, 'sum'))"


@pytest.mark.parametrize(
    ("others", "words"),
    [
        ([{"RANK": 1}] * 2, "RANK=1 is used twice"),
        ([{"RANK": 3, "WORLD_SIZE": 4}], "WORLD_SIZE=4, but rank 0 has 3"),
    ],
)
def test_a_rank_that_does_not_fit_is_named_to_all_at_once(jobs, others, words):
    shared = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.port()}
    script = jobs.script(MEET)
    ranks = [jobs.start(script, **shared | own) for own in [{"RANK": 0}, *others]]
    for process in ranks:
        assert words in finish(process, 1)


def test_a_second_rank_0_on_another_host(jobs, hosts):
    shared = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": hosts.addresses[0], "MASTER_PORT": 2222}
    script = jobs.script(MEET)
    ranks = [jobs.start(script, prefix=hosts.prefixes[host], **shared) for host in (0, 1)]
    for process in ranks:
        assert "RANK=0 is used twice" in finish(process, 1)


def test_a_port_in_use_and_a_name_that_does_not_resolve(monkeypatch):
    def unknown(host, *args):
        raise socket.gaierror("no such name")

    with socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True) as taken:
        variables = {
            "RANK": 0,
            "WORLD_SIZE": 2,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": taken.getsockname()[1],
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(RuntimeError, match=r"is rank 0, but port .* is in use"):
            td.get_strategy(device="cpu")
    monkeypatch.setattr(stores, "_NAME_SECONDS", 0.1)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(ValueError, match=r"'127\.0\.0\.1', but that name does not resolve"):
        td.get_strategy(device="cpu")


def test_only_the_chief_is_told_localhost(jobs, hosts):
    script = jobs.script("""
        with td.get_strategy() as strategy:
            torch.distributed.all_reduce(total := torch.ones(1))
            print(strategy.name, strategy.reduce(1, "sum"), total.item())
        with td.get_strategy("parameter_server", token="shared") as strategy:
            (count := td.Variable(0)).assign_add(1)
            strategy.barrier()
            print("central", count.read().item())
    """)
    ranks = [
        jobs.start(
            script,
            prefix=hosts.prefixes[rank],
            RANK=rank,
            WORLD_SIZE=2,
            MASTER_ADDR=address,
            MASTER_PORT=2222,
        )
        for rank, address in enumerate(["localhost", hosts.addresses[0]])
    ]
    for process in ranks:
        assert "multi_worker_mirrored 2 2.0\ncentral 2" in finish(process)


def test_names_that_have_only_ipv6_addresses(jobs, hosts):
    hosts.add_ipv6()
    (jobs.folder / "hosts").write_text(
        "127.0.0.1 localhost\n" + "".join(f"fd00::{n + 1} task-{n}\n" for n in range(3))
    )
    named = ("unshare", "--mount", "sh", "-c", 'mount --bind hosts /etc/hosts && exec "$@"', "sh")
    script = jobs.script("""
        strategy = td.get_strategy(token="shared")
        (count := td.Variable(0)).assign_add(1)
        torch.distributed.all_reduce(total := torch.ones(1))
        print("sums", count.read().item(), total.item())
    """)
    cluster = {"worker": ["task-0:2222", "task-1:2222"], "ps": ["task-2:2222"]}
    tasks = [
        jobs.start(script, prefix=(*prefix, *named), TF_CONFIG=json.dumps({"cluster": cluster, "task": task}))
        for prefix, task in zip(
            hosts.prefixes, [{"type": "worker"}, {"type": "worker", "index": 1}, {"type": "ps"}], strict=True
        )
    ]
    assert ["sums 2 2.0" in finish(process) for process in tasks] == [True, True, False]


@gpus(2)
@stand_in_only
@pytest.mark.parametrize(("visible", "code"), [("01", 0), ("00", 1)])
def test_srun_shows_each_rank_one_gpu(jobs, visible, code):
    script = jobs.script("""
        strategy = td.get_strategy()
        print(strategy.device, strategy.group.all_reduce(torch.ones(1, device=strategy.device)).item())
    """)
    step = {
        "STEP_ID": 0,
        "STEP_NUM_TASKS": 2,
        "STEP_TASKS_PER_NODE": 2,
        "STEP_NODELIST": "localhost",
        "GPUS_PER_TASK": 1,
    }
    shared = {f"SLURM_{name}": value for name, value in step.items()} | {"MASTER_PORT": jobs.port()}
    ranks = [
        jobs.start(script, SLURM_PROCID=rank, SLURM_LOCALID=rank, CUDA_VISIBLE_DEVICES=gpu, **shared)
        for rank, gpu in enumerate(visible)
    ]
    for process in ranks:
        assert ("are on the same one" if code else "cuda:0 2.0") in finish(process, code)
