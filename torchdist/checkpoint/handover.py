"""Sends the checkpointer's objects from one rank to others, straight into the tensors that they have."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchdist import values
from torchdist.checkpoint import items
from torchdist.checkpoint.training import Training
from torchdist.collectives.communicator import Communicator
from torchdist.errors import ReplicaMismatchError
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


def _hand_over(item: items.Item, training: Training, comm: Communicator) -> None:
    encoder, is_source = values.Encoder(marked=Placed), comm.rank == 0
    # Only weights and moments are worth receiving in place, and another object may have no state yet.
    has_state = is_source or isinstance(item, items.ModelItem | items.OptimizerItem)
    tree = encoder.encode(item.state(training), item.name) if has_state else None
    own = {
        name: (leaf.tensor if isinstance(leaf, Placed) else leaf).detach()
        for name, leaf in encoder.tensors.items()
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
    if not is_source:
        received = {name: _Received(each.shape, each.dtype, [], each) for name, each in tensors.items()}
        stored = values.decode(json.loads(text), received.__getitem__)
        if (fault := item.fault(stored)) is not None:
            raise ReplicaMismatchError(
                f"{item.name} cannot take the job's state: {fault}.".replace("checkpoint", "job")
            )
        item.load(training, stored)


def to_needy(held: list[items.Item], training: Training, comm: Communicator) -> None:
    """From that communicator's rank 0: all but the loaders and the generators."""
    for item in held:
        if not isinstance(item, items.LoaderItem | items.RunItem):
            _hand_over(item, training, comm)


def to_all(held: list[items.Item], training: Training, source: int) -> None:
    """The loaders' places and the generators."""
    comm = training.comm
    chosen = [item for item in held if isinstance(item, items.LoaderItem | items.RunItem)]
    states = [item.state(training) for item in chosen] if comm.rank == source else None
    for item, state in zip(chosen, comm.broadcast_value(states, _CALL, source), strict=True):
        item.load(training, state)
