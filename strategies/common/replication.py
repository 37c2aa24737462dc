"""Checks that the replicas built the same model, and gives them all the chief's values."""

import itertools
import json
import zlib
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist.collectives import operations
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.mesh import Mesh
from torchdist.errors import ReplicaMismatchError, dissenters
from torchdist.parameters import parameters_of
from torchdist.raw import is_writable, local
from torchdist.sharding import by_owners, is_partial, sharding_of
from torchdist.updater import has_usual_form


def _outline(model: nn.Module, optimizers: Iterable[Optimizer], arguments: str) -> dict[str, str]:
    outline = {"the call": arguments}
    names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = names.setdefault(id(parameter), name)
        frozen = "" if parameter.requires_grad else ", frozen"
        sharding = sharding_of(parameter)
        form = operations.describe(parameter, sharding.is_partial) + f", {sharding}" * sharding.is_partial
        outline[f"parameter {name}"] = form + frozen if first == name else f"tied to {first}"
    for name, buffer in model.named_buffers():
        outline[f"buffer {name}"] = operations.describe(buffer)
    for number, optimizer in enumerate(optimizers):
        outline[f"optimizer {number}"] = type(optimizer).__name__
        for place, held in enumerate(parameters_of(optimizer)):
            outline[f"optimizer {number}'s parameter {place}"] = names.get(id(held), "another model's")
    outline["the order of the parameters"] = f"checksum {zlib.crc32(json.dumps(list(outline)).encode())}"
    return outline


def refuse_divergent_modules(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"{name or 'The model'} has max_norm, which rescales only the rows that each replica looks "
                "up, so the replicas would drift apart. Remove it, and call weight.data.renorm_ after each "
                "step instead."
            )


def compare(model: nn.Module, optimizers: Iterable[Optimizer], arguments: str, comm: Communicator) -> None:
    mine = _outline(model, optimizers, arguments)
    checksums = comm.gather_values(zlib.crc32(json.dumps(mine).encode()), "prepare()")
    if odd := dissenters(checksums):
        chiefs, theirs = (comm.broadcast_value(mine, "prepare()", rank) for rank in (0, odd[0]))
        differing = [item for item in {**chiefs, **theirs} if chiefs.get(item) != theirs.get(item)]
        item = min(differing, key=lambda item: item.startswith(("optimizer", "the order")))
        raise ReplicaMismatchError(
            f"The models differ between ranks: {item} is {chiefs.get(item, 'missing')} on rank 0 but "
            f"{theirs.get(item, 'missing')} on rank {odd[0]}. Build the same model and optimizer on every "
            "rank.",
            odd,
        )


def copy_model_from_chief(
    model: nn.Module, optimizers: Iterable[Optimizer], arguments: str, comm: Communicator
) -> None:
    compare(model, optimizers, arguments, comm)
    tensors = itertools.chain(model.parameters(), model.buffers())
    replicated = [tensor.detach() for tensor in tensors if not is_partial(tensor) and is_writable(tensor)]
    comm.broadcast_in_place(replicated, "prepare()'s weights")


def copy_parts_from_chiefs(parameters: Iterable[Tensor], mesh: Mesh) -> None:
    """Where the ranks hold several copies of a sharded parameter, give each the one that the chief shares."""
    for ranks, parts in by_owners(parameters).items():
        if ranks is not None and ranks.size < mesh.step.size:
            places = mesh.step.gather_values(ranks.rank, "prepare()'s copies")
            copies = mesh.among([rank for rank, place in enumerate(places) if place == ranks.rank]).comm
            copies.broadcast_in_place([local(each).detach() for each in parts], "prepare()'s weights")


def copy_optimizer_from_chief(optimizer: Optimizer, comm: Communicator) -> None:
    """For an optimizer that has state already: perhaps only the chief has loaded it."""
    tables = {place for place, held in enumerate(parameters_of(optimizer)) if is_partial(held)}
    if comm.size > 1 and any(comm.gather_values(bool(optimizer.state), "prepare()'s optimizer")):
        mine = optimizer.state_dict()
        if not has_usual_form(mine):
            optimizer.load_state_dict(comm.broadcast_value(mine, "prepare()'s optimizer state"))
            return
        replicated = {
            **mine,
            "state": {place: state for place, state in mine["state"].items() if place not in tables},
        }
        chiefs = comm.broadcast_value(replicated, "prepare()'s optimizer state")
        if comm.rank != 0:
            chiefs["state"].update(
                {place: state for place, state in mine["state"].items() if place in tables}
            )
            optimizer.load_state_dict(chiefs)
