"""Times contenders in turn within one run, because only ratios from one run mean anything."""

import itertools
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table


@dataclass
class Row:
    """Seconds for one step, in each round."""

    case: str
    ours: list[float]
    peer: list[float]
    target: float | None = None
    note: str = ""

    @property
    def ratios(self) -> list[float]:
        return sorted(peer / ours for ours, peer in zip(self.ours, self.peer, strict=True))


def interleave(
    contenders: dict[str, Callable[[], object]],
    rounds: int,
    steps: int,
    line_up: Callable[[], object] = lambda: None,
    summarise: Callable[[list[float]], float] = statistics.mean,
) -> dict[str, list[float]]:
    """Each contender's mean step in each round, after one round to warm up. The order rotates."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            line_up()
            laps = [time.perf_counter()]
            for _ in range(steps):
                contenders[name]()
                laps.append(time.perf_counter())
            if number:
                times[name].append(summarise([b - a for a, b in itertools.pairwise(laps)]))
    return times


def megabytes(field: str, process: str = "self") -> float:
    """A process's "VmRSS", or its peak, "VmHWM"."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0]) / 1024


def _duration(seconds: list[float]) -> str:
    median = statistics.median(seconds)
    return f"{median * 1e3:.2f} ms" if median >= 1e-3 else f"{median * 1e6:.0f} µs"


def show(title: str, columns: list[str], cells: list[list[str]]) -> None:
    table = Table(*columns, title=title)
    for line in cells:
        table.add_row(*line)
    Console(width=130, markup=False).print(table)


def show_ratios(title: str, peer: str, rows: list[Row]) -> None:
    cells = []
    for row in rows:
        ratios = row.ratios
        ratio, quarter = statistics.median(ratios), len(ratios) // 4
        verdict = "" if row.target is None else f"{row.target:g} {'met' if ratio >= row.target else 'MISSED'}"
        spread = f"{ratios[quarter]:.2f} to {ratios[-1 - quarter]:.2f}"
        cells.append(
            [row.case, _duration(row.ours), _duration(row.peer), f"{ratio:.2f}", spread, verdict, row.note]
        )
    show(title, ["case", "torchdist", peer, "ratio", "quartiles", "target", "check"], cells)
