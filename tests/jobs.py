"""Whole scripts as real jobs: started by hand or by torchrun, on this host or in namespaces."""

import contextlib
import ctypes
import itertools
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from tests import forkserver

ROOT = Path(__file__).parents[1]
PREAMBLE = "import os, sys, time, signal, torch, torchdist as td\n"


_serials = itertools.count()


class Jobs:
    """Starts processes, and ends any that a test leaves."""

    def __init__(self, folder):
        self.folder = folder
        self._processes = []
        self._reserved = contextlib.ExitStack()

    def port(self):
        """Bound but not listening, so that only the job can take it."""
        reserved = self._reserved.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        return reserved.getsockname()[1]

    def script(self, text):
        """Replaced in one move, since a process that was started just now may be reading it."""
        draft = self.folder / "train.py.new"
        draft.write_text(PREAMBLE + textwrap.dedent(text))
        return draft.replace(self.folder / "train.py")

    def start(self, *command, prefix=(), **environment):
        log = self.folder / f"{len(self._processes)}.log"
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = {"OMP_NUM_THREADS": 1, "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", **environment}
        environment = {**os.environ, **{key: str(value) for key, value in environment.items()}}
        arguments = list(map(str, command))
        with log.open("w") as output:
            if not prefix and arguments[0] != "-c":
                process = forkserver.start(arguments, environment, str(self.folder), str(log))
            else:
                process = subprocess.Popen(
                    [*prefix, sys.executable, "-u", *arguments],
                    env=environment,
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
                )
        process.output = log.read_text
        self._processes.append(process)
        return process

    def ranks(self, text, count=2, prefixes=None, host="127.0.0.1", **environment):
        """With no launcher to end the others when one fails. Rank 0 hosts the store."""
        path, port = self.script(text), self.port()
        shared = {"WORLD_SIZE": count, "MASTER_ADDR": host, "MASTER_PORT": port, **environment}
        return [
            self.start(path, prefix=prefixes[rank] if prefixes else (), RANK=rank, **shared)
            for rank in range(count)
        ]

    def torchrun(self, path, *flags, arguments=(), **options):
        return self.start("-m", "torch.distributed.run", *flags, path, *arguments, **options)

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                process.send_signal(signal.SIGCONT)
                process.terminate()  # torchrun passes it on to ranks, which are in sessions of their own
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        self._reserved.close()


def finish(process, code=0, patience=120):
    """Its output, once it has exited with that code."""
    try:
        process.wait(patience)
    except subprocess.TimeoutExpired:
        pytest.fail(f"It hangs:\n{process.output()}")
    assert process.returncode == code, process.output()
    return process.output()


def wait_for(condition, what=lambda: ""):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, what()
        time.sleep(0.02)


def wait_for_output(process, words):
    wait_for(lambda: words in process.output() or process.poll() is not None, process.output)
    assert words in process.output(), process.output()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Hosts:
    """Network namespaces, joined by a bridge in the first."""

    def __init__(self, count=3):
        self.addresses = tuple(f"10.77.0.{number + 1}" for number in range(count))
        self._names = [f"torchdist-{os.getpid()}-{next(_serials)}" for _ in self.addresses]
        self.prefixes = [("ip", "netns", "exec", name) for name in self._names]

    def _ip(self, host, *arguments):
        subprocess.run(["ip", "-n", self._names[host], *arguments], check=True)

    def open(self):
        try:
            for name in self._names:
                subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces need root and iproute2")
        self._ip(0, "link", "add", "wire", "type", "bridge")
        for host, name in enumerate(self._names[1:], start=1):
            self._ip(0, "link", "add", f"port{host}", "type", "veth", "peer", "name", "wire", "netns", name)
            self._ip(0, "link", "set", f"port{host}", "master", "wire", "up")
        for host, address in enumerate(self.addresses):
            self._ip(host, "address", "add", f"{address}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                self._ip(host, "link", "set", interface, "up")

    def enter(self, host):
        """Move this process there."""
        with open(f"/run/netns/{self._names[host]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def cut(self):
        self._ip(1, "link", "set", "wire", "down")

    def add_ipv6(self):
        for host in range(len(self._names)):
            self._ip(host, "address", "add", f"fd00::{host + 1}/64", "dev", "wire", "nodad")

    @contextlib.contextmanager
    def outage(self, host=1):
        """Packets to and from that host, not the first, are dropped without a word, as by a switch."""
        self._ip(0, "link", "set", f"port{host}", "nomaster")
        yield
        self._ip(0, "link", "set", f"port{host}", "master", "wire")

    def close(self):
        for name in self._names:
            with contextlib.suppress(OSError):
                subprocess.run(["ip", "netns", "delete", name], capture_output=True)
