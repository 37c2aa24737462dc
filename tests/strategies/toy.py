"""A strategy made by following docs/architecture.md: the chief alone runs the optimizer."""

import torch

from torchdist import cluster
from torchdist.parameters import parameters_of
from torchdist.strategies.base import Strategy
from torchdist.strategies.common.gradients.all_reduce import AllReduceSync
from torchdist.strategies.common.replicas import Replicas, start_replica
from torchdist.strategies.parts import Parts
from torchdist.updater import Updater


class ChiefUpdater(Updater):
    takes_closure = False

    def __init__(self, comm):
        self._comm = comm

    def owns_state(self, optimizer):
        return True

    def apply(self, optimizer, step, overflow):
        if self._comm.rank == 0:
            step()
        vars(optimizer)["_opt_called"] = True  # schedulers look for it
        self._comm.broadcast_in_place(list(parameters_of(optimizer)), "optimizer.step()")

    def full_state(self, optimizer):
        return self._comm.broadcast_value(optimizer.state_dict(), "state_dict(optimizer)")

    state = full_state


class ChiefReplicas(Replicas):
    def add(self, model, optimizers, choices):
        super().add(model, optimizers, choices)
        for optimizer in optimizers:
            if not isinstance(optimizer, torch.optim.LBFGS):  # its closure needs every rank
                self.updaters[optimizer] = ChiefUpdater(self.comm)


class ChiefStrategy(Strategy):
    name = "chief"

    def _build(self, setup):
        setup.connect(cluster.resolve())
        device = start_replica(setup)
        gradients = AllReduceSync(setup, device)
        return Parts(setup, device, gradients, ChiefReplicas(setup, device, gradients))
