"""Checks and moves the user's models, which keep their class and identity."""

import itertools
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist.embedding.shards import TableStore, shard_of
from torchdist.parameters import parameters_of, uncompiled
from torchdist.raw import is_dtensor
from torchdist.strategies.common.sharded import superseded


class Prepared:
    """The prepared models and optimizers, held weakly.

    Ranks collect garbage at their own times, so no call between them may depend on what is still here.
    """

    def __init__(self) -> None:
        self._roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # In order. They may outlive their container.
        self._parts: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self.calls: list[str] = []  # the arguments of each prepare
        self.has_sharded_tables = self.has_dtensors = False
        self.store: TableStore | None = None  # of the strategy's tables

    def add(self, model: nn.Module) -> None:
        self._roots.add(model)
        self.has_dtensors |= any(map(is_dtensor, model.parameters()))
        self._parts.update(dict.fromkeys(model.modules()))

    def __contains__(self, model: nn.Module) -> bool:
        return model in self._roots

    def models(self) -> list[nn.Module]:
        return list(self._roots)

    def holds_table(self, parameter: Tensor) -> bool:
        return (shard := shard_of(parameter)) is not None and shard.store is self.store

    def parameters(self) -> list[Tensor]:
        parts = dict.fromkeys(itertools.chain(self._parts, *(root.modules() for root in self._roots)))
        return list(dict.fromkeys(each for part in parts for each in part.parameters(recurse=False)))


def check(model: object, optimizers: Iterable[object], prepared: Prepared) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"prepare takes a model first and then its optimizers, not {type(model).__name__}. "
            "Loaders go through strategy.distribute."
        )
    if isinstance(uncompiled(model), nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise ValueError(f"The model is already wrapped in {type(model).__name__}. Pass the plain model.")
    superseded.refuse_in(model)
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"{name} has no values yet. Run one batch through a lazy model, or load the weights, first."
            )
    known = {id(parameter) for parameter in (*model.parameters(), *prepared.parameters())}
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"prepare takes one model and then its optimizers, not {type(optimizer).__name__}. Call it "
                "once for each model. Loaders go through strategy.distribute, and schedulers need nothing."
            )
        superseded.repoint(optimizer)
        for parameter in parameters_of(optimizer):
            if id(parameter) not in known:
                raise stranger(parameter)


def refuse_dtensor(parameter: Tensor) -> None:
    if is_dtensor(parameter):
        raise ValueError(
            "This optimizer trains a model from fully_shard or parallelize_module that was never prepared, "
            "so its gradients are not the global batch's. Pass the model and the optimizer to "
            "strategy.prepare."
        )


def stranger(parameter: Tensor) -> ValueError:
    return ValueError(
        f"The optimizer holds a parameter of shape {list(parameter.shape)} that is not the model's, so "
        "replicas would train it apart. Build the optimizer from model.parameters(), make any other "
        "parameter an attribute of the model, and call strategy.prepare again after adding one."
    )


def move(model: nn.Module, optimizers: Iterable[Optimizer], device: torch.device) -> None:
    before = [parameter.device for parameter in model.parameters()]
    if not any(map(is_dtensor, model.parameters())):
        model.to(device)
    else:  # `to` would make each DTensor anew
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if not is_dtensor(tensor):
                tensor.data = tensor.to(device)
    if any(place != device for place in before):
        for optimizer in optimizers:
            if optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())  # puts the state beside its parameters


def entry_points(model: nn.Module) -> Iterator[nn.Module]:
    """The model, or the members of a container that cannot be called itself."""
    if type(model).forward is not nn.Module.forward:
        yield model
    else:
        for child in model.children():
            yield from entry_points(child)
