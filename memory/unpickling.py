"""Run as a script: turns an allocator snapshot into JSON, with no class or function allowed in it.

Even such a pickle can ask for any amount of memory, or overflow the stack, hence a process with limits.
"""

import json
import pickle
import resource
import sys
from pathlib import Path
from typing import Any

MAX_BLOCKS = 2_000_000
_SECONDS = 60


class _DataOnly(pickle.Unpickler):
    """An unpickler that refuses all classes and functions."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(
            f"it asks for the code {module!r:.40}.{name!r:.40}, where a snapshot has only data"
        )


def _number(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise ValueError("a size or an address is not a whole number")
    return value


def _segment(segment: dict[str, Any]) -> dict[str, Any]:
    blocks = [
        {"size": _number(block["size"]), "state": "inactive" if block["state"] == "inactive" else "active"}
        for block in segment["blocks"]
    ]
    if not 0 < _number(segment["total_size"]) == sum(block["size"] for block in blocks):  # type: ignore[misc]
        raise ValueError("a segment's blocks do not add up to its size")
    return {
        **{key: _number(segment.get(key, 0)) for key in ("device", "address", "total_size", "stream")},
        "segment_type": "small" if segment["segment_type"] == "small" else "large",
        "segment_pool_id": list(map(_number, segment.get("segment_pool_id", ())[:2])),
        "blocks": blocks,
    }


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        loaded = _DataOnly(file).load()
    segments, traces = (
        (loaded, []) if isinstance(loaded, list) else (loaded["segments"], loaded.get("device_traces", []))
    )
    if len(segments) > MAX_BLOCKS or sum(len(segment["blocks"]) for segment in segments) > MAX_BLOCKS:
        raise ValueError(f"it has more than {MAX_BLOCKS:,} blocks")
    failures = {
        device: [_number(event["size"]), _number(event.get("device_free", 0))]
        for device, trace in enumerate(traces[:256])
        for event in trace
        if event["action"] == "oom"
    }
    return {"segments": list(map(_segment, segments)), "failures": failures}


def main() -> None:
    path = Path(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for kind, limit in (
        (resource.RLIMIT_AS, (1 << 30) + 60 * path.stat().st_size),
        (resource.RLIMIT_CPU, _SECONDS),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    try:
        json.dump(_read(path), sys.stdout)
    except (pickle.UnpicklingError, ValueError) as error:
        sys.exit(f"{error!s:.200}")
    except Exception as error:
        sys.exit(f"it is cut short, or lacks a snapshot's form ({type(error).__name__})")


if __name__ == "__main__":
    main()
