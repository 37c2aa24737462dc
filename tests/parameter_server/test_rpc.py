import contextlib
import json
import math
import os
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from socket import create_server

import numpy as np
import pytest
import torch
import zmq

import torchdist as td
from tests.jobs import wait_for
from tests.strategies.test_same_answer import assert_same
from torchdist.strategies.parameter_server.rpc import keys, wire, zeromq


def frames_of(message, number=7):
    return [(prefix, bytes(payload)) for prefix, payload in wire.frames(number, wire.serialise(message))]


class Payload(bytearray):
    def read_into(self, space):
        space[: len(self)] = self[: len(space)]
        return len(self)

    def take(self):
        return memoryview(self)


def feed(assembler, frames):
    return [message for prefix, payload in frames for message in assembler.feed(prefix, Payload(payload))]


SMALL = {
    "a": [torch.arange(6.0).view(2, 3).T, (1, math.inf)],
    2: torch.eye(3).to_sparse(),
    "t": torch.float16,
    "n": np.arange(3),
}


def test_messages_survive_their_frames():
    message = {
        "large": torch.randn(2_700_001),
        "gradients": {"adopted": torch.randn(300, 70, dtype=torch.float64)},
        "many": [torch.full((8000,), number, dtype=torch.bfloat16) for number in range(300)],
        "odd": [
            torch.empty(0, 3),
            torch.tensor(True),
            torch.randn(3, dtype=torch.complex64).conj(),
            "é" * 600_000,
        ],
    }
    frames, into = frames_of(message), torch.empty(2_700_001)
    assert max(len(payload) for _, payload in frames) == wire.FRAME_BYTES
    (found,) = feed(wire.Assembler(into={"/large": into}), frames)
    assert_same(found, message, 0)
    assert found["large"] is into


def test_fuzzed_frames_are_refused_or_parsed_and_the_next_message_is_unharmed():
    draw, assembler, refused = random.Random(0), wire.Assembler(), 0
    ((prefix, payload),) = frames_of(SMALL)
    text = payload[: wire.PREFIX.unpack(prefix)[3]].decode()
    words = [
        "-1",
        "1e99",
        "99999999999999",
        "null",
        "[]",
        "{}",
        '"load"',
        '"qint8"',
        "[" * 3000,
        '{"$tensor":"x"}',
        '{"$dtype":"save"}',
        "true",
    ]
    for _ in range(4000):
        head, body = bytearray(prefix), bytearray(payload)
        match draw.randrange(5):
            case 0:
                head[draw.randrange(len(head))] = draw.randrange(256)
            case 1:
                for _ in range(draw.randint(1, 4)):
                    body[draw.randrange(len(body))] = draw.randrange(256)
            case 2:
                head = head[: draw.choice([len(head), draw.randrange(40)])]
                body = body[: draw.randrange(len(body))]
            case 3:
                head, body = draw.randbytes(draw.randrange(60)), draw.randbytes(draw.randrange(60))
            case 4:
                start = draw.randrange(len(text))
                changed = (text[:start] + draw.choice(words) + text[start + draw.randrange(12) :]).encode()
                body = changed + payload[len(text) :]
                head = wire.PREFIX.pack(b"tdps", wire.VERSION, 7, len(changed), 0, len(body))
        try:
            feed(assembler, [(bytes(head), bytes(body))])
        except wire.ProtocolError:
            refused += 1
        assert feed(assembler, frames_of([1], 8)) == [[1]]
    assert refused > 2500


def framed(text, version=wire.VERSION, text_bytes=None):
    data = json.dumps(text).encode()
    return [wire.PREFIX.pack(b"tdps", version, 7, text_bytes or len(data), 0, len(data)), data]


def patient(strategy, folder):
    total = td.Variable(0)
    (folder / "ready").touch()
    wait_for((folder / "go").exists)
    return total.assign_add(1).item()


