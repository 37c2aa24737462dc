"""The loop sees each global batch whole, and XLA cuts the work and sums the gradients."""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist import cluster as clusters
from torchdist import context, randomness
from torchdist.cluster import Cluster
from torchdist.cluster.variables import Variables, host_of
from torchdist.collectives.relayed import Alone
from torchdist.eager import eager
from torchdist.patches import Change
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import models, replication
from torchdist.strategies.common.gradients.sync import GradientSync
from torchdist.strategies.common.replicator import Choices, Replicator
from torchdist.strategies.common.sharded_updater import check_shardable
from torchdist.strategies.parts import Parts
from torchdist.strategies.setup import Setup
from torchdist.strategies.tpu import data, detection, placing, updates
from torchdist.strategies.tpu.norms import RunningStatistics
from torchdist.strategies.tpu.recompiling import Recompilations
from torchdist.strategies.tpu.runtime import Runtime
from torchdist.strategies.tpu.tables import XlaStore
from torchdist.variables import VariableHome


def _hold_in_place(model: nn.Module, _: object) -> None:
    """After `load_state_dict`. Pickled models name this function."""
    if (replicator := context.find(XlaReplicator)) is not None:
        for parameter in model.parameters():
            if parameter.device.type == "xla":
                placing.hold_in_place(parameter, replicator.runtime)


class XlaGradients(GradientSync):
    """XLA sums the devices' gradients inside the program."""

    def collecting(self, loss: Tensor, options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
        # Autograd has no thread for XLA if a backward pass on the CPU came first.
        return torch.autograd.set_multithreading_enabled(False)


class XlaVariables(VariableHome):
    """Each process counts as one replica, and a pod's combine their amounts on the host."""

    has_replica_context = False

    def combine(self, amount: Tensor, aggregation: str, label: str, is_update: bool) -> Tensor:
        if self.comm.size == 1:
            return amount
        return super().combine(amount.cpu(), aggregation, label, is_update).to(self.device)


class XlaReplicator(Replicator):
    """Puts models on all the devices. Batch norm is then global whatever `sync_batchnorm` says."""

    precisions, takes_comm_hooks, takes_dtensors = ("bf16",), False, False

    def __init__(self, setup: Setup, runtime: Runtime, recompilations: Recompilations) -> None:
        super().__init__(setup, runtime.device)
        self.runtime, self._recompilations = runtime, recompilations
        self._statistics = RunningStatistics(runtime, setup.patches)
        self._seeded_from: int | None = None
        # For each module, the runtime's count of launches when it was last evaluated.
        self._evaluated: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

    def add(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        comm, patches, is_new = self.setup.mesh.step, self.setup.patches, model not in self.setup.prepared
        for optimizer in optimizers:
            updates.check(optimizer)
            if choices.shard_update:
                check_shardable(optimizer)
        if comm.size > 1 and is_new:
            if any(parameter.device.type == "xla" for parameter in model.parameters()):
                raise ValueError(
                    "On a pod, prepare gives every host the chief's weights. Leave them on the CPU until "
                    "then."
                )
            replication.copy_model_from_chief(model, optimizers, "prepare", comm)
        for optimizer in (each for each in optimizers if each not in self.updaters):
            replication.copy_optimizer_from_chief(optimizer, comm)
        if choices.shard_weights:  # XLA chooses when to gather them, so there are no units
            placing.shard_weights(model, self.runtime.devices)
        placing.move(model, self.runtime, patches)
        for optimizer in optimizers:
            if not isinstance(updater := self.updaters.get(optimizer), updates.XlaUpdater):
                updater = updates.XlaUpdater(optimizer, self.runtime, self._recompilations, patches)
            updater.cuts_everything |= choices.shard_update
            self.updaters[optimizer] = updater
            if optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())  # puts it beside its parameters
        self._statistics.install(model)
        if is_new:
            patches.hook(
                Change.XLA_PLACEMENT, model, model.register_load_state_dict_post_hook(_hold_in_place)
            )
            for module in models.entry_points(model):
                patches.wrap_forward(Change.XLA_LAUNCHES, module, self._around_forward)
        # XLA's generator ignores torch.manual_seed, and must be the same on every host.
        if (seed := comm.broadcast_value(torch.initial_seed(), "prepare()'s seed")) != self._seeded_from:
            self._seeded_from = seed
            self.runtime.seed(randomness.mix(seed))

    def _around_forward(
        self, forward: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not (torch.is_grad_enabled() and module.training):
            self._note_evaluation(module)
        return forward(module, *args, **kwargs)

    @eager
    def _note_evaluation(self, module: nn.Module) -> None:
        """A loop with neither steps nor our loader would trace one graph without end."""
        if self._evaluated.get(module) == self.runtime.launches:
            self.runtime.launch()
        self._evaluated[module] = self.runtime.launches

    def full_state(self, held: Any, keeps: bool = True) -> dict[str, Any]:
        self.runtime.launch()
        state: dict[str, Any] = placing.to_host(held.state_dict())
        return state

    def before_saving(self) -> None:
        self.runtime.launch()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        yield
        self.runtime.launch()


def _describe_pod(cluster: Cluster, runtime: Runtime) -> Cluster:
    if cluster.launcher == "none" and runtime.hosts > 1:  # a TPU VM that sets no variables
        variables = Variables(os.environ, "Set MASTER_PORT to a free port.")
        (rank, host), port = runtime.pod(), variables.port("tpu")
        # That is torch_xla's answer where each slice is one host.
        if host == "localhost" and (coordinator := variables.text("MEGASCALE_COORDINATOR_ADDRESS")):
            rank = variables.integer("MEGASCALE_SLICE_ID", 0, runtime.hosts - 1) or 0
            host = host_of(coordinator)
        cluster = dataclasses.replace(
            cluster, launcher="tpu", rank=rank, world_size=runtime.hosts, host=host, port=port
        )
    if cluster.world_size != runtime.hosts:
        raise ValueError(
            f"The launcher started {cluster.world_size} processes, but XLA has joined {runtime.hosts}, "
            "so gradients would not be summed. Start one process on each host of the TPU, with python: "
            "it drives all of that host's devices."
        )
    return cluster


class TPUStrategy(Strategy):
    """Trains on a TPU through torch_xla. Each host's one process drives all its devices. See docs/tpu.md.

    Raises ImportError without torch_xla, and ValueError if neither `tpu` nor the environment names a TPU.
    """

    name = "tpu"
    _options = ("timeout", "defrag", "audit", "tpu")

    def _build(self, setup: Setup) -> Parts:
        cluster = clusters.resolve()
        runtime = Runtime(detection.require_address(setup.settings.get("tpu")), setup.patches)
        mesh = setup.connect(_describe_pod(cluster, runtime))
        setup.after_leaving.append(runtime.wait)
        by_host = mesh.world.gather_values(runtime.own_devices(), "get_strategy('tpu')")
        runtime.arrange([device for own in by_host for device in own])
        if setup.cluster.launcher != "none":
            mesh.start_default_group("get_strategy()", "gloo")
        mesh.batch = mesh.grad = Alone()  # as the loop sees it
        setup.tracker.is_quiet, recompilations = True, Recompilations(runtime)
        return Parts(
            setup,
            runtime.device,
            XlaGradients(),
            XlaReplicator(setup, runtime, recompilations),
            distributor=data.XlaDistributor(setup, runtime, recompilations),
            tables=XlaStore(runtime),
            variables=XlaVariables(mesh.step, runtime.device, setup.tracker.note_combining),
            spmd_devices=runtime.devices,
        )
