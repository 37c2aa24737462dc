"""Judges and draws a snapshot that `torch.cuda.memory._dump_snapshot` wrote."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from torchdist.memory import heap
from torchdist.memory.heap import Heap, Segment, describe

MAX_FILE_BYTES = 2 << 30
_CURE = "memory.run or memory.auto_defrag can cure that."
_DRAWN = 40  # segments
_WASTEFUL = 0.1  # of the reserved memory, lying free between live blocks


class Device(NamedTuple):
    """What a snapshot shows of one GPU."""

    number: int
    heap: Heap
    request: int | None  # the last that failed, if the snapshot has a history

    def facts(self) -> dict[str, Any]:
        state = self.heap.report()
        if self.request is None:
            verdict = (
                "fragmentation"
                if state.free - state.largest_free > _WASTEFUL * state.reserved
                else "no fragmentation"
            )
        else:
            verdict = "fragmentation" if state.free >= self.request else "exhaustion"
        return {
            "device": self.number,
            "verdict": verdict,
            "request": self.request,
            **dataclasses.asdict(state),
        }

    def explain(self) -> str:
        facts = self.facts()
        free, largest = describe(facts["free"]), describe(facts["largest_free"])
        if facts["verdict"] == "fragmentation":
            asked = "" if self.request is None else f"{describe(self.request)} was asked for, and "
            return f"Fragmentation: {asked}{free} is free, but its largest piece is {largest}. {_CURE}"
        if self.request is not None:
            return f"Real exhaustion: {describe(self.request)} was asked for, and only {free} is free in all."
        return f"{free} is free, {largest} of it in one piece. A failure here would be real exhaustion."

    def draw(self, width: int) -> list[str]:
        """Those with the most room in their holes, to the scale of each."""
        segments = sorted(self.heap.segments, key=lambda segment: (-_free(segment), -segment.size))
        lines = [f"{'segment':>11} {'free':>11}  # live  . free  : both"]
        lines += [
            f"{describe(each.size):>11} {describe(_free(each)):>11}  {_bar(each, width)}"
            for each in segments[:_DRAWN]
        ]
        if rest := segments[_DRAWN:]:
            lines.append(f"and {len(rest)} more segments, with {describe(sum(map(_free, rest)))} free")
        return lines


def _free(segment: Segment) -> int:
    return sum(block.size for block in segment.blocks if not block.needs)


def _bar(segment: Segment, width: int) -> str:
    cells = [0] * width
    for block in segment.blocks:
        start = block.address - segment.address
        for cell in range(start * width // segment.size, -(-(start + block.size) * width // segment.size)):
            cells[cell] |= 1 if block.needs else 2
    return "".join(" #.:"[cell] for cell in cells)


def read(path: Path) -> list[Device]:
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {str(path)!r}. Write one with torch.cuda.memory._dump_snapshot."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 30} GB. Record it with a smaller max_entries.")
    reader = Path(__file__).with_name("unpickling.py")
    done = subprocess.run(
        [sys.executable, "-I", str(reader), str(path.absolute())], capture_output=True, text=True, check=False
    )
    if done.returncode:
        why = (
            ascii(done.stderr.strip()[-300:])[1:-1]
            or "reading it takes more than any snapshot of its size would"
        )
        raise ValueError(f"{path} is refused as an allocator snapshot: {why}.")
    found = json.loads(done.stdout)
    devices = []
    for index in sorted(
        {segment["device"] for segment in found["segments"]} | set(map(int, found["failures"]))
    ):
        request, unreserved = found["failures"].get(str(index), (None, 0))
        segments = heap.parse(segment for segment in found["segments"] if segment["device"] == index)
        devices.append(Device(index, Heap(segments, unreserved), request))
    return devices
