"""With `min_replicas`: shards a model anew for other ranks. Its parameters stay the same objects."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torchdist.sharding import REPLICATED, mark
from torchdist.strategies.common.sharded import fsdp
from torchdist.strategies.common.sharded.unit import Unit


@dataclass
class Layout:
    """How one call of `prepare` has sharded a model."""

    model: nn.Module
    root: nn.Module | None
    least: int | None  # replicas to a copy, or None for all
    parameters: dict[nn.Module, list[Tensor]]  # by the module that `fully_shard` was given, inner ones first
    units: dict[nn.Module, Unit] = field(default_factory=dict)

    def shard_group_size(self, replicas: int) -> int:
        """No shard may be larger than the user asked for, unless too few ranks are left."""
        sizes = range(self.least or replicas, replicas)
        return next((size for size in sizes if replicas % size == 0), replicas)

    def reshard(self, grid: Any, device: torch.device) -> None:
        """It communicates nothing, so no loss can interrupt it. The new shards are yet to be filled."""
        for module, parameters in self.parameters.items():
            fsdp.dissolve(module)
            outlines: dict[Tensor, Tensor] = {
                each: nn.Parameter(
                    torch.empty(each.shape, dtype=each.dtype, device="meta"), each.requires_grad
                )
                for each in parameters
            }
            for holder in module.modules():
                for name, each in list(holder.named_parameters(recurse=False, remove_duplicate=False)):
                    holder._parameters[name] = outlines.get(each, each)  # type: ignore[assignment]
            fresh = dict(fsdp.shard(module, list(outlines.values()), grid))
            for parameter, outline in outlines.items():
                fsdp.graft(module, fresh[outline], parameter, device)
                mark(parameter, REPLICATED)  # so that its place is worked out again
        for _, state in list(fsdp.states_in(self.model, self.root)):
            self.units[state.modules[0]].bind(state)
