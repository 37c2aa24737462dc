"""Three hosts, as network namespaces."""

import json

import pytest
import torch

from tests.jobs import finish
from tests.strategies.test_same_answer import TOLERANCE, assert_same, oracle

LOOPS = ["shuffled", "batch_norm_2d", "large_layers", "groups_schedulers_and_clipping"]
TRAIN = f"""
    from tests.strategies.loops import run_loop
    strategy = td.get_strategy()
    torch.save([strategy.name, [run_loop(strategy, name, True) for name in {LOOPS}]], f"{{strategy.rank}}.pt")
"""


@pytest.mark.parametrize("launcher", ["torchrun", "tf_config"])
@pytest.mark.parametrize(("name", "servers"), [("multi_worker_mirrored", 0), ("parameter_server", 1)])
def test_the_same_answer(jobs, hosts, launcher, name, servers):
    path, workers, processes = jobs.script(TRAIN), 3 - servers, []
    addresses = [f"{address}:2222" for address in hosts.addresses]
    cluster = {"worker": addresses[:workers], "ps": addresses[workers:]}
    for host, prefix in enumerate(hosts.prefixes):
        shared = {"prefix": prefix, "TORCHDIST_TOKEN": "known to all three"}
        if launcher == "torchrun":
            flags = [
                "--nnodes=3",
                f"--node-rank={host}",
                f"--master-addr={hosts.addresses[0]}",
                "--master-port=2222",
            ]
            processes.append(jobs.torchrun(path, *flags, TORCHDIST_NUM_PS=servers, **shared))
        else:
            task = {"type": "worker" if host < workers else "ps", "index": host % workers}
            processes.append(
                jobs.start(path, TF_CONFIG=json.dumps({"cluster": cluster, "task": task}), **shared)
            )
    for process in processes:
        finish(process)
    for rank in range(workers):
        assert_same(torch.load(jobs.folder / f"{rank}.pt"), [name, list(map(oracle, LOOPS))], TOLERANCE)
