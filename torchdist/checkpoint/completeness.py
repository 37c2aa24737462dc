"""Whether a checkpointer holds all that must outlast a change of ranks."""

from collections.abc import Iterator

import torch

from torchdist import trees
from torchdist.checkpoint.elasticity import Elasticity
from torchdist.checkpoint.items import Item
from torchdist.checkpoint.training import Training
from torchdist.raw import is_dtensor
from torchdist.sharding import is_partial


def check_complete(items: list[Item], training: Training, elasticity: Elasticity) -> None:
    """Raise ValueError if a rank that joins could not get all of the job's state from these."""
    held = [item.held for item in items]
    for optimizer in elasticity.optimizers():
        if not any(each is optimizer for each in held):
            raise ValueError(
                f"With min_replicas, the Checkpointer must hold every prepared optimizer, but lacks a "
                f"{type(optimizer).__name__}. Pass it too, or a rank that joins would not get its state."
            )
    covered = {id(each) for item in items if item.kind == "module" for each in item.held.parameters()}
    others = [item.held.state_dict() for item in items if item.kind == "object"]
    if any(
        map(
            is_dtensor,
            trees.tensors([others, [item.held for item in items if item.kind == "dict"]]),
        )
    ):
        elasticity.refuse("A copy of sharded weights outside a prepared model, such as an average,")
    addresses = {each.data_ptr() for each in trees.tensors(others) if each.layout == torch.strided}
    for name, each in (pair for model in training.models() for pair in model.named_parameters()):
        if (
            (each.requires_grad or is_partial(each))
            and id(each) not in covered
            and each.data_ptr() not in addresses
        ):
            raise ValueError(
                "With min_replicas, the Checkpointer must hold every model that is trained or sharded, "
                f"but lacks the one with {name}. Pass it too, or freeze it with requires_grad_(False)."
            )
    for item in items:
        if item.kind == "loader" and (isinstance(item.held.loader, Iterator) or item.held.position.under_way):
            raise ValueError(
                f"With min_replicas, {item.name} must be able to start a pass again. Distribute a "
                "DataLoader or another iterable, not an iterator, and call iter() on it only inside "
                "the function."
            )
