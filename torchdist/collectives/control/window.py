"""The socket at which a process answers `torchdist status`. It serves only its user, and takes no input."""

import contextlib
import json
import socket

import xxhash

from torchdist.collectives.control import census, line
from torchdist.collectives.control import job as jobs
from torchdist.collectives.control.listeners import Listener
from torchdist.collectives.control.wire import Message
from torchdist.status import protocol

_PATIENCE_SECONDS, _LARGE_JOBS_PATIENCE_SECONDS = census.ANSWER_SECONDS + 0.3, 1.6


class Window:
    """Sends each caller two lines of JSON: this rank's news at once, and then the whole job's."""

    def __init__(self, name: str, rank: int, world_size: int, job: jobs.Job | None = None) -> None:
        """A job's processes give the same `name`."""
        self.job, self._rank = job, rank  # there is no job before the ranks have met, or while they re-form
        self._patience = _LARGE_JOBS_PATIENCE_SECONDS if line.is_large(world_size) else _PATIENCE_SECONDS
        self._listener: Listener | None = None
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # a job can do without
            listening = stack.enter_context(socket.socket(socket.AF_UNIX))
            listening.bind(protocol.name_for(xxhash.xxh3_64_hexdigest(name.encode()), rank))
            listening.listen()
            self._listener = Listener(listening, self._answer, "torchdist-status")
            stack.pop_all()

    @classmethod
    def onto(cls, job: jobs.Job, world_size: int) -> "Window":
        return cls(f"{job.chief.machine} {job.chief.pid}", job.process.rank, world_size, job)

    def _answer(self, caller: socket.socket) -> None:
        def send(news: Message) -> None:  # the caller may have gone, and the script may not ignore SIGPIPE
            caller.sendall(json.dumps(news).encode() + b"\n", socket.MSG_NOSIGNAL)

        if not protocol.peer_of(caller)[1]:
            return
        caller.settimeout(1)
        ranks = [{"rank": self._rank, "host": socket.gethostname(), **census.whereabouts()}]
        send({"script": census.script(), "slowest": None, "ranks": ranks})
        if (job := self.job) is None:
            return
        if (news := job.take_census(self._patience)) is None:
            chief = {"rank": job.chief.rank, "host": job.chief.host, **protocol.unknown("not answering")}
            news = {"slowest": 0, "ranks": [chief, *ranks]}
        send({"slowest": news["slowest"], "ranks": news["ranks"]})

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
