"""Decides what each rank writes, so that every value is stored once and the work is even."""

import json
from typing import Any

import torch
import xxhash
from torch import Tensor

from torchdist import values
from torchdist.checkpoint import manifest
from torchdist.collectives.communicator import Communicator
from torchdist.raw import dense, memory_of
from torchdist.regions import Region, everything
from torchdist.sharding import Pieces, Placed

_WORTH_CUTTING = 1 << 16  # bytes


def _fetched(tensor: Tensor) -> Tensor:
    """A lazy device computes a tensor with all its hosts, so each fetches all of it, before any is cut."""
    return tensor if tensor.is_cpu or tensor.is_cuda else tensor.detach().cpu()


def _digest(tree: Any, tensors: list[Tensor]) -> str:
    digest = xxhash.xxh3_128(json.dumps(tree).encode())
    for tensor in tensors:
        digest.update(str((tensor.dtype, tensor.shape)).encode())
        if tensor.numel():
            copy = dense(tensor.cpu())
            digest.update(memory_of(copy))
    return digest.hexdigest()


class Share:
    """What this rank writes of `states`, which has each item's kind and state. All make one together."""

    def __init__(self, states: dict[str, tuple[str, Any]], comm: Communicator) -> None:
        self.tensors: dict[str, Tensor] = {}  # by their names in this rank's file
        self.index: dict[str, Any] = {}
        self.items: dict[str, Any] = {}  # the chief's, or those that differ from the chief's
        self._rank = comm.rank
        placed: dict[str, Placed] = {}
        plain: dict[str, dict[str, Tensor]] = {}  # by item; they may differ between ranks
        for item, (kind, state) in states.items():
            encoder = values.Encoder(marked=Placed)
            self.items[item] = {"kind": kind, "state": encoder.encode(state, item)}
            leaves = encoder.tensors.items()
            plain[item] = {name: _fetched(leaf) for name, leaf in leaves if isinstance(leaf, Tensor)}
            placed |= {name: leaf for name, leaf in leaves if isinstance(leaf, Placed)}
        if comm.size > 1:
            digests = {item: _digest(self.items[item], list(plain[item].values())) for item in states}
            chiefs = comm.broadcast_value(digests, f"a save of {', '.join(states)}"[:200])
            for item in states:
                if comm.rank != 0 and digests[item] == chiefs[item]:
                    del self.items[item], plain[item]
        for name, tensor in ((name, tensor) for own in plain.values() for name, tensor in own.items()):
            name = manifest.own_name(name, comm.rank) if comm.rank else name
            self._add(name, tensor.shape, tensor.dtype, [(everything(tensor.shape), tensor)])
        replicated = {}
        for name, leaf in placed.items():
            tensor, sharding = leaf.tensor, leaf.sharding
            if sharding.is_partial:
                self._add(name, sharding.global_shape(tensor), tensor.dtype, sharding.pieces(tensor))
            else:
                replicated[name] = _fetched(sharding.full(tensor))
        self._share_out(replicated, comm.size)

    def _share_out(self, tensors: dict[str, Tensor], ranks: int) -> None:
        """Laid end to end, they are cut into equal runs, between rows."""
        total, before = sum(tensor.nbytes for tensor in tensors.values()), 0
        low, high = (total * rank // ranks for rank in (self._rank, self._rank + 1))
        for name, tensor in tensors.items():
            size, pieces = tensor.nbytes, []
            if size >= _WORTH_CUTTING:
                start, stop = (min(max(edge - before, 0), size) * len(tensor) // size for edge in (low, high))
                pieces = [(Region(range(start, stop), True), tensor[start:stop])]
            elif low <= before < high:
                pieces = [(everything(tensor.shape), tensor)]
            self._add(name, tensor.shape, tensor.dtype, pieces)
            before += size

    def _add(self, name: str, shape: torch.Size, dtype: torch.dtype, held: Pieces) -> None:
        pieces = []
        for (span, by_rows), tensor in held:
            if tensor.numel():
                stored = name
                while stored in self.tensors:
                    stored += "+"
                self.tensors[stored] = tensor.detach()
                extent = {"rows" if by_rows else "elements": [span.start, span.stop, span.step]}
                pieces.append({"file": manifest.file_name(self._rank), "name": stored, **extent})
        if pieces or self._rank == 0 or not shape.numel():
            self.index[name] = {"dtype": str(dtype)[6:], "shape": list(shape), "pieces": pieces}
