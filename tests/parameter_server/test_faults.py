import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import torchdist as td
from tests.embedding import growing, test_growing
from tests.jobs import finish, wait_for
from tests.parameter_server.test_training import resumable, step
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same, oracle
from torchdist import context
from torchdist.strategies.parameter_server.replicas import ServerReplicas
from torchdist.strategies.parameter_server.server.journal import Journal
from torchdist.strategies.parameter_server.server.state import RECORDS, ServerState

FORMATS = Path(__file__).parent / "formats"


def counting_model(strategy):
    """Each update adds 1 to every weight, on both servers, and to row 1 of the table."""
    model = torch.nn.ModuleList(
        [
            torch.nn.Linear(400, 400, bias=False),
            td.ShardedEmbedding.from_pretrained(torch.zeros(3, 1), freeze=False),
        ]
    )
    torch.nn.init.zeros_(model[0].weight)
    model, optimizer = strategy.prepare(model, td.optim.SGD(model.parameters(), 1.0))

    def update():
        optimizer.zero_grad()
        strategy.backward(-model[0].weight.sum() - model[1](torch.tensor([1])).sum())
        optimizer.step()

    def counts():
        state = strategy.state_dict(model)
        return {
            *state["0.weight"].unique().tolist(),
            state["1.weight"][1].item(),
            strategy.global_step.read().item(),
        }

    return update, counts


def test_thirty_kills_leave_the_counters_exact(tasks, tmp_path):
    def work(strategy):
        update, counts = counting_model(strategy)
        counters = [td.Variable(0), td.Variable(0)]

        def count():
            ticket = counters[0].assign_add(1)
            update()
            strategy.update(counters[1], torch.add, 1)
            return ticket.item()

        coordinator, tickets = td.Coordinator(strategy, [count]), []
        while not (tmp_path / "enough").exists():
            tickets += [future.result() for future in [coordinator.schedule(count) for _ in range(6)]]
            (tmp_path / f"round {len(tickets)}").touch()
        return sorted(tickets), counts() | {counter.read().item() for counter in counters}

    job = tasks(work, ranks=3, servers=2, consistency="async", snapshot_dir=str(tmp_path / "snapshots"))
    draw = random.Random(0)
    for _ in range(30):
        rounds = len(list(tmp_path.glob("round*")))
        wait_for(lambda: len(list(tmp_path.glob("round*"))) > rounds or not job.is_alive(0))  # noqa: B023
        time.sleep(draw.random() / 20)
        job.kill(victim := draw.randint(1, 4))
        job.start(victim)
    (tmp_path / "enough").touch()
    tickets, counts = job.result(0)
    assert tickets == list(range(1, len(tickets) + 1)) and counts == {len(tickets)} and len(tickets) >= 180


@pytest.mark.parametrize("launcher", ["agent", "tf_config"])
def test_synchronous_workers_outlive_restarts_of_their_servers(tasks, tmp_path, launcher):
    def work(strategy):
        def note(*_):
            if strategy.is_chief:
                (tmp_path / f"step {time.monotonic()}").touch()

        register_optimizer_step_pre_hook(note)
        return loops.run_loop(strategy, "groups_schedulers_and_clipping", False), loops.run_loop(
            strategy, "adam", False
        )

    job = tasks(work, servers=2, launcher=launcher, snapshot_dir=str(tmp_path / "snapshots"))
    for number in range(4):
        wait_for(lambda: len(list(tmp_path.glob("step*"))) > 4 * number)  # noqa: B023
        job.kill(2 + number % 2)
        job.start(2 + number % 2)
    for task in range(2):
        assert_same(
            list(job.result(task)), [oracle("groups_schedulers_and_clipping"), oracle("adam")], TOLERANCE
        )


def waiting_work(strategy, folder):
    update, counts = counting_model(strategy)
    strategy.barrier()
    (folder / f"{strategy.rank} {os.getpid()}").touch()
    while not (folder / "enough").exists():
        update()
    return counts()


def started(job, folder, *ranks):
    wait_for(lambda: all((folder / f"{rank} {job.pid(rank)}").exists() for rank in ranks))


@pytest.mark.parametrize("launcher", ["agent", "hand", "tf_config with chief"])
def test_asynchronous_workers_outlive_the_chief_which_rejoins(tasks, tmp_path, launcher):
    job = tasks(waiting_work, tmp_path, launcher=launcher, consistency="async")
    started(job, tmp_path, 0, 1)
    job.kill(0)
    job.start(0)
    started(job, tmp_path, 0)
    (tmp_path / "enough").touch()
    assert all(min(counts) > 0 for counts in job.results())


