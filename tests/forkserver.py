"""Starts `python ARGUMENTS` as a fork of a process that has imported torch, which saves seconds each time.

Unlike multiprocessing's, the child ends as a real interpreter does, with its exit handlers and exit code.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import threading
import types
from multiprocessing import connection, reduction

# Libraries read these as they load, so each mix of their values has a server of its own.
READ_EARLY = ("CUDA_", "HOST_GPU_", "OMP_", "PYTORCH_", "TORCH_", "PYTHON", "LD_")


_lock = threading.Lock()


class Forked:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, pipe):
        self._pipe, self.pid, self.returncode = pipe, pipe.recv(), None

    def poll(self, seconds=0):
        if self.returncode is None and self._pipe.poll(seconds):
            self.returncode = self._pipe.recv()
            self._pipe.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)


@functools.cache
def _server(variables):
    ours, theirs = connection.Pipe()
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(READ_EARLY)}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "tests.forkserver", str(theirs.fileno())],
            env={**inherited, **dict(variables)},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


def start(arguments, environment, folder, log):
    """In a session of its own. `arguments` starts with a script, or with -m."""
    ours, theirs = connection.Pipe()
    with theirs, _lock:
        server = _server(frozenset(item for item in environment.items() if item[0].startswith(READ_EARLY)))
        server.send((arguments, environment, folder, log))
        reduction.send_handle(server, theirs.fileno(), None)
    return Forked(ours)


def _fork_on_request(requests):
    """Returns only in a child, with its request."""
    running = {}
    while True:
        if requests.poll(0.005 if running else None):
            try:
                request = requests.recv()
            except EOFError:
                os._exit(0)
            reply = connection.Connection(reduction.recv_handle(requests))
            if not (pid := os.fork()):
                os.setsid()
                reply.send(os.getpid())
                for pipe in (requests, reply, *running.values()):
                    pipe.close()
                return request
            running[pid] = reply
        while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with running.pop(ended[0]) as reply, contextlib.suppress(OSError):
                reply.send(os.waitstatus_to_exitcode(ended[1]))


def main():
    import numba  # noqa: F401
    import numpy
    import torch
    import torch._dynamo
    import torch.distributed.run

    if module := os.environ.get("PYTHON_PRELOAD"):
        importlib.import_module(module)
    gc.freeze()  # or each child would spend half a second on collecting it all as it exits
    arguments, environment, folder, log = _fork_on_request(connection.Connection(int(sys.argv[1])))
    with open(log, "a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.default_generator.seed()
    numpy.random.seed()
    sys.orig_argv = [sys.executable, "-u", *arguments]
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], folder
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
        # A script's globals live until the interpreter ends, as they would in a fresh one.
        with open(arguments[0]) as script:
            code = compile(script.read(), arguments[0], "exec")
        sys.modules["tests.forkserver"], sys.modules["__main__"] = (
            sys.modules["__main__"],
            types.ModuleType("__main__"),
        )
        sys.modules["__main__"].__file__ = arguments[0]
        exec(code, vars(sys.modules["__main__"]))


if __name__ == "__main__":
    main()
