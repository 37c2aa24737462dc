"""get_strategy's settings, and the launchers that it runs under."""

import argparse
import subprocess
import sys

import pytest
import torch

import torchdist as td
from tests.jobs import finish
from tests.strategies.test_same_answer import TOLERANCE, assert_same, oracle
from torchdist.strategies.common import devices

TWO_RANKS = {
    "RANK": "1",
    "WORLD_SIZE": "2",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "1",
}
LOOPS = [
    "shuffled",
    "batch_norm_2d",
    "large_layers",
    "unused_parameters",
    "iterable_dataset",
    "sparse_gradients",
]
TRAIN = f"""
    from tests.strategies.loops import run_loop
    strategy = td.get_strategy()
    results = [run_loop(strategy, name, shard) for name in {LOOPS} for shard in (False, True)]
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    with strategy.chief_first(local=True):
        first = not os.path.exists(marker := f"host{{os.environ.get('GROUP_RANK')}}")
        open(marker, "w").close()
    route = type(strategy._mesh.step._driver.transports.to(strategy.device)).__name__
    facts = [strategy.name, route, strategy.world_size, int(total), strategy.gather(strategy.local_rank)]
    torch.save([facts, first, results], f"{{strategy.rank}}.pt")
    strategy.print("the chief speaks")
"""


def check_job(jobs, processes, facts):
    assert "".join(map(finish, processes)).count("the chief speaks") == 1
    for rank, local_rank in enumerate(facts[-1]):
        found, first, results = torch.load(jobs.folder / f"{rank}.pt")
        assert found == facts and (first or local_rank)
        assert_same(results, [oracle(name) for name in LOOPS for _ in range(2)], TOLERANCE)


def test_under_torchrun(jobs):
    process = jobs.torchrun(
        jobs.script(TRAIN), "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={jobs.port()}"
    )
    check_job(jobs, [process], ["mirrored", "SharedMemory", 2, 2, [0, 1]])


def test_under_torchrun_on_hosts_of_different_sizes(jobs, hosts):
    sizes, route, local_ranks = (2, 1), "Hierarchy", [0, 1, 0]
    path, flags = (
        jobs.script(TRAIN),
        ["--nnodes=2", f"--master-addr={hosts.addresses[0]}", "--master-port=29500"],
    )
    processes = [
        jobs.torchrun(
            path, *flags, f"--node-rank={node}", f"--nproc-per-node={size}", prefix=hosts.prefixes[node]
        )
        for node, size in enumerate(sizes)
    ]
    check_job(jobs, processes, ["multi_worker_mirrored", route, sum(sizes), sum(sizes), local_ranks])


def test_after_a_restart_by_torchrun(jobs):
    script = """
    strategy = td.get_strategy()
    if strategy.rank == 0 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    strategy.print("total", strategy.reduce(1, "sum"))
    """
    flags = [
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={jobs.port()}",
    ]
    assert finish(jobs.torchrun(jobs.script(script), *flags)).count("total 2") == 1


def test_the_users_process_group_is_adopted_and_a_closed_strategy_can_be_replaced(jobs):
    script = """
    rank = int(sys.argv[1])
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    for _ in range(3):
        with td.get_strategy() as strategy:
            print(strategy.name, strategy.local_rank, strategy.reduce(rank, "sum"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    """
    processes = [jobs.start(jobs.script(script), rank, GLOO_SOCKET_IFNAME="lo") for rank in range(2)]
    assert [finish(process).count(f"mirrored {rank} 1") for rank, process in enumerate(processes)] == [3, 3]


