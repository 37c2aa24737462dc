"""What a strategy builds. `Strategy` and `Step` do the rest, in the same way for all."""

import torch

from torchdist.data.distributor import Distributor
from torchdist.embedding.peers import PeerStore
from torchdist.embedding.shards import TableStore
from torchdist.strategies.common.gradients.sync import GradientSync
from torchdist.strategies.common.replicator import Replicator
from torchdist.strategies.setup import Setup
from torchdist.variables import VariableHome


class Parts:
    """The parts that differ between strategies. Each that is left out is the usual one."""

    def __init__(
        self,
        setup: Setup,
        device: torch.device,
        gradients: GradientSync,
        replicator: Replicator,
        *,
        distributor: Distributor | None = None,
        tables: TableStore | None = None,
        variables: VariableHome | None = None,
        spmd_devices: int | None = None,
    ) -> None:
        """`spmd_devices` counts the devices, where all ranks together trace one program for them."""
        mesh = setup.mesh
        self.device, self.gradients, self.replicator = device, gradients, replicator
        self.distributor = distributor or Distributor(mesh.batch, device, setup.tracker, setup.seeds)
        self.tables = setup.prepared.store = tables or PeerStore(
            device, mesh.grad, gradients.table_factor, mesh.guest, mesh.replica_size > 1
        )
        self.variables = variables or VariableHome(mesh.grad, device, setup.tracker.note_combining)
        setup.feeds.append(self.distributor.feeds)
        setup.on_regroup += [self.distributor.regroup, self.tables.regroup]
        self.spmd_devices = spmd_devices
        self.shares_one_program = spmd_devices is not None and mesh.world.size > 1