def test_synchronous_workers_hear_of_a_lost_one_and_the_servers_exit(tasks, tmp_path):
    job = tasks(waiting_work, tmp_path, ranks=3, servers=2)
    started(job, tmp_path, 0, 1, 2)
    job.kill(1)
    for task in (0, 2):
        error = job.error(task)
        assert isinstance(error, td.PeerLostError) and error.ranks == [1]
    job.results()


def test_servers_exit_when_all_workers_are_gone_and_a_new_job_resumes_their_snapshot(tasks, tmp_path):
    options = {"consistency": "async", "snapshot_dir": str(tmp_path / "snapshots")}

    def work(strategy, dies):
        update, counts = counting_model(strategy)
        update()
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return counts()

    job = tasks(work, True, ranks=1, starts=False, **options)
    job.start(0)
    job.start(1, timeout=5)
    assert job.error(0) == signal.SIGKILL and job.result(1) is None
    assert tasks(work, False, ranks=1, **options).results() == [{2}]
    assert tasks(work, False, ranks=1, **options).results() == [{1}]  # a finished job's is not used again


def test_a_new_job_gets_no_old_results_and_no_servers_of_different_jobs(tasks, tmp_path):
    options = {"servers": 2, "consistency": "async", "snapshot_dir": str(tmp_path / "snapshots")}

    def work(strategy, word):
        (tmp_path / f"{strategy.broadcast(word)} {strategy.rank}").touch()
        signal.pause()

    for word in ("old", "new"):
        with tasks(work, word, **options):
            wait_for(lambda: len(list(tmp_path.glob(f"{word} ?"))) == 2)  # noqa: B023
    (tmp_path / "snapshots/server-0-of-2.journal").unlink()
    assert "other servers have lost theirs" in str(tasks(work, "mixed", **options).error(0))


def test_a_coordinators_job_is_finished_when_its_chief_is(tasks, tmp_path):
    def work(strategy):
        def run():
            if strategy.rank == 1:
                (tmp_path / "dying").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            wait_for((tmp_path / "dying").exists)

        coordinator = td.Coordinator(strategy, [run])
        for _ in range(2):
            coordinator.schedule(run)

    job = tasks(work, ranks=3, consistency="async", snapshot_dir=str(tmp_path), timeout=10)
    assert job.result(0) is job.result(3) is None and not list(tmp_path.glob("*.journal"))


def test_run_ends_a_restarted_worker_whose_servers_have_left(jobs):
    script = """
    td.get_strategy(consistency="async")
    sys.exit(3)
    """
    output = finish(jobs.start("-m", "torchdist", "run", "--ps", 1, jobs.script(script)), 3)
    assert "the first failure: rank 0" in output


@pytest.mark.parametrize("fault", ["stays away", "freezes", "has no snapshot"])
def test_a_lost_server_is_named(tasks, tmp_path, fault):
    job = tasks(waiting_work, tmp_path, ranks=1, servers=2, timeout=60 if "snapshot" in fault else 3)
    started(job, tmp_path, 0)
    job.signal(2, signal.SIGSTOP) if fault == "freezes" else job.kill(2)
    if "snapshot" in fault:
        job.start(2)
    error = job.error(0)
    assert (
        isinstance(error, td.PeerLostError)
        and "/job:ps/task:1" in str(error)
        and "snapshot_dir" in str(error)
    )


