"""Synchronous parameter servers lose and regain workers. The last processes of each run are the servers."""

import signal

import pytest

import torchdist as td
from tests.elastic.runs import Run
from tests.gpu.marks import gpus
from tests.jobs import finish, wait_for_output

KILL = "SIGKILL"
SERVERS = {"name": "parameter_server", "num_ps": 1}


@pytest.mark.parametrize(
    "plan",
    [
        {"options": SERVERS},
        {"options": SERVERS | {"num_ps": 2}, "table": {}},
        pytest.param({"options": SERVERS | {"device": "cuda"}}, marks=gpus(3)),
    ],
    ids=["dense", "a table on two servers", "gpu"],
)
def test_workers_are_lost_and_one_joins(jobs, plan):
    servers = range(3, 3 + plan["options"]["num_ps"])
    faults = [["0", 11, "update", KILL], ["1", 12, "forward", "await a joiner"], ["2", 19, "backward", KILL]]
    run = Run(jobs, servers.stop, faults=faults, restores=True, **plan)
    run.join("new")
    assert run.survive(1, "new") == [[3, 0], [2, 8], [3, 14], [2, 16]]
    assert "the newest checkpoint" in run[1].output()
    for server in servers:
        finish(run[server])


def test_a_worker_that_was_left_behind_cannot_change_the_servers(jobs):
    faults = [["0", 11, "before update", "SIGSTOP"], ["1", 20, "forward", "go on"]]
    run = Run(jobs, 4, faults=faults, options=SERVERS, variables={"TORCHDIST_SILENCE_LIMIT": 2})
    wait_for_output(run[1], "acting: go on")
    run[0].send_signal(signal.SIGCONT)
    finish(run[0], 1)
    run.release()
    assert run.survive(1, 2) == [[3, 0], [2, 8]]


def test_a_lost_server_fails_the_job(jobs):
    run = Run(jobs, 3, faults=[["all", 11, "forward", "go on"]], options=SERVERS | {"timeout": 5})
    wait_for_output(run[0], "acting: go on")
    run[2].kill()
    run.release()
    assert all("outlasts workers, but not servers" in finish(run[each], 1) for each in (0, 1))


@pytest.mark.parametrize(
    ("options", "words"),
    [({}, "Central storage would be lost"), ({"consistency": "async"}, "outlive each other already")],
)
def test_what_cannot_lose_a_worker_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        td.get_strategy("parameter_server", min_replicas=1, **options)


MADE_INSIDE = """
    strategy = td.get_strategy("parameter_server", num_ps=1, min_replicas=1, device="cpu")
    torch.manual_seed(0)
    model = strategy.prepare(torch.nn.Linear(4, 4))
    checkpointer = td.Checkpointer("run", every=1000, model=model)

    def train():
        torch.manual_seed(1)
        head, table = torch.nn.Linear(4, 1), td.ShardedEmbedding(3, 4)
        norm = strategy.prepare(torch.nn.BatchNorm1d(4, affine=False))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        strategy.prepare(model, optimizer)
        strategy.prepare(torch.nn.ModuleList([head, table]))
        optimizer.add_param_group({"params": [*head.parameters(), *table.parameters()]})
        while checkpointer.steps < 6:
            if checkpointer.steps == 2 and strategy.world_size == 1:
                print("waiting for a joiner", flush=True)
                while not strategy._setup.elasticity.membership.roster.applicants():
                    time.sleep(0.01)
            strategy.backward(head(norm(model(table(torch.arange(3))))).pow(2).mean())
            optimizer.step()
            optimizer.zero_grad()
            checkpointer.step()
        seen = strategy.gather(torch.cat([head.bias, table(torch.arange(3)).flatten()]).detach()[None])
        assert len(seen) == 2 and torch.equal(*seen)

    checkpointer.run(train)
"""


def test_a_joiner_shares_the_layers_and_tables_that_the_function_makes(jobs):
    first = jobs.ranks(MADE_INSIDE, 2, TORCHDIST_TOKEN="known")
    wait_for_output(first[0], "waiting for a joiner")
    for each in (jobs.start("train.py", TORCHDIST_JOIN="run", TORCHDIST_TOKEN="known"), *first):
        finish(each)
