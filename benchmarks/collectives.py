"""all_reduce beside stock gloo, and what the checks cost in CPU, memory and traffic."""

import statistics
import time

import torch
import torch.distributed as dist

import torchdist as td
from benchmarks.harness import Row, interleave, megabytes, show, show_ratios

SIZES = [("4 KB", 4 << 10, 100, 10.0), ("1 MB", 1 << 20, 40, 5.0), ("64 MB", 64 << 20, 3, 2.0)]


def _race(strategy: td.Strategy) -> tuple[list[Row], list[Row]]:
    over_gloo = td.Group("gloo", strategy.world_size, strategy.rank, transport="gloo")
    shared, checked = [], []
    for label, size, steps, target in SIZES:
        ones, zeros, out = torch.ones(size // 4), torch.zeros(size // 4), torch.empty(size // 4)
        for group in (strategy.group, over_gloo):
            assert torch.equal(group.all_reduce(ones), ones * strategy.world_size)
        contenders = {
            "new": lambda ones=ones: strategy.group.all_reduce(ones),
            "out": lambda ones=ones, out=out: strategy.group.all_reduce(ones, out=out),
            "gloo": lambda ones=ones: over_gloo.all_reduce(ones),
            "gloo, out": lambda ones=ones, out=out: over_gloo.all_reduce(ones, out=out),
            "peer, copying": lambda ones=ones, out=out: dist.all_reduce(out.copy_(ones)),
            "peer": lambda zeros=zeros: dist.all_reduce(zeros),  # in place, so it allocates nothing
        }
        times = interleave(contenders, 15, steps, strategy.barrier)
        shared.append(Row(f"{label}, into a new tensor", times["new"], times["peer"], target))
        shared.append(Row(f"{label}, out=", times["out"], times["peer"], target))
        if size < 64 << 20:  # gloo's mean includes stalls of milliseconds, which most calls escape
            typical = interleave(contenders, 15, steps, strategy.barrier, statistics.median)
            shared.append(Row(f"{label}, the median call", typical["new"], typical["peer"]))
        checked.append(Row(f"{label}, into a new tensor", times["gloo"], times["peer"]))
        checked.append(Row(f"{label}, out=", times["gloo, out"], times["peer"], 0.95))
        checked.append(Row(f"{label}, stock gloo after one copy", times["peer, copying"], times["peer"]))
    times = interleave({"ours": over_gloo.barrier, "peer": dist.barrier}, 15, 100, strategy.barrier)
    return shared, [*checked, Row("barrier: the check alone", times["ours"], times["peer"])]


def _waiting_cpu(strategy: td.Strategy) -> float:
    strategy.barrier()
    if not strategy.is_chief:
        time.sleep(5)
    start, used = time.perf_counter(), time.process_time()
    strategy.barrier()
    return (time.process_time() - used) / (time.perf_counter() - start)


def _memory_growth(strategy: td.Strategy, calls: int) -> float:
    value, before = torch.ones(1), 0.0
    for key in range(-20_000, calls):
        before = megabytes("VmRSS") if key == 0 else before
        strategy.group.all_reduce(value, key=key)
    return megabytes("VmRSS") - before


def main() -> None:
    shared, checked = td.launch(_race, device="cpu")[0]
    show_ratios("all_reduce of float32, 2 ranks, shared memory", "stock gloo", shared)
    show_ratios('The same with transport="gloo"', "stock gloo", checked)
    cells = []
    for transport, calls in (("shm", 1_000_000), ("gloo", 100_000)):
        waiting = td.launch(_waiting_cpu, transport=transport, device="cpu")[0]
        growth = max(td.launch(_memory_growth, calls, transport=transport, device="cpu"))
        cells.append([transport, f"{waiting:.1%}", f"{growth:.2f} MB over {calls:,} calls"])
    show("Costs", ["transport", "CPU of a waiting rank", "growth in memory, with fresh keys"], cells)
