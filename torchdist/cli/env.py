import dataclasses
from typing import Any

from torchdist import cluster


def facts() -> dict[str, Any]:
    """Say which launcher was detected and why, without connecting to anything."""
    return dataclasses.asdict(cluster.resolve())
