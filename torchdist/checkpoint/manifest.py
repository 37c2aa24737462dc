"""One stored checkpoint: its manifest, checking it, and reading it.

docs/checkpoints.md has the format."""

import functools
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import torch
import xxhash

from torchdist import values
from torchdist.checkpoint.reading import Damaged, KeptBlocks, TensorFile
from torchdist.checkpoint.storage import Storage
from torchdist.errors import CheckpointError, CheckpointMismatchError
from torchdist.regions import Region, Stored, StoredPiece

FORMAT, VERSION = "torchdist checkpoint", 2
MANIFEST = "manifest.json"
FROZEN = "frozen"  # the folder, beside the checkpoints, of the files that they share

_FILE = re.compile(rf"({FROZEN}/[0-9]+-)?rank-[0-9]+\.safetensors")


def frozen_file_name(serial: int, rank: int) -> str:
    return f"{FROZEN}/{serial:06d}-{file_name(rank)}"


def is_frozen_file(name: str) -> bool:
    return bool((found := _FILE.fullmatch(name)) and found[1])


def file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def own_name(tensor: str, rank: int) -> str:
    """Of a tensor that differs from the chief's."""
    return f"rank {rank}:{tensor}"


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(body, separators=(",", ":")).encode())


def combine(indexes: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Each tensor once, with the pieces that any of those ranks has written."""
    tensors: dict[str, Any] = {}
    for index in indexes:
        for name, entry in index.items():
            tensors.setdefault(name, {**entry, "pieces": []})["pieces"] += entry["pieces"]
    return tensors


def compose(receipts: list[dict[str, Any]]) -> str:
    """The manifest, from what each rank says that it wrote."""
    tensors = combine(each["tensors"] for each in receipts)
    for name, entry in tensors.items():
        written = sum(math.prod(_region(piece).shape(entry["shape"])) for piece in entry["pieces"])
        if written != torch.Size(entry["shape"]).numel():
            raise CheckpointError(
                f"the ranks' shares of {name} do not add up. Give the Checkpointer the same objects on every "
                "rank"
            )
    body = {
        "format": FORMAT,
        "version": VERSION,
        **receipts[0]["facts"],
        "world_size": len(receipts),
        "files": {name: entry for receipt in receipts for name, entry in receipt["files"].items()},
        "items": receipts[0]["items"],
        "ranks": {str(rank): each["items"] for rank, each in enumerate(receipts) if rank and each["items"]},
        "tensors": tensors,
    }
    return json.dumps({**body, "checksum": _checksum(body)}, allow_nan=False)


def _region(piece: dict[str, Any]) -> Region:
    if "rows" not in piece:
        return Region(range(*piece["elements"]))
    return Region(range(*piece["rows"]), True, range(*piece["columns"]) if "columns" in piece else None)


class Checkpoint:
    """One checkpoint, opened for reading."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.path = path = f"{storage}/{folder}"
        try:
            manifest = json.loads(storage.read(f"{folder}/{MANIFEST}"))
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged(f"{MANIFEST} is missing") from None
        except (ValueError, RecursionError):
            raise Damaged(f"{MANIFEST} is not JSON") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise Damaged(f"{MANIFEST} is not torchdist's")
        if isinstance(version := manifest.get("version"), int) and version > VERSION:
            raise CheckpointMismatchError(
                f"{path} has format version {version}, which is newer than this torchdist's {VERSION}. "
                "Upgrade torchdist to read it."
            )
        if manifest.pop("checksum", None) != _checksum(manifest) or not all(
            map(_FILE.fullmatch, manifest["files"])
        ):
            raise Damaged(f"{MANIFEST} fails its checksum")
        self.manifest: dict[str, Any] = manifest
        kept = KeptBlocks()
        self._files = {
            name: TensorFile(storage, name if is_frozen_file(name) else f"{folder}/{name}", entry, kept)
            for name, entry in manifest["files"].items()
        }

    def verify(self, share: int = 0, shares: int = 1, thorough: bool = False) -> None:
        """Check that share of the files. Unless `thorough`, a download's contents wait until it is read."""
        by_size = sorted(self._files, key=lambda name: -self.manifest["files"][name]["bytes"])
        for file in (self._files[name] for name in by_size[share::shares]):
            file.check_size()
            if thorough or not file.is_checked_as_read:
                file.check_contents()

    def kind(self, item: str) -> str | None:
        kind: str | None = self.manifest["items"].get(item, {}).get("kind")
        return kind

    def state(self, item: str, rank: int = 0) -> Any:
        """As that rank had it. A rank that is new to the run gets the chief's."""
        own = self.manifest["ranks"].get(str(rank), {}).get(item)
        tensors = self.manifest["tensors"]

        @functools.cache
        def find(name: str) -> Stored:
            entry = tensors.get(own_name(name, rank)) or tensors[name]
            pieces = [
                StoredPiece(_region(piece), functools.partial(self._files[piece["file"]].fill, piece["name"]))
                for piece in entry["pieces"]
            ]
            return Stored(torch.Size(entry["shape"]), getattr(torch, entry["dtype"]), pieces)

        return values.decode((own or self.manifest["items"][item])["state"], find)