def test_a_server_refuses_bad_frames_and_serves_on(tasks, tmp_path):
    job = tasks(patient, tmp_path, ranks=1, launcher="tf_config")
    wait_for((tmp_path / "ready").exists)
    listening = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    assert [row[1] for row in listening if row[3] == "0A" and row[1].endswith(f":{job.ports[1]:04X}")] == [
        f"0100007F:{job.ports[1]:04X}"
    ]
    good = framed([[1], []])
    cases = [
        ([b"GET / HTTP/1.1"], "not torchdist's"),
        (framed([[], []], version=2), "protocol version 2"),
        ([good[0], good[1][:-1]], "but has"),
        ([good[0]], "but has 0"),
        ([good[0][:20], good[1]], "wrong length"),
        (framed([[], []], text_bytes=1 << 40), "past the limit"),
        (framed([[], [["x", "float32", [1 << 40]]]]), "pass the limit"),
        (good, "not a call"),
        (framed([["_change", 0, "", 1, None, 1, [], {}], []]), "not a call"),
    ]
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        socket.connect(f"tcp://127.0.0.1:{job.ports[1]}")
        for frames, words in cases:
            socket.send_multipart(frames)
            assert words in feed(wire.Assembler(), [socket.recv_multipart()])[0]["fault"]["message"]
        socket.send_multipart([good[0], bytes(2 * wire.FRAME_BYTES)])
        assert monitor.poll(60_000) and struct.unpack_from("<H", monitor.recv())[0] == zmq.EVENT_DISCONNECTED
        socket.disable_monitor()
        monitor.close()
    (tmp_path / "go").touch()
    assert job.results() == [1]


@pytest.mark.parametrize("token", ["another", None])
def test_a_wrong_token_is_refused_and_the_server_serves_on(tasks, token):
    job = tasks(
        lambda strategy: td.Variable(5).read().item(),
        ranks=1,
        launcher="tf_config",
        token="right",
        starts=False,
    )
    job.start(1)
    job.start(0, token=token)
    error = job.error(0)
    assert isinstance(error, PermissionError) and "TORCHDIST_TOKEN" in str(error)
    job.start(0)
    assert job.results() == [5]


def test_knowing_the_servers_public_key_is_not_enough(tasks, tmp_path):
    job = tasks(patient, tmp_path, ranks=1, launcher="tf_config", token="right")
    wait_for((tmp_path / "ready").exists)
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey, socket.linger = keys.derive("right").server.public, 0
        monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH)
        socket.connect(f"tcp://127.0.0.1:{job.ports[1]}")
        assert struct.unpack_from("<H", monitor.recv())[0] == zmq.EVENT_HANDSHAKE_FAILED_AUTH
        socket.disable_monitor()
        monitor.close()
    (tmp_path / "go").touch()
    assert job.results() == [1]


@pytest.mark.parametrize("job", ["worker", "ps"])
def test_several_hosts_need_a_token(monkeypatch, job):
    cluster = {"worker": ["one.invalid:1"], "ps": ["two.invalid:1"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}}))
    with pytest.raises(ValueError, match=r"secrets\.token_hex.*TORCHDIST_TOKEN"):
        td.get_strategy()


def test_a_handshake_that_fails_before_the_first_send_does_not_block_it(monkeypatch):
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x01CURVE").ljust(64, b"\0")
    transmit = zeromq._Link._transmit

    def transmit_late(link):
        with server.accept()[0] as connection:  # held open, so that it is the caller who gives up
            connection.sendall(greeting)
            while connection.recv(64):
                pass
        link.sockets[0].poll(50)
        transmit(link)

    with create_server(("127.0.0.1", 0)) as server:
        caller = zeromq.ZmqCaller(lambda _: server.getsockname(), None, None, 60)
        caller.context.sndtimeo = 10_000  # a send that blocks then fails this test, instead of hanging it
        monkeypatch.setattr(zeromq._Link, "_transmit", lambda link: link.sockets and transmit_late(link))
        with contextlib.closing(caller), pytest.raises(PermissionError):
            caller.exchange({0: "hello"}, 5, {})


@pytest.mark.parametrize("policy", [os.SCHED_OTHER, os.SCHED_IDLE])
def test_only_zeromqs_threads_get_another_scheduling_policy(policy):
    def policies():
        os.sched_setscheduler(0, policy, os.sched_param(0))
        before = set(os.listdir("/proc/self/task"))
        with contextlib.closing(zeromq.ZmqListener("127.0.0.1", [0], None)):
            started = set(os.listdir("/proc/self/task")) - before
            return os.sched_getscheduler(0), {os.sched_getscheduler(int(thread)) for thread in started}

    with ThreadPoolExecutor() as pool:
        own, theirs = pool.submit(policies).result()
    assert own == policy and theirs == {os.SCHED_BATCH if policy == os.SCHED_OTHER else policy}