def test_a_worker_that_waits_for_a_lost_server_is_not_blamed_alone(tasks, tmp_path):
    def work(strategy):
        table = td.ShardedEmbedding(4, 2)
        strategy.barrier()
        (tmp_path / f"ready {strategy.rank}").touch()
        wait_for((tmp_path / "go").exists)
        table(torch.arange(2)) if strategy.rank else strategy.group.barrier(timeout=3)

    job = tasks(work)
    wait_for(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    job.kill(2)
    (tmp_path / "go").touch()
    assert "since it is waiting for parameter server 0" in str(job.error(0))


def test_nor_is_one_whose_own_wait_for_it_has_just_ended(tasks, tmp_path):
    """The two waits have the same limit, and so may end together."""

    def work(strategy):
        strategy.barrier()
        (tmp_path / f"ready {strategy.rank}").touch()
        wait_for((tmp_path / "go").exists)
        if strategy.rank == 0:
            wait_for((tmp_path / "given up").exists)
            strategy.group.barrier(timeout=0.5)
        with pytest.raises(td.PeerLostError):
            context.part(ServerReplicas, strategy).servers.call(0, "read_variable", 0.5, key="global_step")
        (tmp_path / "given up").touch()
        wait_for((tmp_path / "over").exists)

    job = tasks(work)
    wait_for(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    job.kill(2)
    (tmp_path / "go").touch()
    assert "since it is waiting for parameter server 0" in str(job.error(0))
    (tmp_path / "over").touch()


def test_a_server_that_no_worker_reaches_says_so(tasks):
    job = tasks(print, starts=False, launcher="tf_config", timeout=0.5)
    job.start(2)
    assert "No worker has reached" in str(job.error(2))


def test_a_signal_to_every_task_leaves_the_servers_until_the_workers_have_saved(tasks, tmp_path):
    def work(strategy):
        model = loops.mlp()
        model, optimizer = strategy.prepare(model, loops.adamw(model))
        checkpointer = td.Checkpointer(tmp_path / "run", model=model, optimizer=optimizer)
        with checkpointer.watch():
            while True:
                step(strategy, model, optimizer)
                checkpointer.step()
                (tmp_path / "training").touch()

    job = tasks(work)
    wait_for((tmp_path / "training").exists)
    for task in (2, 1, 0):
        job.signal(task, signal.SIGTERM)
    assert [job.outcome(task)["code"] for task in range(3)] == [75, 75, 0]
    assert td.load_weights(tmp_path / "run").keys() == loops.mlp().state_dict().keys()


# Whole scripts


def test_run_restarts_just_the_task_that_died(jobs):
    script = """
    server = int(os.environ["RANK"]) == 2
    open(f"started {os.environ['RANK']} {os.getpid()}", "w")
    if server:
        open("server", "w").write(str(os.getpid()))
    strategy = td.get_strategy(consistency="async", snapshot_dir="snapshots")
    total = td.Variable(0)
    if strategy.rank == 1 and not os.path.exists("killed"):
        total.assign_add(1)
        open("killed", "w")
        os.kill(int(open("server").read()), signal.SIGKILL)
        total.assign_add(1)
        os.kill(os.getpid(), signal.SIGKILL)
    total.assign_add(10)
    while total.read() < 22:
        time.sleep(0.01)
    print("total", total.read().item())
    """
    output = finish(jobs.start("-m", "torchdist", "run", "-n", 2, "--ps", 1, jobs.script(script)))
    assert output.count("total 22") == 2
    assert sorted(path.name.split()[1] for path in jobs.folder.glob("started*")) == ["0", "1", "1", "2", "2"]


def test_launch_starts_the_servers(tmp_path):
    results = td.launch(resumable, tmp_path, None, strategy="parameter_server", num_ps=1, device="cpu")
    assert len(results) == 2 and results[0][-2:] == [82, 12]


def test_tf_config_tasks_with_two_replicas(jobs):
    script = """
    strategy = td.get_strategy(replicas_per_worker=2, consistency="async")
    total = td.Variable(10)
    total.assign_add(strategy.rank)
    strategy.barrier()
    strategy.print("total", total.read().item(), strategy.name, strategy.world_size)
    """
    cluster = {"worker": [f"127.0.0.1:{jobs.port()}" for _ in range(2)], "ps": [f"127.0.0.1:{jobs.port()}"]}
    processes = [
        jobs.start(
            jobs.script(script),
            TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": job, "index": index}}),
        )
        for job, index in (("worker", 0), ("worker", 1), ("ps", 0))
    ]
    assert "total 16 parameter_server 4" in "".join(map(finish, processes))


# The journal


def resumed(folder, servers=1):
    state = ServerState(torch.device("cpu"))
    Journal(str(folder), 0, servers, state).close(finished=False)
    return state


def test_growing_tables_outlive_restarts_of_their_servers(tasks, tmp_path):
    def work(strategy):
        register_optimizer_step_pre_hook(lambda *_: (tmp_path / f"step {time.monotonic()}").touch())
        return growing.train(strategy, 100, "Adam")

    job = tasks(work, servers=2, snapshot_dir=str(tmp_path / "snapshots"))
    for number in range(4):
        wait_for(lambda: len(list(tmp_path.glob("step*"))) > 3 * number)  # noqa: B023
        job.kill(2 + number % 2)
        job.start(2 + number % 2)
    for task in range(2):
        torch.testing.assert_close(job.result(task), growing.train(Plain(), 100, "Adam"), rtol=0, atol=1e-9)


def test_a_copy_follows_a_growing_table_that_asynchronous_workers_train(tasks):
    def work(strategy):
        table, _, update = test_growing.learner(strategy, max_rows=50)
        copy, since, draw = {}, 0, torch.Generator().manual_seed(strategy.rank)
        for number in range(41):
            update(torch.randint(300, (20,), generator=draw)) if number < 40 else strategy.barrier()
            now = strategy.global_step.read()
            growing.follow(copy, table.changes(since))
            since = now
        state = strategy.state_dict(table)
        assert 45 <= len(copy) <= 50 and sorted(copy) == state["keys"].tolist()
        assert torch.equal(torch.stack([copy[key] for key in sorted(copy)]), state["weight"])

    tasks(work, ranks=2, servers=2, consistency="async").results()


def test_a_journal_with_a_growing_table_opens(tmp_path):
    """Format 2: keys 1 to 3 were loaded as zeros, SGD(lr=1) saw 3 and 4, and max_rows=3 evicted 1 and 2."""
    folder = shutil.copytree(FORMATS / "2", tmp_path / "copy")
    for state in (resumed(folder), resumed(folder)):  # the second from the snapshot that the first wrote
        found = state.weights.keyed.export("table 0")
        assert dict(zip(found["keys"].tolist(), found["weight"].tolist(), strict=True)) == {3: [-1], 4: [-1]}
        assert sorted(found["removed_keys"].tolist()) == [1, 2]
        assert state.weights.read_state("optimizer 0", "table 0", None)[0]["momentum_buffer"].tolist() == [
            [1],
            [1],
        ]


@pytest.mark.parametrize("version", [1])
def test_journals_of_every_version_open(tmp_path, version):
    """Each has a snapshot after a step of SGD(lr=1, momentum=0.5) on gradients of -1, then another."""
    state = resumed(shutil.copytree(FORMATS / str(version), tmp_path / "copy"))
    assert state.variables["global_step"][0] == 2 and state.variables["variable 0"][0] == 7
    assert state.weights.pieces["0"].tolist() == [[2.5, 2.5]]
    assert state.weights.pieces["table 0"].tolist() == [[0], [2.5]]
    assert state.weights.read_state("optimizer 0", "0", None)[0]["momentum_buffer"].tolist() == [[-1.5, -1.5]]


def test_a_journal_with_every_kind_of_record_opens(tmp_path, monkeypatch):
    """The same records twice, for model 0 and then model 1. The first round is in the snapshot."""
    applied, apply = set(), ServerState.apply
    monkeypatch.setattr(
        ServerState, "apply", lambda self, *record: applied.add(record[0]) or apply(self, *record)
    )
    folder = shutil.copytree(FORMATS / "1-every-record", tmp_path / "copy")
    for state in (resumed(folder), resumed(folder)):  # the second from the snapshot that the first wrote
        weights = state.weights
        for n in (0, 1):
            assert state.variables[f"variable {n}"] == [3, 1] and state.notes[f"loader {n}"] == n
            assert weights.pieces[str(n)].tolist() == [-1, 0]
            assert weights.pieces[f"table {n}"].tolist() == [[0], [2]]
            assert weights.read_state(f"optimizer {n}", str(n), None)[0]["momentum_buffer"].tolist() == [2, 2]
            assert weights.read_shared_state(f"optimizer {n}") == {"count": n}
            assert state.recall([f"crew {n}", "a life", 1]) == {"result": {}}
            assert state.recall(["task", 4 + n, 1, 4]) == {"result": None}
            assert state.exchanges[n, 0]["data"] == [n, n]
        assert (state.seen, state.done, len(state.declared)) == ({0, 1}, {1}, 8)
        assert state.clocks == {0: 11, 1: 11, 2: 3, 3: 3} and state.variables["global_step"][0] == 2
        assert (state.coordinator, state.tasks_made, state.floor) == ("chief 1", 6, 4)
        assert (list(state.tasks), state.holders) == ([5], {5: (1, "a life")})
        assert state.inboxes == {0: {1: {"result": 1}}}
    resumed(shutil.copytree(FORMATS / "2", tmp_path / "later"))
    assert applied == RECORDS.keys()


def test_a_torn_journal_loses_only_its_last_record_and_a_damaged_one_is_refused(tmp_path):
    whole = (FORMATS / "1" / "server-0-of-1.journal").read_bytes()
    path = tmp_path / "server-0-of-1.journal"
    path.write_bytes(whole[:-3])
    assert resumed(tmp_path).variables["global_step"][0] == 1
    draw = random.Random(0)
    for place in (0, *draw.sample(range(19, len(whole)), 60)):
        path.write_bytes(damaged := whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
        with pytest.raises(td.CheckpointError, match="damaged"):
            resumed(tmp_path)
        assert path.read_bytes() == damaged
    path.write_bytes(whole[:17] + b"\x03" + whole[18:])
    with pytest.raises(td.CheckpointError, match="Upgrade"):
        resumed(tmp_path)
    with pytest.raises(td.CheckpointError, match="another number of servers"):
        resumed(tmp_path, servers=2)
