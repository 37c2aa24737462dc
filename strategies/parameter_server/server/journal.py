"""A server's one file: a snapshot, and then every change since, each written before it is made."""

import contextlib
import fcntl
import os
import struct
import time
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from torchdist.callsite import warn
from torchdist.checkpoint.storage.local import sync_directory
from torchdist.errors import CheckpointError, quote
from torchdist.strategies.parameter_server.rpc import wire
from torchdist.strategies.parameter_server.server.state import ServerState

VERSION = 2
_MAGIC = b"torchdist journal"
_HEAD = struct.Struct("<17sH")
_SIZES = struct.Struct("<QQQ")  # of the record and of its JSON, and the record's checksum
_CHECK = struct.Struct("<Q")  # of those three
_SYNC_SECONDS = 1.0
_LEAST_LOG_BYTES = 16 << 20
_LOG_SNAPSHOTS = 4  # the log may grow to this many times the snapshot


def _write(file: BinaryIO, change: str, arguments: dict[str, Any]) -> None:
    parts, digest = wire.serialise([change, arguments]), xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    sizes = _SIZES.pack(sum(map(len, parts)), len(parts[0]), digest.intdigest())
    for part in (memoryview(sizes + _CHECK.pack(xxhash.xxh3_64_intdigest(sizes))), *parts):
        while part:
            part = part[file.write(part) :]


def _read(file: BinaryIO, end: int) -> list[Any] | None:
    """None at the end, where a crash may have left a record half written."""
    head = file.read(_SIZES.size + _CHECK.size)
    if len(head) < _SIZES.size + _CHECK.size:
        return None
    if xxhash.xxh3_64_intdigest(head[: _SIZES.size]) != _CHECK.unpack_from(head, _SIZES.size)[0]:
        raise wire.ProtocolError("a record's sizes do not match their checksum")
    size, text_bytes, checksum = _SIZES.unpack_from(head)
    if file.tell() + size > end:
        return None
    incoming, digest = wire.Incoming(text_bytes), xxhash.xxh3_64()
    while not incoming.is_whole:
        space = incoming.space()
        if not (count := file.readinto(space)):  # type: ignore[attr-defined]
            raise wire.ProtocolError("a record is shorter than it says")
        digest.update(space[:count])
        incoming.advance(count)
    if digest.intdigest() != checksum:
        raise wire.ProtocolError("a record does not match its checksum")
    record: list[Any] = incoming.value()
    return record


class Journal:
    """Writes a server's changes ahead, and replays them after a restart."""

    def __init__(self, directory: str, server: int, servers: int, state: ServerState) -> None:
        """Brings `state` to where the file leaves off."""
        folder = Path(directory).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._state = folder / f"server-{server}-of-{servers}.journal", state
        for other in folder.glob("server-*-of-*.journal"):
            if not other.stem.endswith(f"-of-{servers}"):
                raise CheckpointError(
                    f"{other} is from a job with another number of servers than {servers}. Start as many as "
                    "before, or use another snapshot_dir."
                )
        self._lock = self._path.with_suffix(".lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(
                f"Another server is using {self._path}. Give each job its own snapshot_dir."
            ) from None
        self._synced_at: float | None = None  # None while nothing waits for the disk
        self._file: BinaryIO | None = None
        if self._path.exists():
            self._replay()
        self._compact()

    def _replay(self) -> None:
        with self._path.open("rb") as file:
            head, end = file.read(_HEAD.size), self._path.stat().st_size
            if (
                len(head) == _HEAD.size
                and head.startswith(_MAGIC)
                and (version := _HEAD.unpack(head)[1]) > VERSION
            ):
                raise CheckpointError(
                    f"{self._path} has format {version}, and this torchdist reads up to {VERSION}. Upgrade "
                    "it."
                )
            try:
                if not head.startswith(_MAGIC) or (record := _read(file, end)) is None:
                    raise wire.ProtocolError("it does not start with a snapshot")
                self._state.apply(*record)
                while (record := _read(file, end)) is not None:
                    with contextlib.suppress(Exception):  # it failed in the same way when it was new
                        self._state.apply(*record)
            except wire.ProtocolError as error:
                raise CheckpointError(
                    f"{self._path} is damaged at byte {file.tell()}: {error}. Move the snapshot_dir away, "
                    "and start the job again from a checkpoint."
                ) from None

    def _compact(self) -> None:
        draft = self._path.with_suffix(".draft")
        file = draft.open("wb", buffering=0)
        try:
            file.write(_HEAD.pack(_MAGIC, VERSION))
            _write(file, "resume", self._state.snapshot())
            os.fsync(file.fileno())
            draft.replace(self._path)
        except BaseException:
            file.close()
            draft.unlink(missing_ok=True)
            raise
        if self._file is not None:
            self._file.close()
        self._file, self._limit = file, file.tell() + max(_LEAST_LOG_BYTES, _LOG_SNAPSHOTS * file.tell())
        sync_directory(self._path.parent)

    def append(self, change: str, arguments: dict[str, Any]) -> None:
        assert self._file is not None
        start = self._file.tell()
        try:
            _write(self._file, change, arguments)
        except OSError as error:
            self._file.truncate(self._file.seek(start))
            raise CheckpointError(
                f"{self._path} cannot be written ({error}), so the update was not applied. Make room there."
            ) from None
        self._synced_at = self._synced_at or time.monotonic()

    def tend(self) -> None:
        """Between changes."""
        assert self._file is not None
        if self._file.tell() > self._limit:
            try:
                self._compact()
            except (OSError, TypeError, ValueError) as error:
                self._limit *= 2
                warn(
                    f"{self._path} goes on growing, since no new snapshot could be written ({quote(error)})."
                )
        if self._synced_at is not None and time.monotonic() > self._synced_at + _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced_at = None

    def close(self, finished: bool) -> None:
        """A finished job's file is set aside, so that the next job starts afresh."""
        assert self._file is not None
        os.fsync(self._file.fileno())
        self._file.close()
        if finished:
            self._path.replace(self._path.with_suffix(".finished"))
        self._lock.close()
