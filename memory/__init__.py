"""No out-of-memory error while the memory is there, only in pieces. docs/memory.md is the manual."""

from torchdist.errors import ResourceExhaustedError
from torchdist.memory.compaction import defragment
from torchdist.memory.evictables import evictable
from torchdist.memory.heap import report
from torchdist.memory.operations import auto_defrag
from torchdist.memory.pinning import pin
from torchdist.memory.ready import cuda_graph, parked
from torchdist.memory.steps import run

__all__ = [
    "ResourceExhaustedError",
    "auto_defrag",
    "cuda_graph",
    "defragment",
    "evictable",
    "parked",
    "pin",
    "report",
    "run",
]
