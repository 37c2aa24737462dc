"""Batches as tensors that span all devices. On a pod each host fills in only its own devices' rows."""

from typing import Any

import torch
from torch import Tensor

from torchdist import randomness, trees
from torchdist.collectives.communicator import Communicator
from torchdist.data import Slice, batches, sources
from torchdist.data.distributor import Distributor
from torchdist.embedding import inputs
from torchdist.errors import ReplicaMismatchError, dissenters
from torchdist.strategies.setup import Setup
from torchdist.strategies.tpu.recompiling import Recompilations
from torchdist.strategies.tpu.runtime import Runtime


class OwnRows(sources.Source):
    """Makes each host's slice look like the whole batch. XLA reads only this host's rows of its tensors."""

    def __init__(self, loader: Any, sharded: bool, comm: Communicator, devices: int) -> None:
        self._comm, self._devices = comm, devices
        self._inner = sources.open_source(loader, sharded, comm)
        super().__init__(self._inner.reader)

    @property
    def reads(self) -> bool:
        return self._inner.reads

    def all_agree(self, can: bool) -> bool:
        return self._inner.all_agree(can)

    def start(self) -> sources.Slices:
        slices = self._inner.start()
        return iter(lambda: self._next(slices), None)

    def _next(self, slices: sources.Slices) -> Any:
        pair = next(slices, None)
        # Hosts draw apart only while they load. A branch on a random number must go the same way on all.
        randomness.restore(self._comm.broadcast_value(randomness.capture(), "next(loader)'s generators"))
        return pair and self._widen(pair)

    def _widen(self, pair: tuple[Any, Slice]) -> tuple[Any, Slice]:
        (batch, part), comm = pair, self._comm
        total = sum(part.sizes)
        is_cut = part.is_even and total % self._devices == 0  # otherwise devices need other hosts' rows too
        try:
            columns = batches.columns(batch, self.collated)
            if any(len(column) != max(part.rows, 1) for column in columns):
                raise ValueError("dimension 0 is not the rows of everything in it")
            mine: Any = [
                (_form(column), None if is_cut and isinstance(column, Tensor) else column[: part.rows])
                for column in columns
            ]
        except ValueError as error:
            mine = str(error)
        outlines = comm.gather_values(mine, "next(loader) on a pod")
        for complaint in (each for each in outlines if isinstance(each, str)):
            raise ValueError(f"A pod cannot share out this batch: {complaint}.")
        forms = [[form for form, _ in outline] for outline in outlines]
        if odd := dissenters(forms):
            raise ReplicaMismatchError(
                f"All hosts of a pod run one program, but this batch's rows are {forms[0]} on rank 0 and "
                f"{forms[odd[0]]} on rank {odd[0]}. Pad to a fixed length.",
                odd,
            )
        by_column = iter(zip(*outlines, strict=True))

        def widen(column: Any) -> Any:
            everyones = [rows for _, rows in next(by_column)]
            if everyones[0] is not None:
                return batches.join(column, everyones)
            whole = torch.zeros(total, *column.shape[1:], dtype=column.dtype, device="cpu")
            whole[part.offset : part.offset + part.rows] = column[: part.rows]
            return whole

        return batches.map_columns(widen, batch, self.collated), part


def _form(column: Any) -> str:
    return f"{column.dtype}{list(column.shape[1:])}" if isinstance(column, Tensor) else type(column).__name__


class XlaDistributor(Distributor):
    """Sends each batch to the devices, already cut."""

    def __init__(self, setup: Setup, runtime: Runtime, recompilations: Recompilations) -> None:
        super().__init__(setup.mesh.world, runtime.device, setup.tracker, setup.seeds)
        self._runtime, self._recompilations = runtime, recompilations

    def open(self, loader: Any, sharded: bool) -> sources.Source:
        if self.comm.size == 1:
            return super().open(loader, sharded)
        return OwnRows(loader, sharded, self.comm, self._runtime.devices)

    def send(self, batch: Any, is_fresh: bool) -> Any:
        runtime = self._runtime
        runtime.launch()  # what the loop did with the last batch, if it made no step
        self._recompilations.note_batch(batch)
        found = [tensor for tensor in trees.tensors(batch) if tensor.is_cpu]
        sent = runtime.send([tensor.detach().contiguous() for tensor in found], 0)
        for host, device in zip(found, sent, strict=True):
            if runtime.hosts == 1 and not host.is_floating_point():
                inputs.remember_host_copy(device, host)
        by_id = dict(zip(map(id, found), sent, strict=True))
        return batches.move(
            trees.map_tensors(lambda tensor: by_id.get(id(tensor), tensor), batch), runtime.device
        )
