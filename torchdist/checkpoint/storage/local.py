"""A directory, which may be a network's: NFS, Lustre, or a mounted bucket."""

import contextlib
import errno
import os
import shutil
import socket
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torchdist.checkpoint.storage.base import Contents, Storage

_CHUNK = 4 << 20
_PRIVATE_KINDS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def sync_directory(path: Path) -> None:
    """Where the file system can. Those that cannot make each entry durable by itself."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _listing(path: Path) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        # NFS remembers "no such name" for up to a minute, unless the parent is opened.
        with contextlib.suppress(PermissionError):
            if path.name in _listing(path.parent):
                with contextlib.suppress(FileNotFoundError):
                    return os.listdir(path)
        return []


class LocalStorage(Storage):
    """Files under one path of this host."""

    is_remote = False

    def __init__(self, path: str, patience: float) -> None:
        self.path = Path(path).expanduser().absolute()
        super().__init__(str(self.path), patience)
        if self.patiently(lambda: os.path.isfile(self.path)):
            raise NotADirectoryError(f"{self.path} is a file. Give the checkpoints' directory.")

    def names(self, folder: str = "") -> list[str]:
        return self.patiently(lambda: _listing(self.path / folder))

    def size(self, path: str) -> int:
        def measure() -> int:
            with (self.path / path).open("rb", buffering=0) as file:  # NFS may answer `stat` from its cache
                return os.fstat(file.fileno()).st_size

        return self.patiently(measure)

    def read(self, path: str) -> bytes:
        return self.patiently((self.path / path).read_bytes)

    def _pull(self, path: str, offset: int, spaces: Iterable[memoryview]) -> None:
        """Fill each of the spaces with the next bytes."""
        position = offset

        def work() -> None:
            nonlocal position
            with (self.path / path).open("rb", buffering=0) as file:
                file.seek(offset)
                for rest in spaces:
                    while rest:
                        if not (count := file.readinto(rest[: 8 * _CHUNK])):
                            raise OSError(f"{path} ends at byte {position}")
                        rest, position = rest[count:], position + count

        self.patiently(work, lambda: position)

    def read_into(self, path: str, offset: int, out: memoryview) -> None:
        self._pull(path, offset, [out])

    def scan(self, path: str, span: range, consume: Callable[[memoryview], object]) -> None:
        buffer = memoryview(bytearray(span.step))

        def spaces() -> Iterator[memoryview]:
            for start in span:
                yield (space := buffer[: span.stop - start])
                consume(space)

        self._pull(path, span.start, spaces())

    def write(self, path: str, contents: Contents, durable: bool = True) -> None:
        target = self.path / path

        def work() -> None:
            with contextlib.suppress(FileExistsError):  # NFS may not yet show what another host has made
                target.parent.mkdir(parents=True)
            with target.open("wb") as file:
                for start in range(0, len(contents), _CHUNK):
                    file.writelines(contents.views(start, start + _CHUNK))
                file.flush()
                try:
                    if durable:
                        os.fsync(file.fileno())
                except OSError as error:
                    if error.errno not in _CANNOT_SYNC:
                        raise
            for folder in target.parents[: path.count("/") + 2] if durable else ():
                sync_directory(folder)

        self.patiently(work, lambda: contents.reads)

    def remove(self, path: str) -> None:
        self.patiently(lambda: (self.path / path).unlink(missing_ok=True))

    def remove_folder(self, folder: str) -> None:
        # NFS keeps a stand-in for a deleted file that a reader has open, and so the folder.
        self.patiently(lambda: shutil.rmtree(self.path / folder, ignore_errors=True))

    def identity(self) -> str:
        return self.patiently(lambda: os.path.realpath(self.path))

    def private_disk(self) -> str | None:
        with contextlib.suppress(OSError):
            found = self.patiently(
                lambda: next(each for each in (self.path, *self.path.parents) if each.exists()).stat()
            )
            device = f"{os.major(found.st_dev)}:{os.minor(found.st_dev)}"
            for mount in Path("/proc/self/mountinfo").read_bytes().decode(errors="replace").splitlines():
                if mount.split()[2] == device and mount.partition(" - ")[2].split()[0] in _PRIVATE_KINDS:
                    return f"{socket.gethostname()} {device} {found.st_ino}"
        return None
