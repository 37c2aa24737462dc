"""Compares the replicas' weights and buffers now and then, and names the first that has drifted."""

import functools
import itertools
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchdist import gpu
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.matching import Payload
from torchdist.collectives.numbering import numbers_in
from torchdist.collectives.transfers import Transfers
from torchdist.errors import name_ranks
from torchdist.memory import undo
from torchdist.memory.allocator import is_capturing
from torchdist.parameters import is_persistent
from torchdist.raw import is_dtensor, local
from torchdist.sharding import is_partial, sharding_of
from torchdist.strategies.setup import Setup

_EARLY, _EVERY = (3, 10), 500  # the steps after which it runs
# Of a tensor's norm. Unlike processors may round an update differently, which must not count.
_TOLERANCES = {torch.float64: 1e-11}
_TOLERANCE = 1e-5
_CHUNK = 1 << 20  # elements, since the CPU widens bfloat16 by way of a copy
_CAUSES = {
    "buffer": (
        "Usually the model updates it from the rows that it sees, as a codebook or a queue. Update it from "
        "strategy.gather(x), or register it with persistent=False if each replica is meant to have its own"
    ),
    "parameter": (
        "Usually it was changed in place: by noise (draw that with strategy.broadcast), by an update or a "
        "clamp in a gradient hook, or on some ranks only. If the loop does none of that, suspect the "
        "hardware"
    ),
}
_SPLIT = (
    "Usually it acts on split activations, as a norm of each attention head does, and so has only a part of "
    "its gradient: give its module SequenceParallel(sequence_dim=<the split one>, use_local_output=True). Or "
    "else a replica's ranks have drawn different random numbers"
)


def _digest(tensor: Tensor) -> Tensor:
    """Its sum and its norm, on its device."""
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values if values.is_floating_point() and values.itemsize > 1 else values.double()
    # Row by row, so that float32 is exact enough and the number of threads makes no difference.
    rows = values.flatten(1) if values.dim() > 1 else values.reshape(-1, 1)
    dtype = torch.promote_types(values.dtype, torch.float32)
    chunks = rows.split(max(1, _CHUNK // max(1, rows.shape[1]))) if rows.is_cpu else [rows]
    sums = torch.cat([chunk.sum(1, dtype=dtype) for chunk in chunks])
    norms = torch.cat([torch.linalg.vector_norm(chunk, dim=1, dtype=dtype) for chunk in chunks])
    return torch.stack([sums.sum(dtype=torch.float64), torch.linalg.vector_norm(norms, dtype=torch.float64)])


class Audit:
    """One strategy's comparisons. On GPUs the verdict comes a step later, and the host never waits for it."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self._setup, self._device, self._comm = setup, device, setup.mesh.step
        # Asynchronous workers' replicas each fetch the weights in their own time.
        self._is_on = (
            setup.settings.get("audit", True) and setup.settings.get("consistency", "sync") == "sync"
        )
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._local: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # whose buffers are meant to differ
        self._numbers, self._steps = itertools.count(), 0

    def watch(self, model: nn.Module, local_layers: list[nn.Module]) -> None:
        self._models[next(self._numbers)] = model
        self._local.difference_update(model.modules())
        self._local.update(local_layers)

    def regroup(self, term: int) -> None:
        self._numbers, self._steps = numbers_in(term), 0

    def keep_undo_point(self) -> None:
        undo.on_undo(functools.partial(setattr, self, "_steps", self._steps))

    def after_sum(self) -> None:
        """Every rank calls it once the gradients are summed, when all are surely in the same step."""
        self._steps += 1
        if self._steps in _EARLY or self._steps % _EVERY == 0:
            self.compare()

    def _tensors(self, model: nn.Module) -> dict[tuple[str, str], Tensor]:
        found: dict[tuple[str, str], Tensor] = {
            ("parameter", name): each for name, each in model.named_parameters() if not is_partial(each)
        }
        for prefix, module in model.named_modules():
            for name, buffer in () if module in self._local else module.named_buffers(recurse=False):
                if is_persistent(module, name):
                    found["buffer", f"{prefix}.{name}".lstrip(".")] = buffer
        return {
            key: each
            for key, each in found.items()
            if type(each.detach()) is Tensor and each.layout == torch.strided and not each.is_quantized
        }

    def _unsplit_shards(self, model: nn.Module) -> dict[tuple[str, str], Tensor]:
        """This rank's part of each DTensor that the other ranks of its replica hold too."""
        peers = set(self._setup.mesh.tensor.members) - {self._comm.rank}
        return {
            ("parameter", name): local(each)
            for name, each in model.named_parameters()
            if is_dtensor(each) and (ranks := sharding_of(each).across) and peers.isdisjoint(ranks.members)
        }

    def compare(self) -> None:
        if self._is_on and not self._comm.is_alone and not is_capturing():
            self._compare(self._comm, self._tensors)
            if self._setup.mesh.replica_size > 1:
                self._compare(self._setup.mesh.tensor, self._unsplit_shards)

    def _compare(
        self, comm: Communicator, select: Callable[[nn.Module], dict[tuple[str, str], Tensor]]
    ) -> None:
        models = {str(number): select(model) for number, model in list(self._models.items())}
        mine = {number: len(tensors) for number, tensors in models.items()}

        def exchange(
            transfers: Transfers, differing: list[Payload] | None
        ) -> tuple[list[Any], Tensor | None]:
            # One may have collected a model that another has not.
            everyones = list(map(json.loads, differing or ()))
            shared = [
                number for number in mine if all(each.get(number) == mine[number] for each in everyones)
            ]
            if not (items := [item for number in shared for item in models[number].items()]):
                return [], None
            own = torch.stack([gpu.to_device(_digest(tensor), self._device) for _, tensor in items])
            table = own.repeat(transfers.size, 1, 1)
            transfers.all_gather([table], [[own.numel()] * transfers.size])
            return [(*key, _TOLERANCES.get(tensor.dtype, _TOLERANCE)) for key, tensor in items], table

        labels, table = comm.transfer("the replica audit", exchange, json.dumps(mine).encode())
        if table is not None and table.is_cpu:
            self._judge(comm, labels, self._steps, table)
        elif table is not None:
            self._setup.soundness.check(
                table, functools.partial(self._judge, comm, labels, self._steps), spoils=False
            )

    def _judge(
        self, comm: Communicator, labels: list[tuple[str, str, float]], steps: int, table: Tensor
    ) -> None:
        table = table.nan_to_num(1e300, 2e300, -2e300)  # replicas that are all NaN are still alike
        typical = table.median(0).values if len(table) > 2 else table[0]
        tolerances = torch.tensor([label[2] for label in labels], dtype=torch.float64, device="cpu")
        # Rounding errors that all point one way grow with the sum, and not with the norm.
        sizes = typical[:, 1] + typical[:, 0].abs() / 20
        limits = tolerances * sizes.where(typical[:, 1] < 1e300, 0)
        has_drifted = ((table - typical).abs() > limits[:, None]).any(2)
        for index in has_drifted.any(0).nonzero()[:, 0].tolist():
            kind, name, _ = labels[index]
            ranks = name_ranks(comm.members[rank] for rank in has_drifted[:, index].nonzero()[:, 0].tolist())
            cause = _SPLIT if kind == "parameter" and self._setup.mesh.replica_size > 1 else _CAUSES[kind]
            self._setup.tracker.warn_once(
                f"drifted {kind}",
                f"The replicas have drifted apart: by step {steps}, the {kind} {name} differs on {ranks}, "
                f"so they no longer train one model. {cause}. get_strategy(audit=False) turns this "
                "check off.",
            )