def test_importing_starts_nothing():
    check = (
        "import sys, threading, torchdist as td, torch;"
        "assert threading.active_count() == 1 and not td.has_strategy();"
        "assert not torch.distributed.is_initialized();"
        "assert not {'rich', 'sklearn', 'numba', 'torch._dynamo'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_one_process_gets_one_device_and_the_same_one_again():
    assert td.current_strategy().name == "one_device" and not td.has_strategy()
    with td.get_strategy(device="cpu") as strategy:
        assert type(strategy) is td.OneDeviceStrategy and td.has_strategy()
        assert (
            td.get_strategy()
            is td.get_strategy("one_device", device="cpu")
            is td.current_strategy()
            is strategy
        )
        facts = (
            strategy.rank,
            strategy.local_rank,
            strategy.world_size,
            strategy.num_replicas,
            strategy.is_chief,
        )
        assert facts == (0, 0, 1, 1, True) and strategy.cluster.launcher == "none"
        assert strategy.group.all_reduce(torch.ones(1)) == 1
    assert not td.has_strategy()
    with pytest.raises(RuntimeError, match="closed"):
        strategy.barrier()


def test_an_argument_beats_the_environment(monkeypatch):
    monkeypatch.setenv("TORCHDIST_STRATEGY", "multi_worker_mirrored")
    monkeypatch.setenv("TORCHDIST_TIMEOUT", "7")
    monkeypatch.setenv("TORCHDIST_NUM_PS", "2")
    with td.get_strategy(tpu="ignored") as strategy:
        assert (type(strategy), strategy._setup.timeout) == (td.MultiWorkerMirroredStrategy, 7)
    with td.get_strategy("mirrored", timeout=9) as strategy:
        assert (type(strategy), strategy._setup.timeout) == (td.MirroredStrategy, 9)


@pytest.mark.parametrize("quote", ["", '"', "'"])
def test_settings_as_people_type_them(monkeypatch, quote):
    typed = {
        "STRATEGY": "Parameter-Server", "DEVICE": "CPU", "CONSISTENCY": "Async", "RPC": "ZMQ",
        "TIMEOUT": "50", "NUM_PS": "0", "AUDIT": "Off",
    }  # fmt: skip
    for name, text in typed.items():
        monkeypatch.setenv(f"TORCHDIST_{name}", f" {quote}{text}{quote}\r")
    monkeypatch.setenv("TORCHDIST_TOKEN", '"Se-cret"')
    with td.get_strategy() as strategy:
        assert strategy.name == "parameter_server"
        assert strategy._setup.settings == {
            "device": torch.device("cpu"), "consistency": "async", "rpc": "zmq", "timeout": 50, "num_ps": 0,
            "audit": False, "token": '"Se-cret"',
        }  # fmt: skip


def test_so_are_arguments():
    with td.get_strategy("Multi Worker Mirrored", device="CPU", transport="GLOO") as strategy:
        assert td.get_strategy("multi_worker_mirrored", device="cpu", transport="gloo") is strategy
        model, dtypes = strategy.prepare(torch.nn.Sequential(torch.nn.Linear(2, 2)), precision="BF16"), []
        model[0].register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
        model(torch.ones(1, 2))
        assert dtypes == [torch.bfloat16]


def test_flags():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    td.add_arguments(parser)
    with td.from_arguments(
        parser.parse_args(["--strategy=mirrored", "--timeout=5", "--defrag=off"])
    ) as strategy:
        assert strategy.name == "mirrored"
        assert strategy._setup.settings == {"device": torch.device("cpu"), "timeout": 5, "defrag": False}
    assert td.from_arguments(parser.parse_args(["--num-ps=2", "--consistency=async"])).name == "one_device"


@pytest.mark.parametrize(
    ("name", "options", "environment", "words"),
    [
        ("ddp", {}, {}, "'ddp'.* one_device, mirrored, multi_worker_mirrored"),
        (None, {}, {"TORCHDIST_STRATEGY": "ddp"}, "TORCHDIST_STRATEGY"),
        (None, {"trasnport": "shm"}, {}, "'trasnport'.* device, transport, timeout"),
        ("one_device", {"transport": "shm"}, {}, "one_device has no option 'transport'"),
        ("mirrored", {"transport": "mpi"}, {}, "auto, shm, gloo, nccl"),
        (None, {"device": "gpu"}, {}, "Unknown device"),
        (None, {"device": "cuda:99"}, {}, "device='cpu'"),
        (None, {}, {"TORCHDIST_TIMEOUT": "soon"}, "TORCHDIST_TIMEOUT .* positive number"),
        (None, {}, {"TORCHDIST_DEFRAG": "maybe"}, "TORCHDIST_DEFRAG"),
        ("one_device", {}, TWO_RANKS, "own copy"),
        (None, {}, {**TWO_RANKS, "TORCHDIST_SILENCE_LIMIT": "never"}, "TORCHDIST_SILENCE_LIMIT"),
        ("mirrored", {}, {**TWO_RANKS, "WORLD_SIZE": "4"}, "multi_worker_mirrored"),
        (None, {}, {"RANK": "1", "MASTER_ADDR": "127.0.0.1"}, "half set.* WORLD_SIZE"),
        (None, {}, {"RANK": "1", "WORLD_SIZE": "2"}, "MASTER_ADDR, MASTER_PORT"),
        (None, {}, {"LOCAL_RANK": "0"}, "half set"),
        (None, {}, {**TWO_RANKS, "RANK": "2"}, "RANK='2' .* from 0 to 1"),
        (None, {}, {**TWO_RANKS, "MASTER_PORT": "http"}, "MASTER_PORT='http'"),
    ],
)
def test_bad_settings(monkeypatch, name, options, environment, words):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=words):
        td.get_strategy(name, **options)
    assert not td.has_strategy()


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)

    return pretend


def test_more_local_ranks_than_gpus(monkeypatch, gpus):
    gpus(1)
    for variable, value in TWO_RANKS.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=r"2 ranks but 1 GPUs.*--nproc-per-node=1"):
        td.get_strategy()


def test_one_process_with_several_gpus_says_how_to_use_them(gpus):
    gpus(4)
    with pytest.warns(td.TorchdistWarning, match="torchrun --nproc-per-node=4"):
        assert devices.choose(None, 0, 1, alone=True) == torch.device("cuda:0")
    assert devices.choose(None, 3, 4, alone=False) == torch.device("cuda:3")
