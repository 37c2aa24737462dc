"""Workers of other jobs, other users, proxies, pauses, and a chief that has frozen."""

import contextlib
import signal
import socket
import threading
import time

import pytest
import torch

import torchdist as td
from tests.jobs import wait_for
from torchdist.cluster import Cluster, tokens
from torchdist.strategies.parameter_server.rpc import addresses, keys, wire, zeromq


def count_until_told(strategy, folder):
    steps = td.Variable(0)
    folder.mkdir(exist_ok=True)
    (folder / f"training {strategy.rank}").touch()
    for done in range(10**6):
        if (folder / "done").exists():
            return done, int(steps.read())
        steps.assign_add(1)
        time.sleep(0.02)


@pytest.mark.parametrize("consistency", ["sync", "async"])
def test_a_worker_of_another_job_is_refused_and_changes_nothing(tasks, tmp_path, consistency):
    job = tasks(count_until_told, tmp_path, ranks=1, launcher="tf_config", consistency=consistency)
    wait_for((tmp_path / "training 0").exists)
    other = tasks(
        count_until_told, tmp_path, ranks=1, launcher="tf_config", consistency=consistency, starts=False
    )
    other.ports = job.ports
    other.start(0)
    assert isinstance(error := other.error(0), PermissionError) and "rank 0 is taken" in str(error)
    (tmp_path / "done").touch()
    ((done, counted),) = job.results()
    assert done == counted


def test_a_paused_worker_finds_its_server_there_unless_another_has_taken_its_place(
    tasks, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHDIST_SILENCE_LIMIT", "1")
    paused, replaced, heir = (
        tasks(
            count_until_told,
            tmp_path / name,
            ranks=1,
            launcher="tf_config",
            consistency="async",
            starts=name != "heir",
        )
        for name in ("paused", "replaced", "heir")
    )
    for job, name in ((paused, "paused"), (replaced, "replaced")):
        wait_for((tmp_path / name / "training 0").exists)
        job.signal(0, signal.SIGSTOP)
    heir.ports = replaced.ports
    heir.start(0)
    wait_for((tmp_path / "heir/training 0").exists)
    for job in (paused, replaced):
        job.signal(0, signal.SIGCONT)
    assert "another worker has taken rank 0" in str(replaced.error(0))
    for name in ("paused", "heir"):
        (tmp_path / name / "done").touch()
    assert len(set(paused.results()[0])) == 1 and heir.result(0)


def test_a_frozen_chiefs_store_holds_no_worker_up(tasks, tmp_path):
    job = tasks(count_until_told, tmp_path, launcher="hand", consistency="async", timeout=4)
    wait_for((tmp_path / "training 1").exists)
    job.signal(0, signal.SIGSTOP)
    job.kill(2)
    assert isinstance(error := job.error(1), td.PeerLostError) and "server 0" in str(error)


def test_a_server_gives_up_on_a_frozen_worker_aloud(tasks, tmp_path):
    job = tasks(count_until_told, tmp_path, ranks=1, consistency="async", timeout=3)
    wait_for((tmp_path / "training 0").exists)
    job.signal(0, signal.SIGSTOP)
    assert "rank 0 has been silent for 3 s" in str(job.error(1))


@contextlib.contextmanager
def echoing(secret):
    listener, is_over = zeromq.ZmqListener("127.0.0.1", [0], secret), threading.Event()

    def serve():
        with contextlib.closing(listener):
            while not is_over.is_set():
                if request := listener.receive(0.02):
                    request.reply(request.message)

    (thread := threading.Thread(target=serve)).start()
    try:
        yield "127.0.0.1", listener.port
    finally:
        is_over.set()
        thread.join()


def call(address, secret, seconds=30):
    with contextlib.closing(zeromq.ZmqCaller(lambda _: address, secret, None, seconds)) as caller:
        return caller.exchange({0: "hello"}, seconds, {})[0]


def test_a_launchers_token_keeps_other_users_out():
    here = Cluster("torchrun", world_size=2, local_world_size=2, host="127.0.0.1")
    ours, theirs = (addresses.keys_for(here, {"token": tokens.make()}) for _ in range(2))
    assert not ours.encrypts and addresses.keys_for(Cluster(), {}) is not None
    with echoing(ours) as address:
        assert call(address, ours) == "hello"
        for secret in (None, theirs, keys.derive("a guess")):
            with pytest.raises(PermissionError):
                call(address, secret)
    store = torch.distributed.HashStore()
    with addresses.listening(here, 0, theirs, store) as impostor:
        assert addresses.finder(here, store, ours)(0) is None
        assert addresses.finder(here, store, theirs)(0) == ("127.0.0.1", impostor.port)


def test_a_proxy_that_hangs_up_is_not_taken_for_a_wrong_token():
    def hang_up():
        with contextlib.suppress(OSError):
            while True:
                proxy.accept()[0].close()
                hang_ups.append(1)

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        hang_ups = []
        threading.Thread(target=hang_up, daemon=True).start()
        with pytest.raises(td.PeerLostError, match="has not answered"):
            call(proxy.getsockname(), keys.derive("right"), 1.5)
        proxy.shutdown(socket.SHUT_RDWR)
    assert len(hang_ups) > 2


def test_restoring_sends_bytes_in_proportion_to_the_tensors(tmp_path, monkeypatch):
    def restore_bytes(tensors):
        with td.ParameterServerStrategy(device="cpu") as strategy:
            model = torch.nn.ParameterList(torch.ones(4) for _ in range(tensors))
            model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters()))
            checkpointer = td.Checkpointer(tmp_path / str(tensors), model=model, optimizer=optimizer)
            checkpointer.save()
            sizes.clear()
            checkpointer.restore()
            return sum(sizes)

    sizes, serialise = [], wire.serialise
    monkeypatch.setattr(
        wire, "serialise", lambda message: sizes.extend(map(len, parts := serialise(message))) or parts
    )
    assert restore_bytes(200) < 2.2 * restore_bytes(100)
