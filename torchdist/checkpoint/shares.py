"""Decides what each rank writes, so that every value is stored once and the work is even."""

import itertools
import json
from typing import Any

import torch
import xxhash
from torch import Tensor

from torchdist import values
from torchdist.checkpoint import manifest
from torchdist.checkpoint.frozen import FrozenFiles
from torchdist.collectives.communicator import Communicator
from torchdist.raw import dense, dtype_name, is_dtensor, memory_of
from torchdist.regions import Region, everything
from torchdist.sharding import Pieces, Placed, sharding_of

_WORTH_CUTTING = 1 << 16  # bytes
_FROZEN_PIECE = 16 << 20  # bytes


def _fetched(tensor: Tensor) -> Tensor:
    """A lazy device computes a tensor with all its hosts, so each fetches all of it, before any is cut."""
    return tensor if tensor.is_cpu or tensor.is_cuda else tensor.detach().cpu()


def digest(tree: Any, tensors: list[Tensor]) -> str:
    found = xxhash.xxh3_128(json.dumps(tree).encode())
    for tensor in tensors:
        found.update(str((tensor.dtype, tensor.shape)).encode())
        if tensor.numel():
            found.update(memory_of(dense(tensor.detach().cpu())))
    return found.hexdigest()


class Share:
    """What this rank writes of `states`, which has each item's kind and state. All make one together."""

    def __init__(
        self, states: dict[str, tuple[str, Any]], frozen: set[str], comm: Communicator, replica_size: int
    ) -> None:
        """`frozen` names the tensors that are not expected to change."""
        self.tensors: dict[str, Tensor] = {}  # by their names in this rank's file
        self.index: dict[str, Any] = {}
        self.items: dict[str, Any] = {}  # the chief's, or those that differ from the chief's
        self._rank, self._frozen = comm.rank, frozen
        self._frozen_pieces: list[dict[str, Any]] = []
        placed: dict[str, Placed] = {}
        plain: dict[str, dict[str, Tensor]] = {}  # by item; they may differ between ranks
        for item, (kind, state) in states.items():
            encoder = values.Encoder(marked=Placed)
            self.items[item] = {"kind": kind, "state": encoder.encode(state, item)}
            leaves = [
                (name, Placed(each, sharding_of(each)) if is_dtensor(each) else each)
                for name, each in encoder.tensors.items()
            ]
            plain[item] = {name: _fetched(leaf) for name, leaf in leaves if isinstance(leaf, Tensor)}
            placed |= {name: leaf for name, leaf in leaves if isinstance(leaf, Placed)}
        if comm.size > 1:
            digests = {item: digest(self.items[item], list(plain[item].values())) for item in states}
            chiefs, names = comm.broadcast_value(
                [digests, sorted(frozen)], f"a save of {', '.join(states)}"[:200]
            )
            self._frozen = set(names)
            for item in states:
                if comm.rank != 0 and digests[item] == chiefs[item]:
                    del self.items[item], plain[item]
        for name, tensor in ((name, tensor) for own in plain.values() for name, tensor in own.items()):
            name = manifest.own_name(name, comm.rank) if comm.rank else name
            self._add(name, tensor.shape, tensor.dtype, [(everything(tensor.shape), tensor)])
        keyed = [name for name, leaf in placed.items() if leaf.sharding.is_keyed]
        self._line_up({name: placed.pop(name) for name in keyed}, comm, comm.rank % replica_size == 0)
        replicated = {}
        for name, leaf in placed.items():
            tensor, sharding = leaf.tensor, leaf.sharding
            if sharding.is_partial:  # of several copies, the chief's is written
                is_chiefs = sharding.across is None or sharding.across.members[0] == 0
                pieces = sharding.pieces(tensor) if is_chiefs else []
                self._add(name, sharding.global_shape(tensor), tensor.dtype, pieces)
            else:
                replicated[name] = _fetched(sharding.full(tensor))
        self._share_out(
            {name: each for name, each in replicated.items() if name not in self._frozen}, comm.size
        )
        self._deal_out({name: each for name, each in replicated.items() if name in self._frozen}, comm.size)

    def take_frozen(self, known: FrozenFiles, file: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Take them out of `tensors`. Returns those to write to `file`, and the files with the rest."""
        fresh, files = {}, {}
        for piece in self._frozen_pieces:
            tensor = self.tensors.pop(piece["name"])
            piece["xxh3_128"] = digest(None, [tensor])
            if place := known.find(piece["xxh3_128"]):
                piece.update(place)
                files[place["file"]] = known.files[place["file"]]
            else:
                piece["file"], fresh[piece["name"]] = file, tensor
        return fresh, files

    def _line_up(self, leaves: dict[str, Placed], comm: Communicator, writes: bool) -> None:
        """The ranks' blocks go end to end, so each must learn how many rows the others have.

        A replica's ranks all hold the same blocks, and only one of them `writes`.
        """
        if not leaves:
            return
        blocks = [leaf.sharding.blocks(leaf.tensor) if writes else [] for leaf in leaves.values()]
        counts = torch.tensor([[sum(map(len, each)) for each in blocks]], device="cpu")
        if comm.size > 1:
            counts = comm.all_gather(counts, "a save of tables that grow")[0]
        starts, totals = counts[: self._rank].sum(0).tolist(), counts.sum(0).tolist()
        for (name, leaf), own, start, total in zip(leaves.items(), blocks, starts, totals, strict=True):
            edges = itertools.pairwise(itertools.accumulate(map(len, own), initial=start))
            pieces = [(Region(range(*rows), True), block) for rows, block in zip(edges, own, strict=True)]
            self._add(name, torch.Size((total, *leaf.tensor.shape[1:])), leaf.tensor.dtype, pieces)

    def _deal_out(self, tensors: dict[str, Tensor], ranks: int) -> None:
        """In pieces that are the same on any number of ranks, so that the stored ones still serve."""
        total, before = sum(tensor.nbytes for tensor in tensors.values()), 0
        for name, tensor in tensors.items():
            cuts = [(everything(tensor.shape), tensor)]
            if tensor.nbytes > _FROZEN_PIECE:
                rows, every = max(1, _FROZEN_PIECE * len(tensor) // tensor.nbytes), range(len(tensor))
                cuts = [
                    (Region(every[start : start + rows], True), tensor[start : start + rows])
                    for start in every[::rows]
                ]
            pieces = []
            for region, piece in cuts:
                if before * ranks // max(total, 1) == self._rank:
                    pieces.append((region, piece))
                before += piece.nbytes
            self._add(name, tensor.shape, tensor.dtype, pieces)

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
        for (span, by_rows, columns), tensor in held:
            if tensor.numel():
                stored = name
                while stored in self.tensors:
                    stored += "+"
                self.tensors[stored] = tensor.detach()
                extent = {"rows" if by_rows else "elements": [span.start, span.stop, span.step]}
                extent |= {} if columns is None else {"columns": [columns.start, columns.stop]}
                pieces.append({"file": manifest.file_name(self._rank), "name": stored, **extent})
                if name in self._frozen:
                    self._frozen_pieces.append(pieces[-1])
        if pieces or self._rank == 0 or not shape.numel():
            self.index[name] = {"dtype": dtype_name(dtype), "shape": list(shape), "pieces": pieces}
