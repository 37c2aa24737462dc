"""How long recovery takes on a real GPU whose whole memory is fragmented."""

import logging
import time

import torch
from torch import Tensor

from benchmarks.harness import show
from tests.memory import traces
from torchdist import memory

GIB = 1 << 30
# The number of equal tensors that fill the device; which are then freed; and the request, in tensors.
LAYOUTS = {
    "15 tensors, 2 freed": (15, slice(0, 4, 2), 2),
    "1,000 tensors, every tenth freed": (1000, slice(0, None, 10), 50),
    "1,000 tensors, every second freed": (1000, slice(0, None, 2), 400),
}


def _recover(total: int, count: int, freed: slice, wanted: int) -> list[str]:
    size = total // count >> 12 << 12
    traces.empty(size * count)  # stays cached, so that all are cut from one segment
    live: list[tuple[int, Tensor]] = [
        (n, traces.empty(size).view(torch.int32).fill_(n)) for n in range(count)
    ]
    del live[freed]
    if traces.fits(size * wanted):
        raise RuntimeError("The request fits with no recovery.")
    addresses = [tensor.data_ptr() for _, tensor in live]
    torch.cuda.synchronize()
    start = time.perf_counter()
    memory.run(traces.empty, size * wanted)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if any(int(end) != number for number, tensor in live for end in tensor.aminmax()):
        raise RuntimeError("Recovery changed a value.")
    moved = sum(tensor.data_ptr() != address for (_, tensor), address in zip(live, addresses, strict=True))
    return [*(f"{each * size / GIB:.1f} GiB" for each in (len(live), wanted, moved)), f"{seconds:.2f} s"]


def main() -> None:
    logging.getLogger("torchdist.memory").setLevel(logging.ERROR)
    cells = []
    for name, layout in LAYOUTS.items():
        memory.defragment()
        cells.append([name, *_recover(torch.cuda.mem_get_info()[0] - GIB // 2, *layout)])
    show("Recovery on a full device", ["layout", "live", "request", "at a new address", "time"], cells)
