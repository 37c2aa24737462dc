"""`prepare(shard_weights=...)`: shards a model with `fully_shard`, or takes over one that the user has."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchdist import regions
from torchdist.collectives.communicator import Communicator
from torchdist.raw import is_dtensor, local
from torchdist.strategies.common.gradients.all_reduce import AllReduceSync
from torchdist.strategies.common.replicator import Choices
from torchdist.strategies.common.sharded import choosing, entries, fsdp, meshes, superseded
from torchdist.strategies.common.sharded.passes import ShardedPasses
from torchdist.strategies.common.sharded.resharding import Layout
from torchdist.strategies.common.sharded.unit import Unit
from torchdist.strategies.setup import Setup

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

    def __init__(self, setup: Setup, device: torch.device, gradients: AllReduceSync) -> None:
        self._mesh, self._device = setup.mesh, device
        self._layouts: list[Layout] = []  # only with min_replicas
        self.passes = ShardedPasses(gradients)
        gradients.include(self.passes)
        setup.on_interruption.append(self.passes.abandon)
        setup.on_resharding.append(self._reshard)

    def shard(self, model: nn.Module, choices: Choices, replicas: int, whole: Any) -> None:
        """With that many replicas to a copy. `whole` is the strategy's `DeviceMesh`."""
        mesh, plan = self._mesh, choosing.plan(model, choices.shard_units)
        grid = whole["data"] if replicas == mesh.grad.size else meshes.hybrid(mesh, self._device, replicas)
        root = None if choosing.is_callable(model) else _Root(model)
        # One buffer for all chunks, since new ones between the shards would fragment the heap.
        room = torch.empty(0, dtype=torch.uint8, device=self._device)
        layout = Layout(
            model, root, None if choices.shard_weights is True else int(choices.shard_weights), {}
        )
        for unit, parameters in plan.items():
            for parameter in parameters:
                if not parameter.is_contiguous():  # as with channels_last, which FSDP2 lacks
                    parameter.data = parameter.contiguous()
            target = root if root is not None and unit is model else unit
            for old, new in fsdp.shard(target, parameters, grid):
                source = local(old).detach()
                first_row = regions.chunk(range(len(source)), mesh.grad.rank % replicas, replicas).start
                _take_chiefs(
                    source, local(new).detach(), first_row, mesh.grad if is_dtensor(old) else mesh.step, room
                )
                superseded.supersede(old, new)
                if mesh.guest is not None:
                    fsdp.shrink(target, new)
            layout.parameters[target] = list(map(superseded.current, parameters))
        layout.units = self.adopt(model, root)
        if mesh.step.is_elastic:
            self._layouts.append(layout)
        for slot in (slot for each in layout.units.values() for slot in each.slots if mesh.guest is not None):
            slot.hollow()  # a joiner's one shard is the whole model, which may not fit

    def _reshard(self, term: int) -> None:
        for layout in self._layouts:
            replicas = layout.shard_group_size(self._mesh.step.size)
            layout.reshard(meshes.of_term(self._mesh, self._device, replicas, term), self._device)
            for unit in layout.units.values():
                _lower_precision(unit)

    def adopt(self, model: nn.Module, root: nn.Module | None = None) -> dict[nn.Module, Unit]:
        """Take charge of its units, whoever has made them. Returns the new ones."""
        units = {}
        for name, state in list(fsdp.states_in(model, root)):
            if not self._is_adopted(state):
                unit = units[state.modules[0]] = Unit(name, state, self._mesh, self._device, self.passes)
                entries.install(
                    unit,
                    (model,) if state.modules[0] is root else state.modules,
                    lambda: bool(self._mesh.step.refusal),
                )
                self.passes.add(unit)
                for slot in unit.slots:
                    _forbid_gradients(slot.sharded)
        return units

    def _is_adopted(self, state: fsdp.State) -> bool:
        return "__deepcopy__" in vars(state.modules[0]) or any(
            self.passes.owns(each.sharded) for each in state.slots
        )

    def use_precision(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Gather in that dtype what autocast would cast, whose copies would last until backward."""
        for unit in set(filter(None, map(self.passes.unit_of, model.parameters()))):
            unit.autocast = dtype
            _lower_precision(unit)


def _lower_precision(unit: Unit) -> None:
    if unit.autocast is not None:
        for slot in filter(_is_multiplied, unit.slots):
            slot.gather_as(unit.autocast)


def _forbid_gradients(parameter: Tensor) -> None:
    """Autograd sees only the gathered weights, so a gradient for the shard means that it was used itself."""
    if parameter.is_floating_point():
        is_trained = parameter.requires_grad
        parameter.requires_grad_().register_hook(_refuse_direct_use)
        parameter.requires_grad_(is_trained)
