"""One live job writes to a directory. Its chief keeps a file there, and rewrites it every few seconds.

Locks do not reach across every file system, and hosts' clocks differ. So an owner on this host is judged by
its process, and one elsewhere by whether its file changes.
"""

import contextlib
import errno
import itertools
import json
import os
import queue
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchdist.checkpoint.folder import Folder, entries_among
from torchdist.checkpoint.storage import Storage
from torchdist.collectives.control.job import this_process
from torchdist.errors import CheckpointError

BEAT_SECONDS = 3.0
LEASE_SECONDS = 15.0
_LONG_DEAD_SECONDS = 600.0  # more than any clock is wrong by
_PREFIX = ".owner-"

_held: "weakref.WeakValueDictionary[str, Ownership]" = weakref.WeakValueDictionary()
_renewals: "weakref.WeakSet[_Renewal]" = weakref.WeakSet()
_superseded: set[tuple[str, int]] = set()


class Occupied(CheckpointError):
    """Another process owns the directory."""


def supersede(processes: Iterable[tuple[str, int]]) -> None:
    """Former ranks of this job, by machine and pid. Even one that lives loses its directories at once."""
    _superseded.update(processes)


def _birth(pid: int) -> str | None:
    """Tells a process from a later one with its number. None if it has ended, or nothing can be told."""
    try:
        state, *facts = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state in b"ZX" else facts[18].decode()


