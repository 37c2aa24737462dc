"""One checkpoint on the disk: its manifest, checking it, and reading it.

docs/checkpoints.md has the format."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import torch
import xxhash

from torchdist import values
from torchdist.checkpoint import tensorfile
from torchdist.errors import CheckpointError, CheckpointMismatchError
from torchdist.regions import Region, Stored, StoredPiece

FORMAT, VERSION = "torchdist checkpoint", 1
MANIFEST = "manifest.json"

_FILE = re.compile(r"rank-[0-9]+\.safetensors")


class Damaged(CheckpointError):
    """Says what is wrong with one checkpoint."""


def file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def own_name(tensor: str, rank: int) -> str:
    """Of a tensor that differs from the chief's."""
    return f"rank {rank}:{tensor}"


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(body, separators=(",", ":")).encode())


def compose(receipts: list[dict[str, Any]]) -> str:
    """The manifest, from what each rank says that it wrote."""
    tensors: dict[str, Any] = {}
    for receipt in receipts:
        for name, entry in receipt["tensors"].items():
            tensors.setdefault(name, {**entry, "pieces": []})["pieces"] += entry["pieces"]
    for name, entry in tensors.items():
        written = sum(torch.Size(_region(piece).shape(entry["shape"])).numel() for piece in entry["pieces"])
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
        "files": {file_name(rank): receipt["file"] for rank, receipt in enumerate(receipts)},
        "items": receipts[0]["items"],
        "ranks": {str(rank): each["items"] for rank, each in enumerate(receipts) if rank and each["items"]},
        "tensors": tensors,
    }
    return json.dumps({**body, "checksum": _checksum(body)}, allow_nan=False)


def _region(piece: dict[str, Any]) -> Region:
    return Region(range(*piece["rows"]), True) if "rows" in piece else Region(range(*piece["elements"]))


class Checkpoint:
    """One checkpoint, opened for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
        except FileNotFoundError:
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
        self._files = {name: tensorfile.TensorFile(path / name) for name in manifest["files"]}

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Every file's size, and the checksums of this share of them."""
        for number, (name, entry) in enumerate(self.manifest["files"].items()):
            try:
                if (size := (self.path / name).stat().st_size) != entry["bytes"]:
                    raise Damaged(f"{name} has {size} bytes instead of {entry['bytes']}")
                if number % shares == share and tensorfile.checksum(self.path / name) != entry["xxh3_128"]:
                    raise Damaged(f"{name} fails its checksum")
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None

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
