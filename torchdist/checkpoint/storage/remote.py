"""A bucket, or any other place that fsspec reaches."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from torchdist import clock
from torchdist.checkpoint.storage.base import Contents, Storage
from torchdist.errors import quote

T = TypeVar("T")

REQUESTS = 8  # in flight at once
_PART_BYTES = 16 << 20
_MOST_PARTS = 9000  # S3 takes 10,000
_OUTAGE_SECONDS = 60.0  # for which a failed call is made again, once the place is known to work
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_IN_URL = re.compile(r"://([^/:@]*:.*)@|\?(.*)", re.DOTALL)  # a user with a password, or a query
_SECRET_NAME = re.compile(
    r"(AWS|AZURE|GOOGLE|FSSPEC|HF)_.*(KEY|KEY_ID|SECRET|TOKEN|PASSWORD|CONNECTION_STRING)"
)


def is_scheme(word: str) -> bool:
    import fsspec

    return word in fsspec.available_protocols()


def _without_secrets(text: str, url: str) -> str:
    in_url = [part for found in _IN_URL.findall(url) for part in found]
    secrets = [*in_url, *(word for part in in_url for word in re.split(r"[:&/]|\w+=(?=.)", part))]
    secrets += [value for name, value in os.environ.items() if _SECRET_NAME.fullmatch(name)]
    for secret in sorted((each for each in secrets if len(each) > 3), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


class RemoteStorage(Storage):
    """Files under one URL. Credentials and endpoints come from the back end's own settings."""

    is_remote = True

    def __init__(self, url: str, patience: float) -> None:
        import fsspec

        super().__init__(_IN_URL.sub(lambda found: "://***@" if found[1] else "?***", url), patience)
        self._url, self._has_worked = url, False
        self._scheme = url.partition("://")[0].rpartition("::")[2]
        if not is_scheme(self._scheme):
            raise ValueError(
                f"{self} has the unknown scheme {self._scheme!r}. Use a path, or s3://, gs:// or az:// (pip "
                "install s3fs, gcsfs or adlfs), or install the package that gives fsspec this one."
            )
        try:
            fsspec.get_filesystem_class(self._scheme)
        except ImportError as error:
            cure = f"Run: pip install {_PACKAGES[self._scheme]}" if self._scheme in _PACKAGES else error
            raise ImportError(f"{self} needs a back end for fsspec that is not installed. {cure}") from None

    @functools.cached_property
    def _place(self) -> tuple[Any, str]:
        """Made inside a call, since some back ends connect at once."""
        import fsspec

        place: tuple[Any, str] = fsspec.core.url_to_fs(self._url)
        return place

    def _call(
        self, path: str, work: Callable[[Any, str], T], progress: Callable[[], object] = lambda: None
    ) -> T:
        """`work` takes the file system and the whole path, and may be repeated."""

        def attempt() -> T:
            files, root = self._place
            try:
                return work(files, f"{root}/{path}".rstrip("/"))
            finally:
                files.invalidate_cache()

        deadline, pause = clock.now() + min(self.patience, _OUTAGE_SECONDS), 0.05
        while True:
            try:
                result = self.patiently(attempt, progress)
                self._has_worked = True
                return result
            except Exception as error:
                lasting = (FileNotFoundError, PermissionError)
                if isinstance(error, lasting) or not self._has_worked or clock.now() > deadline:
                    kind = next(
                        (each for each in (*lasting, TimeoutError) if isinstance(error, each)), OSError
                    )
                    words = str(error) if isinstance(error, OSError) else quote(error)
                    raise kind(_without_secrets(words, self._url)) from None
            time.sleep(pause := min(2 * pause, 1.0))

    def names(self, folder: str = "") -> list[str]:
        def listing(files: Any, whole: str) -> list[str]:
            files.invalidate_cache()
            found = (each.rstrip("/") for each in files.ls(whole, detail=False))
            return [each.rpartition("/")[2] for each in found if each.lstrip("/") != whole.lstrip("/")]

        try:
            return self._call(folder, listing)
        except FileNotFoundError:
            return []

    def size(self, path: str) -> int:
        return self._call(path, lambda files, whole: int(files.size(whole)))

    def read(self, path: str) -> bytes:
        return self._call(path, lambda files, whole: bytes(files.cat_file(whole)))

    def read_range(self, path: str, start: int, stop: int) -> memoryview:
        data = self._call(path, lambda files, whole: files.cat_file(whole, start=start, end=stop))
        if len(data) != stop - start:
            raise OSError(f"{path} ends at byte {start + len(data)}")
        return memoryview(data)

    def read_into(self, path: str, offset: int, out: memoryview) -> None:
        for start in range(0, len(out), _PART_BYTES):
            stop = min(start + _PART_BYTES, len(out))
            out[start:stop] = self.read_range(path, offset + start, offset + stop)

    def scan(self, path: str, span: range, consume: Callable[[memoryview], object]) -> None:
        stride = max(1, _PART_BYTES // span.step) * span.step
        for start in range(span.start, span.stop, stride):
            data = self.read_range(path, start, min(start + stride, span.stop))
            for offset in range(0, len(data), span.step):
                consume(data[offset : offset + span.step])

    def write(self, path: str, contents: Contents, durable: bool = True) -> None:
        part = max(_PART_BYTES, len(contents) // _MOST_PARTS)

        def upload(files: Any, whole: str) -> None:
            if not files.async_impl:  # object stores have no folders, and would make a misspelt bucket
                files.makedirs(whole.rpartition("/")[0], exist_ok=True)
            if len(contents) < 2 * part:
                files.pipe_file(whole, contents[:])
            elif type(files).__module__.startswith("s3fs."):  # its `open` sends one part at a time
                files.pipe_file(whole, contents, chunksize=part, max_concurrency=REQUESTS // 2)
            else:
                with files.open(whole, "wb", block_size=part) as file:
                    for start in range(0, len(contents), part):
                        file.write(contents[start : start + part])

        self._call(path, upload, lambda: contents.reads)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(path, lambda files, whole: files.rm_file(whole))

    def remove_folder(self, folder: str) -> None:
        # File by file, since fsspec's `rm` takes brackets in a path for a pattern.
        paths = [f"{folder}/{name}" for name in self.names(folder)]
        try:
            with ThreadPoolExecutor(REQUESTS, "torchdist-remove") as pool:
                list(pool.map(self.remove, paths))
        except RuntimeError:  # at exit, Python starts no more workers
            for path in paths:
                self.remove(path)
        if not self._place[0].async_impl:
            with contextlib.suppress(FileNotFoundError):
                self._call(folder, lambda files, whole: files.rmdir(whole))