class _Renewal(threading.Thread):
    """Keeps the owner's file fresh, and takes it away in the end."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(name="checkpoint-lease", daemon=True)
        self.file, self.is_over = _PREFIX + secrets.token_hex(8), False
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a finalizer
        self.reserved: list[int] = []  # a serial that has its mark already; whoever pops it has it
        self._storage, self._beats, pid = storage, itertools.count(), os.getpid()
        self._who = {
            "host": socket.gethostname(),
            "pid": pid,
            "machine": this_process(0).machine,
            "birth": _birth(pid),
        }

    def write(self, is_owner: bool) -> None:
        news = {"is_owner": is_owner, "time": time.time(), "beat": next(self._beats)}
        try:
            self._storage.note(self.file, json.dumps(self._who | news))
        except OSError as error:
            # An empty file will do until the sweep has cleared away the killed save that fills the disk.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or self.file not in self._storage.names():
                raise

    def run(self) -> None:
        while not self.is_over:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=BEAT_SECONDS)
            with contextlib.suppress(OSError):
                # A successor may have taken the file away.
                if not self.is_over and self.file in self._storage.names():
                    self.write(is_owner=True)
        with contextlib.suppress(OSError):
            if self.file in self._storage.names():
                with contextlib.suppress(IndexError):
                    Folder(self._storage).unmark(self.reserved.pop())
            self._storage.remove(self.file)

    def stop(self) -> None:
        self.is_over = True
        self._bell.put(None)

    def end(self) -> None:
        self.stop()
        if self.is_alive():
            self.join(5)


class Ownership:
    """This process's right to write to one directory. It ends when the last checkpointer lets go of it."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._storage, self._renewal = folder, folder.storage, _Renewal(folder.storage)
        self._watched: dict[str, tuple[bytes, float]] = {}  # the others' files, and since when
        self._last_serial = 0
        self._is_won = False
        weakref.finalize(self, self._renewal.stop)

    @classmethod
    def of(cls, folder: Folder) -> "Ownership":
        """The one that this process has, or else a new one, which must be claimed."""
        found = _held.get(place := folder.storage.identity())
        if found is not None and found._is_won and found._renewal.file not in folder.storage.names():
            found.release()
        if found is None or found.is_over:
            found = _held[place] = cls(folder)
        return found

    @property
    def is_over(self) -> bool:
        return self._renewal.is_over

    def _others(self, names: list[str]) -> dict[str, tuple[bytes, dict[str, Any]]]:
        found: dict[str, tuple[bytes, dict[str, Any]]] = {}
        for name in names:
            if name.startswith(_PREFIX) and name != self._renewal.file:
                with contextlib.suppress(FileNotFoundError):
                    found[name] = (text := self._storage.read(name)), {}
                    with contextlib.suppress(ValueError):  # it is being rewritten
                        found[name][1].update(json.loads(text))
        return found

    def _is_alive(self, name: str, text: bytes, who: dict[str, Any]) -> bool | None:
        """None until it can be told."""
        if (who.get("machine"), who.get("pid")) in _superseded:
            return False
        if who.get("birth") and who["machine"] == this_process(0).machine:
            if who["pid"] == os.getpid():  # under another name for the directory, or just given up
                return False
            if _birth(who["pid"]) is not None or not _is_anothers(who["pid"]):
                return bool(_birth(who["pid"]) == who["birth"])
        first, since = self._watched.setdefault(name, (text, time.monotonic()))
        if text != first:
            return True if who else None
        is_stale = (
            time.monotonic() - since > LEASE_SECONDS
            or time.time() - who.get("time", time.time()) > _LONG_DEAD_SECONDS
        )
        return False if is_stale else None

    def _refusal(self, who: dict[str, Any]) -> CheckpointError:
        return Occupied(
            f"Another job is writing to {self._folder}: pid {who['pid']} on {who['host']}. Give each job its "
            "own directory, or end that one first. Any number of jobs may restore from it."
        )

    def _is_alone(self) -> bool:
        """Clear dead owners away, and raise for a live one. Of two new ones, the lower name wins."""
        is_alone = True
        for name, (text, who) in self._others(self._storage.names()).items():
            is_alive = self._is_alive(name, text, who)
            if is_alive is False:
                self._storage.remove(name)
            elif is_alive and (who["is_owner"] or name < self._renewal.file):
                raise self._refusal(who)
            else:
                is_alone = False
        return is_alone

    def claim(self) -> bool:
        """False if it cannot yet tell whether another owner lives: ask again."""
        if self._is_won:
            return True
        for leaving in [each for each in _renewals if each.is_over]:
            leaving.end()
        try:
            self._renewal.write(is_owner=False)
            if not self._is_alone():
                return False
            self._renewal.write(is_owner=True)
            self._last_serial = self._folder.last_serial()
            swept = self._last_serial
            self.reserve()  # first, so that a serial is never used twice
            self._folder.sweep(swept)
        except BaseException as error:
            self._renewal.stop()
            if not isinstance(error, TimeoutError):
                with contextlib.suppress(OSError):
                    self._storage.remove(self._renewal.file)
            raise
        self._is_won = True
        _renewals.add(self._renewal)
        self._renewal.start()
        return True

    def confirm(self) -> None:
        """Raise if the directory has been taken over, as it may be from a job that was suspended."""
        names = self._storage.names()
        rivals = [who for _, who in self._others(names).values() if who.get("is_owner")]
        if rivals or self._renewal.file not in names:
            self._renewal.stop()
            raise (
                self._refusal(rivals[0])
                if rivals
                else CheckpointError(
                    f"{self._folder} was emptied, or taken over by another job while this one was paused"
                )
            )

    def was_emptied(self) -> bool:
        names = self._storage.names()
        return not entries_among(names) and not any(name.startswith(_PREFIX) for name in names)

    def reserve(self) -> None:
        """Mark the next checkpoint as unfinished ahead of time, so that `save` need not wait for that."""
        if not self._renewal.reserved:
            self._renewal.reserved.append(self._mark_next())

    def _mark_next(self) -> int:
        self._folder.mark(self._last_serial + 1)
        self.confirm()  # after the mark, so that any later owner sees the mark and takes a higher serial
        self._last_serial += 1
        return self._last_serial

    def take_serial(self) -> int:
        try:
            return self._renewal.reserved.pop()
        except IndexError:
            return self._mark_next()

    def release(self) -> None:
        self._renewal.end()


def _is_anothers(pid: int) -> bool:
    """Whether it is the process of another user, whom /proc may hide."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def release_all() -> None:
    """The next save in each directory claims it again."""
    for renewal in list(_renewals):
        renewal.end()


def _forget() -> None:
    _held.clear()
    _renewals.clear()


os.register_at_fork(after_in_child=_forget)
