"""`prepare(shard_weights=...)`: shards a model with `fully_shard`, or takes over one that the user has."""

import collections
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.mesh import Mesh
from torchdist.raw import is_dtensor, local
from torchdist.strategies.common.gradients.all_reduce import AllReduceSync
from torchdist.strategies.common.sharded import choosing, entries, fsdp, meshes, superseded
from torchdist.strategies.common.sharded.passes import ShardedPasses
from torchdist.strategies.common.sharded.unit import Unit

_CHUNK_BYTES = 8 << 20
_MULTIPLIERS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)  # autocast casts their weights


class _Root(nn.Module):
    """Stands for a model that is only a container, which `fully_shard` refuses."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def _refuse_direct_use(*_: object) -> NoReturn:
    raise RuntimeError(
        "The loss uses a sharded weight directly, outside its module's forward, where each rank has only a "
        "part of it. For a penalty use the optimizer's weight_decay, or compute it inside forward."
    )


def _take_chiefs(source: Tensor, shard: Tensor, first_row: int, comm: Communicator, room: Tensor) -> None:
    """Fill this rank's rows from the chief's tensor, a chunk at a time, so that no rank holds all of it."""
    rows = max(1, _CHUNK_BYTES * len(source) // max(1, source.nbytes))
    for start in range(0, len(source), rows):
        chunk = source[start : start + rows]
        if chunk.nbytes > len(room):
            room.resize_(chunk.nbytes)
        chunk, own = room[: chunk.nbytes].view(chunk.dtype).view(chunk.shape), chunk
        if comm.rank == 0:
            chunk.copy_(own)
        comm.broadcast_in_place([chunk], "prepare()'s weights")
        low, high = max(start, first_row), min(start + len(chunk), first_row + len(shard))
        if low < high:
            shard[low - first_row : high - first_row] = chunk[low - start : high - start]


def _is_multiplied(slot: fsdp.Slot) -> bool:
    """The second kind is Hugging Face's name for a transposed Linear."""
    return slot.sharded.dtype == torch.float32 and all(
        isinstance(each, _MULTIPLIERS) or type(each).__name__ == "Conv1D" for each in slot.holders
    )


class ShardedWeights:
    """One strategy's models whose weights are sharded."""

    def __init__(self, mesh: Mesh, device: torch.device, gradients: AllReduceSync) -> None:
        self._mesh, self._device = mesh, device
        self.passes = ShardedPasses(gradients)
        gradients.include(self.passes)

    def shard(
        self, model: nn.Module, asked: list[nn.Module] | None, replicas: int, whole: Any
    ) -> nn.Module | None:
        """With that many replicas to a copy. `whole` is the strategy's `DeviceMesh`. Returns any new root."""
        from torch.distributed.fsdp import fully_shard

        mesh, plan = self._mesh, choosing.plan(model, asked)
        grid = whole["data"] if replicas == mesh.grad.size else meshes.hybrid(mesh, self._device, replicas)
        root = None if choosing.is_callable(model) else _Root(model)
        # One buffer for all chunks, since new ones between the shards would fragment the heap.
        room = torch.empty(0, dtype=torch.uint8, device=self._device)
        for unit, parameters in plan.items():
            places = collections.defaultdict[Tensor, list[tuple[nn.Module, str]]](list)
            for module in unit.modules():
                for name, each in module.named_parameters(recurse=False, remove_duplicate=False):
                    places[each].append((module, name))
            for parameter in parameters:
                if not parameter.is_contiguous():  # as with channels_last, which FSDP2 lacks
                    parameter.data = parameter.contiguous()
            others: Any = set(places).difference(parameters)
            target = root if root is not None and unit is model else unit
            fully_shard(target, mesh=grid, ignored_params=others)
            for old in parameters:
                missed = [(module, name) for module, name in places[old] if getattr(module, name) is old]
                new = next(getattr(*place) for place in places[old] if place not in missed)
                for module, name in missed:
                    fsdp.tie(target, new, module, name)
                source = local(old).detach()
                first_row = mesh.grad.rank % replicas * -(-len(source) // replicas)
                _take_chiefs(
                    source, local(new).detach(), first_row, mesh.grad if is_dtensor(old) else mesh.step, room
                )
                superseded.supersede(old, new)
        return root

    def adopt(self, model: nn.Module, root: nn.Module | None) -> None:
        """Take charge of its units, whoever has made them."""
        for name, state in list(fsdp.states_in(model, root)):
            if not self._is_adopted(state):
                unit = Unit(name, state, self._mesh, self._device, self.passes)
                entries.install(
                    unit,
                    (model,) if state.modules[0] is root else state.modules,
                    lambda: bool(self._mesh.step.refusal),
                )
                self.passes.add(unit)
                for slot in unit.slots:
                    _forbid_gradients(slot.sharded)

    def _is_adopted(self, state: fsdp.State) -> bool:
        return "__deepcopy__" in vars(state.modules[0]) or any(
            self.passes.owns(each.sharded) for each in state.slots
        )

    def use_precision(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Gather in that dtype what autocast would cast, whose copies would last until backward."""
        for unit in set(filter(None, map(self.passes.unit_of, model.parameters()))):
            unit.autocast = dtype
            for slot in filter(_is_multiplied, unit.slots):
                slot.gather_as(dtype)


def _forbid_gradients(parameter: Tensor) -> None:
    """Autograd sees only the gathered weights, so a gradient for the shard means that it was used itself."""
    if parameter.is_floating_point():
        is_trained = parameter.requires_grad
        parameter.requires_grad_().register_hook(_refuse_direct_use)
        parameter.requires_grad_(is_trained)
