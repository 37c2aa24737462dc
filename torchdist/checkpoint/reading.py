"""Checks one file of a checkpoint, and reads byte ranges of its tensors."""

import collections
import contextlib
import functools
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import xxhash
from torch import Tensor

from torchdist.checkpoint import tensorfile
from torchdist.checkpoint.storage import Storage
from torchdist.checkpoint.storage.remote import REQUESTS, RemoteStorage
from torchdist.errors import CheckpointError
from torchdist.raw import memory_of

_REQUEST_BYTES = 8 << 20
_KEPT_BYTES = 32 << 20


class Damaged(CheckpointError):
    """Says what is wrong with one checkpoint."""


class KeptBlocks:
    """The latest blocks that were downloaded but used only in part. The next tensor often starts in one."""

    def __init__(self) -> None:
        self._blocks: collections.OrderedDict[tuple[str, int], bytes] = collections.OrderedDict()
        self._bytes = 0

    def get(self, key: tuple[str, int]) -> bytes | None:
        if key in self._blocks:
            self._blocks.move_to_end(key)
        return self._blocks.get(key)

    def add(self, key: tuple[str, int], block: bytes) -> None:
        self._blocks[key], self._bytes = block, self._bytes + len(block)
        while self._bytes > _KEPT_BYTES:
            self._bytes -= len(self._blocks.popitem(last=False)[1])


class TensorFile:
    """One file, with its entry in the manifest."""

    def __init__(self, storage: Storage, path: str, entry: dict[str, Any], kept: KeptBlocks) -> None:
        self._storage, self._path, self._entry, self._kept = storage, path, entry, kept
        self._name, self._size = path.rpartition("/")[2], entry["bytes"]
        # A download is checked as it arrives, so that nothing is fetched twice. Format 1 has no blocks.
        self.is_checked_as_read = storage.is_remote and "blocks" in entry

    @contextlib.contextmanager
    def _needed(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise Damaged(f"{self._name} is missing") from None

    def check_size(self) -> None:
        with self._needed():
            if (size := self._storage.size(self._path)) != self._size:
                raise Damaged(f"{self._name} has {size} bytes instead of {self._size}")

    def _expect(self, found: str, expected: str) -> None:
        if found != expected:
            raise Damaged(f"{self._name} fails its checksum")

    def check_contents(self) -> None:
        with self._needed():
            if "blocks" in self._entry:
                sums, span = iter(self._entry["blocks"]), range(0, self._size, self._entry["block_bytes"])
                self._storage.scan(
                    self._path, span, lambda block: self._expect(tensorfile.checksum(block), next(sums))
                )
            else:
                digest = xxhash.xxh3_128()
                self._storage.scan(self._path, range(0, self._size, 1 << 18), digest.update)
                self._expect(digest.hexdigest(), self._entry["xxh3_128"])

    @functools.cached_property
    def _offsets(self) -> dict[str, int]:
        self._read(0, memoryview(start := bytearray(tensorfile.LENGTH.size)))
        self._read(len(start), memoryview(header := bytearray(*tensorfile.LENGTH.unpack(start))))
        base = len(start) + len(header)
        return {name: base + each["data_offsets"][0] for name, each in json.loads(header).items()}

    def fill(self, name: str, out: Tensor, offset: int) -> None:
        self._read(self._offsets[name] + offset, memory_of(out))

    def _read(self, offset: int, out: memoryview) -> None:
        with self._needed():
            if self.is_checked_as_read:
                self._download(offset, out)
            else:
                self._storage.read_into(self._path, offset, out)

    def _download(self, offset: int, out: memoryview) -> None:
        """The whole blocks around that range, in several requests at once."""
        storage, size, end = self._storage, self._entry["block_bytes"], offset + len(out)
        assert isinstance(storage, RemoteStorage)
        first, last = offset // size, (end - 1) // size
        edges: dict[int, bytes] = {}

        def place(number: int, block: bytes | memoryview) -> None:
            start = number * size
            low, high = max(start, offset), min(start + len(block), end)
            out[low - offset : high - offset] = memoryview(block)[low - start : high - start]

        def fetch(numbers: range) -> None:
            data = storage.read_range(self._path, numbers.start * size, min(numbers.stop * size, self._size))
            for index, number in enumerate(numbers):
                block = data[index * size : (index + 1) * size]
                self._expect(tensorfile.checksum(block), self._entry["blocks"][number])
                place(number, block)
                if number in (first, last):
                    edges[number] = bytes(block)

        wanted = range(first, last + 1)
        for number in {first, last}:
            if (block := self._kept.get((self._path, number))) is not None:
                place(number, block)
                wanted = wanted[1:] if number == first else wanted[:-1]
        run = max(1, _REQUEST_BYTES // size)
        with ThreadPoolExecutor(REQUESTS, "torchdist-download") as pool:
            list(pool.map(fetch, [wanted[start : start + run] for start in range(0, len(wanted), run)]))
        for number, block in edges.items():
            self._kept.add((self._path, number), block)
