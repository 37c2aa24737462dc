"""Decides what each rank writes, so that every value is stored once and the work is even."""

import json
from typing import Any

import torch
import xxhash
from torch import Tensor

from torchdist.checkpoint import manifest, values
from torchdist.checkpoint.pieces import Region, Same, Spread, everything
from torchdist.collectives.communicator import Communicator
from torchdist.raw import dense, memory_of

_WORTH_CUTTING = 1 << 16  # bytes


def _digest(tree: Any, tensors: list[Tensor]) -> str:
    digest = xxhash.xxh3_128(json.dumps(tree).encode())
    for tensor in tensors:
        digest.update(str((tensor.dtype, tensor.shape)).encode())
        if tensor.numel():
            copy = dense(tensor.cpu())
            digest.update(memory_of(copy))
    return digest.hexdigest()


class Share:
    """`states` holds each item's kind and state. Making one is a collective call."""

    def __init__(self, states: dict[str, tuple[str, Any]], team: Communicator) -> None:
        self.tensors: dict[str, Tensor] = {}  # by their names in this rank's file
        self.index: dict[str, Any] = {}
        self.items: dict[str, Any] = {}  # the chief's, or those that differ from the chief's
        self._rank = team.rank
        leaves: dict[str, values.Leaf] = {}
        plain: dict[str, dict[str, Tensor]] = {}  # by item; they may differ between ranks
        for item, (kind, state) in states.items():
            encoder = values.Encoder()
            self.items[item] = {"kind": kind, "state": encoder.encode(state, item)}
            plain[item] = {name: leaf for name, leaf in encoder.tensors.items() if isinstance(leaf, Tensor)}
            leaves |= encoder.tensors
        if team.size > 1:
            digests = {item: _digest(self.items[item], list(plain[item].values())) for item in states}
            chiefs = team.broadcast_value(digests, f"a save of {', '.join(states)}"[:200])
            for item in states:
                if team.rank != 0 and digests[item] == chiefs[item]:
                    del self.items[item], plain[item]
        for name, tensor in ((name, tensor) for own in plain.values() for name, tensor in own.items()):
            name = manifest.own_name(name, team.rank) if team.rank else name
            self._add(name, Spread(tensor.shape, tensor.dtype, [(everything(tensor.shape), tensor)]))
        for name, leaf in leaves.items():
            if isinstance(leaf, Spread):
                self._add(name, leaf)
        self._share_out(
            {name: leaf.tensor for name, leaf in leaves.items() if isinstance(leaf, Same)}, team.size
        )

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
            self._add(name, Spread(tensor.shape, tensor.dtype, pieces))
            before += size

    def _add(self, name: str, spread: Spread) -> None:
        pieces = []
        for (span, by_rows), tensor in spread.pieces:
            if tensor.numel():
                stored = name
                while stored in self.tensors:
                    stored += "+"
                self.tensors[stored] = tensor.detach()
                extent = {"rows" if by_rows else "elements": [span.start, span.stop, span.step]}
                pieces.append({"file": manifest.file_name(self._rank), "name": stored, **extent})
        if pieces or self._rank == 0 or not torch.Size(spread.shape).numel():
            dtype = str(spread.dtype).removeprefix("torch.")
            self.index[name] = {"dtype": dtype, "shape": list(spread.shape), "pieces": pieces}
