"""Weights that do not train are written once, to files that the checkpoints share.

Nothing but its bytes shows that a tensor has not changed: an EMA's weights are frozen too. So each save
hashes them, and writes those that no file holds yet.
"""

from collections.abc import Collection
from typing import Any

from torchdist.checkpoint import manifest

LEAST_BYTES = 1 << 20  # in a model; with less, each checkpoint holds them itself


class FrozenFiles:
    """Where the latest checkpoint has each frozen piece, by its checksum."""

    def __init__(self) -> None:
        self.files: dict[str, Any] = {}  # their entries in a manifest
        self._places: dict[str, dict[str, str]] = {}

    def learn(self, record: dict[str, Any]) -> None:
        """From a manifest, or this rank's part of one."""
        self.files = {name: entry for name, entry in record["files"].items() if manifest.is_frozen_file(name)}
        pieces = (piece for entry in record["tensors"].values() for piece in entry["pieces"])
        self._places = {
            piece["xxh3_128"]: {"file": piece["file"], "name": piece["name"]}
            for piece in pieces
            if "xxh3_128" in piece
        }

    def keep_only(self, present: Collection[str]) -> None:
        self.files = {name: entry for name, entry in self.files.items() if name in present}

    def find(self, checksum: str) -> dict[str, str] | None:
        place = self._places.get(checksum)
        return place if place and place["file"] in self.files else None
