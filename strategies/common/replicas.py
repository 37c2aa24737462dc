"""Replicas that are processes, each with a device and a whole copy of the model."""

import copy
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchdist.strategies.common import devices, replication, tables
from torchdist.strategies.common.batchnorm import GlobalBatchNorm
from torchdist.strategies.common.gradients.all_reduce import AllReduceSync
from torchdist.strategies.common.replicator import Choices, Replicator
from torchdist.strategies.setup import Setup


def start_replica(setup: Setup) -> torch.device:
    """Choose this rank's device, check it against the others', and start torch's default group."""
    mesh, cluster, transport = setup.mesh, setup.cluster, setup.settings.get("transport", "auto")
    local_size = cluster.local_world_size or mesh.local_size
    # Such a process may use any of its host's GPUs.
    has_host = (cluster.world_size == 1 and mesh.guest is None) or cluster.launcher == "sagemaker"
    device = devices.choose(setup.settings.get("device"), mesh.local_rank, local_size, has_host)
    if device.type not in ("cpu", "cuda") or transport == {"cpu": "nccl", "cuda": "shm"}[device.type]:
        raise ValueError(
            f"transport={transport!r} cannot carry a model on {device}. Use transport='auto', on a CPU or a "
            "CUDA GPU."
        )
    split = f", tensor_parallel={size}" if (size := setup.settings.get("tensor_parallel", 1)) > 1 else ""
    mesh.step.barrier(name := f"get_strategy({setup.name!r}, device={device.type!r}{split})")
    if device.type == "cuda" and transport != "gloo":
        devices.refuse_shared_gpus(device, mesh.step, can_use_gloo="transport" in setup.accepted)
    mesh.start_default_group(name, devices.backend(device, transport))
    return device


class Replicas(Replicator):
    """Gives every replica the chief's weights, has their gradients summed, and makes batch norm global."""

    takes_dtensors = False

    def __init__(self, setup: Setup, device: torch.device, gradients: AllReduceSync) -> None:
        super().__init__(setup, device)
        self.gradients, self.comm = gradients, setup.mesh.step
        self.stateless = weakref.WeakSet[Optimizer]()  # whose state the replicas will not keep
        self._batch_norm = GlobalBatchNorm(setup.mesh.grad, setup.tracker, setup.patches)
        setup.on_regroup.append(self._batch_norm.regroup)

    def check(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        super().check(model, optimizers, choices)
        if choices.shard_weights and not self.takes_dtensors:
            raise ValueError(
                f"{self.setup.name} cannot shard the weights: each worker needs a whole copy. Leave out "
                "shard_weights, or use a mirrored strategy."
            )

    def add(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        super().add(model, optimizers, choices)
        setup = self.setup
        if setup.mesh.world.is_plural:
            replication.refuse_divergent_modules(model)
        replication.copy_model_from_chief(model, optimizers, choices.describe(model), self.comm)
        self.gradients.registry.add(model)
        if self.device.type == "cuda":
            setup.soundness.guard(model, optimizers, setup.patches)
        if choices.sync_batchnorm and setup.mesh.grad.is_plural:
            self._batch_norm.install(model)
        self.gradients.audit.watch(model, list(self._batch_norm.local_layers(model).values()))
        for optimizer in optimizers:
            if optimizer not in setup.prepared.optimizers and optimizer not in self.stateless:
                replication.copy_optimizer_from_chief(optimizer, self.comm)
            self.gradients.rates.watch(optimizer)
        if choices.comm_hook is not None and self.comm.is_plural:
            self.comm.barrier(f"prepare(comm_hook={choices.comm_hook.name})")
            self.gradients.use_hook(model, choices.comm_hook)

    def adopt(self, optimizer: Optimizer) -> None:
        tables.adopt_optimizer(optimizer)
        self.gradients.rates.watch(optimizer)

    def before_saving(self) -> None:
        self.gradients.audit.compare()

    def full_state(self, held: Any, keeps: bool = True) -> dict[str, Any]:
        state = super().full_state(held, keeps)
        # Without sync_batchnorm each replica keeps statistics of its own. As in DDP, the chief's count.
        is_shared = isinstance(held, nn.Module) and not self.comm.is_alone
        if names := [
            name
            for name in (self._batch_norm.unsynchronised_buffers(held) if is_shared else ())
            if name in state
        ]:
            state = copy.copy(state)
            state.update({name: state[name].to(self.device, copy=True) for name in names})
            self.comm.broadcast_in_place([state[name] for name in names], f"state_dict({len(names)} buffers)")
        return state
