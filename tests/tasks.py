"""Jobs, by default with servers. Each task is a real process, forked from one that has imported torch."""

import contextlib
import json
import multiprocessing
import os
import pickle
import signal
import socket
import traceback
import warnings

import torch

import torchdist as td
from torchdist.strategies.launching import pickling, processes

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preloaded"])


def become_a_rank(variables):
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)  # or its loaders would start a fork server each


def _task(variables, work, pipe):
    become_a_rank(variables)
    torch.set_num_threads(1)
    outcome = {"result": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", td.TorchdistWarning)
        try:
            function, args, options = pickle.loads(work)
            with td.get_strategy(options.pop("strategy", "parameter_server"), **options) as strategy:
                outcome["result"] = function(strategy, *args)
        except SystemExit as leaving:
            outcome["code"] = leaving.code
        except BaseException as error:
            outcome |= {"error": error, "traceback": traceback.format_exc()}
    outcome["warnings"] = [str(each.message) for each in caught if each.category is td.TorchdistWarning]
    pipe.send_bytes(pickling.dumps(outcome))


class Tasks:
    """Tasks are numbered as a launcher would: the workers' replicas, and then the servers."""

    def __init__(self, function, *args, ranks=2, servers=1, launcher="agent", starts=True, **options):
        """`launcher` is "agent", which hosts the store, "hand", "tf_config" or "tf_config with chief"."""
        self.ranks, self.size, self._launcher = ranks, ranks + servers, launcher
        self._work = function, args
        self._options = {"timeout": 60, "device": "cpu", "num_ps": servers or None, **options}
        self._store = processes.host_store() if launcher == "agent" else None
        self._reserved = contextlib.ExitStack()
        self.ports = [self._reserve() for _ in range(self.size)]
        self._running = {}
        for task in range(self.size) if starts else ():
            self.start(task)

    def _reserve(self):
        reserved = self._reserved.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        return reserved.getsockname()[1]

    def _variables(self, task):
        if self._launcher == "agent":
            return processes.environment(task, self.size, self._store.port)
        if self._launcher == "hand":
            return {
                "RANK": str(task),
                "WORLD_SIZE": str(self.size),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(self.ports[0]),
            }
        chiefs = int("chief" in self._launcher)
        spans = {
            "chief": range(chiefs),
            "worker": range(chiefs, self.ranks),
            "ps": range(self.ranks, self.size),
        }
        cluster = {
            job: [f"localhost:{self.ports[each]}" for each in span] for job, span in spans.items() if span
        }
        job = next(job for job, span in spans.items() if task in span)
        return {
            "TF_CONFIG": json.dumps(
                {"cluster": cluster, "task": {"type": job, "index": spans[job].index(task)}}
            )
        }

    def start(self, task, **options):
        ours, theirs = FORKS.Pipe(False)
        work = pickling.dumps((*self._work, self._options | options))
        process = FORKS.Process(target=_task, args=(self._variables(task), work, theirs))
        process.start()
        theirs.close()
        self._running[task] = process, ours

    def pid(self, task):
        return self._running[task][0].pid

    def signal(self, task, number):
        os.kill(self.pid(task), number)

    def is_alive(self, task):
        return self._running[task][0].is_alive()

    def kill(self, task):
        process, pipe = self._running.pop(task)
        process.kill()
        process.join()
        pipe.close()

    def outcome(self, task):
        process, pipe = self._running[task]
        assert pipe.poll(120), f"task {task} hangs"
        try:
            outcome = pickle.loads(pipe.recv_bytes())
        except EOFError:
            process.join()
            outcome = {
                "error": signal.Signals(-process.exitcode),
                "traceback": f"it ended with {process.exitcode}",
            }
        process.join(30)
        self.kill(task)
        return outcome

    def error(self, task):
        outcome = self.outcome(task)
        assert "error" in outcome, outcome
        return outcome["error"]

    def result(self, task):
        """Any warning from torchdist is a failure."""
        outcome = self.outcome(task)
        assert "error" not in outcome, f"task {task}: {outcome['traceback']}"
        assert not outcome["warnings"] and not outcome.get("code"), outcome
        return outcome["result"]

    def results(self):
        """The workers', once every task that is running has ended well."""
        return [self.result(task) for task in sorted(self._running)][: self.ranks]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for task in list(self._running):
            self.kill(task)
        self._reserved.close()
