"""What recovery rescues and what it costs. It needs the allocator's environment."""

import contextlib
import logging
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.harness import Row, interleave, show, show_ratios
from benchmarks.workloads import WORKLOADS, optimizer_for
from tests.memory import device, traces
from torchdist import memory
from torchdist.memory.heap import MIB, Block, Heap, Pool, Segment
from torchdist.memory.planning import Planner, Request

TRACES = 200


def _rescue(seed: int) -> tuple[bool, bool, float] | None:
    """Whether `empty_cache` and recovery help, and the share of live bytes moved. None if it fits."""
    with device.sized(traces.SIZE):
        live, request = traces.history(seed)
        if traces.fits(request):
            return None
        for each in live:
            each.fill()
        torch.cuda.empty_cache()
        emptying, addresses = traces.fits(request), [each.tensor.data_ptr() for each in live]
        try:
            traces.rescue(request)
        except memory.ResourceExhaustedError:
            return emptying, False, 0.0
        if not all(each.is_intact() for each in live):
            raise RuntimeError(f"Trace {seed} changed a byte.")
        moved = sum(
            len(each.tensor)
            for each, address in zip(live, addresses, strict=True)
            if each.tensor.data_ptr() != address
        )
        return emptying, True, moved / sum(len(each.tensor) for each in live)


def _with_expandable_segments(seed: int) -> tuple[bool, bool]:
    with device.sized(traces.SIZE, expandable=True):
        _live, request = traces.history(seed)
        alone = traces.fits(request)
        with contextlib.suppress(memory.ResourceExhaustedError):
            return alone, traces.rescue(request) is not None
        return alone, False


def rescues() -> None:
    found, seed = {}, 0
    while len(found) < TRACES:
        if (outcome := _rescue(seed := seed + 1)) is not None:
            found[seed] = (*outcome, *_with_expandable_segments(seed))
    emptying, rescued, moved, expandable, both = zip(*found.values(), strict=True)
    columns = [
        "empty_cache and a retry",
        "expandable segments",
        "auto_defrag",
        "both",
        "live bytes moved: median",
        "mean",
    ]
    counts = [str(sum(each)) for each in (emptying, expandable, rescued, both)]
    show(
        f"Rescued, of {TRACES} traces that fail ({seed} drawn)",
        columns,
        [[*counts, f"{statistics.median(moved):.0%}", f"{statistics.mean(moved):.0%}"]],
    )


def largest_batches() -> None:
    def largest(run: Callable[..., Any], expandable: bool = False) -> str:
        """Below which none fails. Success does not always fall with size, so each is tried."""
        rows = 24
        while traces.holds_batch(rows + 1, run, expandable):
            rows += 1
        return str(rows) if rows > 24 else "24 or fewer"

    def plainly(step: Callable[..., None], *args: Any) -> None:
        step(*args)

    cells = [largest(plainly), largest(plainly, True), largest(memory.run)]
    show("The largest batch in 256 MiB", ["stock", "expandable segments", "memory.run"], [cells])


def overhead() -> None:
    workload = WORKLOADS["MLP"]
    with device.computing() as place:
        model = workload.model().to(place)
        optimizer, (x, y) = optimizer_for(model), (each.to(place) for each in workload.batch(0))

        def step() -> None:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            torch.cuda.synchronize()

        times = interleave({"ours": lambda: memory.run(step), "plain": step}, 60, 3)
    show_ratios(
        "When nothing fails", "plain", [Row("memory.run on the MLP", times["ours"], times["plain"], 1 / 1.02)]
    )


def planning() -> None:
    draw, cells = random.Random(0), []
    for each_has in (10, 100_000):
        segments, address = [], 0
        for _ in range(100_000 // each_has):
            blocks = []
            for number in range(each_has):
                blocks.append(Block(address, size := draw.randint(2, 12) * MIB, size * (number % 2)))
                address += size
            segments.append(
                Segment(blocks[0].address, address - blocks[0].address, Pool(0, False), False, blocks)
            )
        movable, start = {block.address for each in segments for block in each.blocks}, time.perf_counter()
        plan = Planner(Heap(segments, 0), movable).cheapest(Request(Pool(0, False), 4096 * MIB, 4096 * MIB))
        cells.append(
            [f"{len(segments):,}", f"{time.perf_counter() - start:.2f} s", f"{plan.cost[0] / MIB:,.0f} MiB"]
        )
    show("Planning for 4 GiB among 100,000 blocks", ["segments", "time", "to move"], cells)


def main() -> None:
    logging.getLogger("torchdist.memory").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    overhead()
    planning()
    largest_batches()
    rescues()
