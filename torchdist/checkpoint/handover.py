"""Sends the checkpointer's objects from one rank to others, straight into the tensors that they have."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchdist import values
from torchdist.checkpoint import items, shards
from torchdist.checkpoint.training import Training
from torchdist.collectives.communicator import Communicator
from torchdist.errors import ReplicaMismatchError
from torchdist.raw import local
from torchdist.regions import Region, Stored
from torchdist.sharding import Placed

_CALL = "handing the state over"


@dataclass(eq=False)
class _Received(Stored):
    """Stands where an object expects a tensor of a checkpoint."""

    tensor: Tensor

    def read(self, region: Region | None = None, into: Tensor | None = None) -> Tensor:
        return self.tensor


def _form(tensor: Tensor) -> list[Any]:
    return [tensor.dtype, list(tensor.shape), tensor.is_cpu]


def _is_shard(leaf: Any) -> bool:
    return isinstance(leaf, Placed) and leaf.sharding.is_partial and leaf.tensor.dim() > 0


def _pack(item: items.Item, training: Training, is_source: bool) -> tuple[Any, dict[str, Any]]:
    """Its state's outline, and its tensors by name."""
    encoder = values.Encoder(marked=Placed)
    # Only weights and moments are worth receiving in place, and another object may have no state yet.
    has_state = is_source or isinstance(item, items.ModelItem | items.OptimizerItem)
    tree = encoder.encode(item.state(training), item.name) if has_state else None
    return tree, encoder.tensors


def _scattered(
    leaves: dict[str, Any], training: Training, comm: Communicator, is_whole: bool
) -> dict[str, Stored]:
    """Takes the shards out of `leaves`, so that each is freed once it has been moved."""
    own = {name: leaves.pop(name) for name in list(leaves) if _is_shard(leaves[name])}
    forms = {
        name: [each.tensor.dtype, list(each.sharding.global_shape(each.tensor))] for name, each in own.items()
    }
    found: dict[str, Stored] = {}
    for name, (dtype, shape) in comm.broadcast_value(forms, _CALL).items():
        tensor, rows = torch.empty(0, *shape[1:], dtype=dtype, device=training.device), range(0)
        if is_whole and name in own and (span := own[name].sharding.region.span):
            tensor, rows = local(own[name].tensor).detach(), span
        found[name] = shards.Scattered(torch.Size(shape), dtype, [], training.comm, tensor, rows)
    return found


def _hand_over(
    item: items.Item,
    training: Training,
    comm: Communicator,
    tree: Any,
    leaves: dict[str, Any],
    scattered: dict[str, Stored],
) -> None:
    is_source = comm.rank == 0
    own = {
        name: (leaf.tensor if isinstance(leaf, Placed) else leaf).detach()
        for name, leaf in leaves.items()
        if is_source or isinstance(leaf, Placed)
    }
    text, forms = comm.broadcast_value(
        [json.dumps(tree), {name: _form(each) for name, each in own.items()}], _CALL
    )
    tensors = {
        name: own[name]
        if name in own and _form(own[name]) == [dtype, shape, is_cpu]
        else torch.empty(shape, dtype=dtype, device="cpu" if is_cpu else training.device)
        for name, (dtype, shape, is_cpu) in forms.items()
    }
    for on_cpu in sorted({each.is_cpu for each in tensors.values()}):
        comm.broadcast_in_place([each for each in tensors.values() if each.is_cpu == on_cpu], _CALL)
    training.confirm([])
    if scattered or not is_source:
        received = {name: _Received(each.shape, each.dtype, [], each) for name, each in tensors.items()}
        stored = item.from_peer(values.decode(json.loads(text), {**received, **scattered}.__getitem__))
        if (fault := item.fault(stored)) is not None:
            raise ReplicaMismatchError(
                f"{item.name} cannot take the job's state: {fault}.".replace("checkpoint", "job")
            )
        item.load(training, stored)


def to_needy(held: list[items.Item], training: Training, comm: Communicator) -> None:
    """From that communicator's rank 0: all but the loaders, the generators and what has sharded weights."""
    for item in held:
        if not isinstance(item, items.LoaderItem | items.RunItem) and not shards.dtensors_of(item):
            _hand_over(item, training, comm, *_pack(item, training, comm.rank == 0), {})


def to_new_shards(held: list[items.Item], training: Training, source: int, is_whole: bool) -> None:
    """On all ranks: what has sharded weights. The rows come from the ranks that hold the step whole."""
    assert training.elasticity is not None
    comm = training.elasticity.among(
        [source, *(each for each in range(training.comm.size) if each != source)]
    )
    parcels = []
    for item in filter(shards.dtensors_of, held):
        if item.kind == "optimizer" and not is_whole:
            item.held.state.clear()  # or its outline might be taken for the step's
        tree, leaves = _pack(item, training, comm.rank == 0)
        parcels.append((item, tree, leaves, _scattered(leaves, training, comm, is_whole)))
        if item.kind == "optimizer":
            item.held.state.clear()
    training.elasticity.reshard()
    while parcels:
        item, *parcel = parcels.pop(0)
        _hand_over(item, training, comm, *parcel)


def to_all(held: list[items.Item], training: Training, source: int) -> None:
    """The loaders' places and the generators."""
    comm = training.comm
    chosen = [item for item in held if isinstance(item, items.LoaderItem | items.RunItem)]
    states = [item.state(training) for item in chosen] if comm.rank == source else None
    for item, state in zip(chosen, comm.broadcast_value(states, _CALL, source), strict=True):
        item.load(training, state)
