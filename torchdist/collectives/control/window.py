"""Where `torchdist status` looks into a process: a socket that only its user may read. It reads nothing."""

import contextlib
import json
import os
import socket
import threading

import xxhash

from torchdist.collectives.control import census
from torchdist.collectives.control import job as jobs
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.links import callers_of
from torchdist.collectives.control.wire import Message
from torchdist.status import protocol

_PATIENCE_SECONDS = census.ANSWER_SECONDS + 0.3


def _row(process: Process, facts: Message) -> Message:
    return {"rank": process.rank, "host": process.host, **facts}


class Window:
    """Sends each caller two lines of JSON: this rank's news at once, and then the whole job's."""

    def __init__(self, job: jobs.Job) -> None:
        self._job, self._pid = job, os.getpid()
        self._thread = threading.Thread(target=self._serve, name="torchdist-status", daemon=True)
        self._listener = socket.socket(socket.AF_UNIX)
        name = xxhash.xxh3_64_hexdigest(f"{job.chief.machine} {job.chief.pid}".encode())
        with contextlib.suppress(OSError):  # a job can do without
            self._listener.bind(protocol.name_for(name, job.process.rank))
            self._listener.listen()
            self._thread.start()
        _open.add(self)

    def _serve(self) -> None:
        for caller in callers_of(self._listener):
            with caller, contextlib.suppress(OSError):
                if protocol.peer_of(caller)[1]:
                    caller.settimeout(1)
                    self._answer(caller)

    def _answer(self, caller: socket.socket) -> None:
        job = self._job
        ranks = [_row(job.process, census.whereabouts())]
        caller.sendall(
            json.dumps({"script": census.script(), "slowest": None, "ranks": ranks}).encode() + b"\n"
        )
        if (news := job.take_census(_PATIENCE_SECONDS)) is None:
            news = {"slowest": 0, "ranks": [_row(job.chief, protocol.unknown("not answering")), *ranks]}
        caller.sendall(json.dumps({"slowest": news["slowest"], "ranks": news["ranks"]}).encode() + b"\n")

    def close(self) -> None:
        _open.discard(self)
        if os.getpid() == self._pid and self._thread.is_alive():
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes `accept`
            self._thread.join()
        self._listener.close()


_open: set[Window] = set()


def _close_all() -> None:
    for window in list(_open):
        window.close()


os.register_at_fork(after_in_child=_close_all)  # or a loader's worker would keep a dead job in view
