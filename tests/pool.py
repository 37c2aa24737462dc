"""Real processes that are started once and then run many functions, since importing torch is slow."""

import contextlib
import pickle
import traceback
import warnings
from multiprocessing import connection

import torch

import torchdist as td
from tests.tasks import FORKS, become_a_rank
from torchdist.strategies.factory import STRATEGIES
from torchdist.strategies.launching import pickling, processes

_pools = {}


def _serve(variables, pipe):
    become_a_rank(variables)
    # `first` keeps the processes connected while each function gets a strategy of its own.
    with pipe, td.get_strategy("mirrored", device="cpu") as first:
        while work := pipe.recv_bytes():
            function, args, name, options = pickle.loads(work)
            td.reset()
            torch.set_default_dtype(torch.float32)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", td.TorchdistWarning)
                try:
                    strategy = STRATEGIES.get(name, name)(**{"timeout": 60, **options})
                    outcome, failure = function(strategy, *args), None
                    strategy.close()
                except BaseException:
                    outcome, failure = None, traceback.format_exc()
                    td.abort("another rank's test failed")
                while td.current_strategy() is not first:
                    with contextlib.suppress(td.CollectiveError):  # the test has failed already
                        td.current_strategy().close()
            ours = [str(each.message) for each in caught if each.category is td.TorchdistWarning]
            pipe.send_bytes(pickling.dumps((outcome, failure, ours)))


class Pool:
    def __init__(self, replicas):
        self._store, self._pipes, self._processes = processes.host_store(), [], []
        for rank in range(replicas):
            ours, theirs = FORKS.Pipe()
            variables = processes.environment(rank, replicas, self._store.port)
            with theirs:
                self._processes.append(FORKS.Process(target=_serve, args=(variables, theirs)))
                self._processes[-1].start()
            self._pipes.append(ours)

    def run(self, function, args, name, options):
        for pipe in self._pipes:
            pipe.send_bytes(pickling.dumps((function, args, name, options)))
        replies, failure = {}, None
        while waiting := [pipe for pipe in self._pipes if pipe not in replies]:
            # The others may wait for a failed rank in a call that its abort does not end.
            ready = connection.wait(waiting, failure and 90)
            assert ready, failure
            for pipe in ready:
                replies[pipe] = pickle.loads(pipe.recv_bytes())
                failure = failure or replies[pipe][1]
        return [replies[pipe] for pipe in self._pipes]

    def close(self):
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send_bytes(b"")
            pipe.close()
        for process in self._processes:
            process.join(10)
            process.kill()


def run_with_warnings(function, *args, replicas=2, strategy="mirrored", **options):
    """Like td.launch, but `strategy` may be a class. Returns the results, and each rank's warnings."""
    if replicas not in _pools:
        _pools[replicas] = Pool(replicas)
    try:
        results, failures, warned = zip(*_pools[replicas].run(function, args, strategy, options), strict=True)
    except BaseException:
        _pools.pop(replicas).close()
        raise
    told = [f"rank {rank}: {text}" for rank, text in enumerate(failures) if text]
    assert not told, "\n".join(sorted(told, key=lambda text: "another rank's test failed" in text)[:2])
    return list(results), list(warned)


def run(function, *args, **options):
    """Like td.launch, but any warning from torchdist is a failure."""
    results, warned = run_with_warnings(function, *args, **options)
    assert not any(warned), warned
    return results


def close_all():
    while _pools:
        _pools.popitem()[1].close()
