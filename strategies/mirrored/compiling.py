"""Has torch.compile cut its graphs at the buckets, or all gradients would arrive together at the end.

The compiler does that while it finds an active DDP module, of which it reads only the bucket size. There is
no public way to ask for it. Our models have no wrapper, so ours stays active until the strategy closes.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel

from torchdist.patches import Change, Patches


def _can_be_cut(graph: GraphModule) -> bool:
    """torch fails on a cut inside a torch.func transform, or between aliases of a tensor that is changed."""
    changed: dict[Any, Tensor] = {}
    for node in graph.graph.nodes:
        if "functorch" in (getattr(node.target, "__module__", None) or ""):
            return False
        value = node.meta.get("example_value")
        is_changed = isinstance(value, Tensor) and value.layout == torch.strided and value._version
        if is_changed and changed.setdefault(value.untyped_storage(), value) is not value:
            return False
    return True


def _leave_some_graphs_whole(patches: Patches) -> None:
    from torch._dynamo.backends.distributed import DDPOptimizer

    cut = DDPOptimizer.compile_fn

    @functools.wraps(cut)
    def compile_fn(self: Any, graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if isinstance(DistributedDataParallel._active_ddp_module, _ActiveModule) and not _can_be_cut(graph):
            return self.backend_compile_fn(graph, *args, **kwargs)
        return cut(self, graph, *args, **kwargs)

    if not patches.has(Change.GRAPH_CUTS, DDPOptimizer):
        patches.set(Change.GRAPH_CUTS, DDPOptimizer, "compile_fn", compile_fn)


class _ActiveModule:
    """What the compiler takes for a DDP module whose `forward` is running."""

    def __init__(self, bucket_bytes: int, patches: Patches) -> None:
        self.bucket_bytes_cap, self._patches = bucket_bytes, patches

    def __bool__(self) -> bool:
        """The compiler asks before each graph. It declines where no backward pass can follow."""
        _leave_some_graphs_whole(self._patches)  # only now, since importing the compiler takes seconds
        return torch.is_grad_enabled() and not torch.compiler.is_exporting()


def cut_graphs(bucket_bytes: int, patches: Patches) -> None:
    if not isinstance(DistributedDataParallel._active_ddp_module, _ActiveModule):
        active = _ActiveModule(bucket_bytes, patches)
        patches.set(Change.GRAPH_CUTS, DistributedDataParallel, "_active_ddp_module", active)
