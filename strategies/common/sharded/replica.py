"""Keeps the ranks of one replica alike: the same slice, the same random numbers, the same ties."""

import itertools
from typing import Any

import torch
import xxhash
from torch import nn

from torchdist import randomness, trees
from torchdist.callsite import warn
from torchdist.collectives import codec
from torchdist.collectives.communicator import Communicator
from torchdist.data import batches
from torchdist.data.distributor import Distributor
from torchdist.errors import ReplicaMismatchError, dissenters
from torchdist.raw import is_dtensor
from torchdist.sharding import sharding_of
from torchdist.strategies.setup import Setup


def _digest(value: Any) -> str:
    try:
        return xxhash.xxh3_64_hexdigest(codec.encode(value))
    except TypeError:
        return xxhash.xxh3_64_hexdigest(codec.encode(list(trees.tensors(value))))


def share_draws(comm: Communicator, device: torch.device, own: list[Any] | None = None) -> None:
    """Give every rank the first one's generators, these `own` ones too."""
    if not comm.is_alone:
        state = comm.broadcast_value(randomness.capture(own or (), device), "the random generators")
        randomness.restore(state, own or (), device)


def warn_of_broken_ties(model: nn.Module) -> None:
    """`parallelize_module` gives each layer a new weight. Only equal values show that two were one."""
    modules = dict(model.named_modules())
    tables = {name: each.weight for name, each in modules.items() if isinstance(each, nn.Embedding)}
    heads = {name: each.weight for name, each in modules.items() if isinstance(each, nn.Linear)}
    for (table, first), (head, second) in itertools.product(tables.items(), heads.items()):
        if first is not second and first.shape == second.shape and (is_dtensor(first) or is_dtensor(second)):
            wholes = [sharding_of(each).full(each).detach().cpu() for each in (first, second)]
            if torch.equal(*wholes) and wholes[0].any():
                warn(
                    f"{table} and {head} seem to have shared a weight until parallelize_module split them, "
                    "and now train apart. Split both along the vocabulary, and then tie them again: "
                    f"model.{head}.weight = model.{table}.weight"
                )


class ReplicaDistributor(Distributor):
    """Each rank of a replica loads its slice. Where they come to differ, the first one's counts."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        super().__init__(setup.mesh.batch, device, setup.tracker, setup.seeds)
        self._replica = setup.mesh.tensor

    def begin_pass(self, generators: list[Any]) -> None:
        share_draws(self._replica, self.device, generators)

    def send(self, batch: Any, is_fresh: bool) -> Any:
        if not (replica := self._replica).is_alone:
            own = [batches.guess_rows(batch), _digest(batch), _digest(randomness.capture(device=self.device))]
            rows, contents, draws = zip(*replica.gather_values(own, "next(loader)"), strict=True)
            if odd := dissenters(rows):
                raise ReplicaMismatchError(
                    f"The ranks of one replica have loaded slices of {list(rows)} rows. Give them the same "
                    "loader, and seed any generator that it hides.",
                    [replica.members[rank] for rank in odd],
                )
            if dissenters(contents):
                batch, is_fresh = replica.broadcast_value(batch, "next(loader)"), False
            if dissenters(draws):
                share_draws(replica, self.device)
        return super().send(batch, is_fresh)
