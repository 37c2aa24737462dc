"""Answers a checkpointer's questions from a strategy's parts."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchdist.checkpoint.training import Training
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control import line
from torchdist.strategies.parts import Parts
from torchdist.strategies.setup import Setup, is_failure
from torchdist.strategies.step import Step
from torchdist.updater import Updater
from torchdist.variables import Variable, store_of


class StrategyTraining(Training):
    """The run under a strategy."""

    def __init__(self, setup: Setup, parts: Parts, step: Step, global_step: Variable) -> None:
        super().__init__(
            setup.mesh.step, parts.device, setup.timeout, setup.mesh.world.rank - setup.mesh.step.rank
        )
        self._setup = setup
        self._replicator = parts.replicator
        self._step = step
        self._global_step = global_step
        self.replica_size = setup.mesh.replica_size
        self.keeps_steps = parts.replicator.keeps_steps and self.replica_size == 1
        self.elasticity, self.writes = setup.elasticity, self.writes and setup.mesh.guest is None
        setup.before_leaving.insert(0, self._finish)
        setup.on_regroup.append(lambda _: setattr(self, "writes", True))

    def _finish(self, error: BaseException | None) -> None:
        # From the last, and one that raises keeps no other from running.
        with contextlib.ExitStack() as stack:
            while self.before_closing:
                stack.callback(self.before_closing.pop(0))
        if not is_failure(error):
            self.confirm([])

    def updater(self, optimizer: Optimizer) -> Updater:
        return self._replicator.updater(optimizer)

    def models(self) -> list[nn.Module]:
        return self._setup.prepared.models()

    def updates(self) -> tuple[int, bool]:
        return self._step.calls, self._step.awaits_update

    def neighbours(self) -> Communicator | None:
        mesh, rank = self._setup.mesh, self.comm.rank
        if not line.is_large(self.comm.size):
            return None
        ranks = [each for each, host in enumerate(mesh.step_hosts) if host == mesh.step_hosts[rank]]
        return mesh.among(ranks).comm if 1 < len(ranks) < self.comm.size else None

    def undo_point(self) -> Callable[[], bool]:
        comm = self._setup.mesh.step
        forget = comm.undo_point()

        def is_sound() -> bool:
            comm.await_gpu()
            forget()
            return not comm.losses

        return is_sound

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"global_step": int(self._global_step.read())}
        if (scaler := self._step.scaler) is not None:
            state["loss_scale"] = {"scale": float(scaler.scale), "good_steps": int(scaler.good_steps)}
        return state

    def load(self, state: dict[str, Any]) -> None:
        store_of(self._global_step).restore(torch.tensor(state.get("global_step", 0), device="cpu"))
        self._step.restore_scale(state.get("loss_scale", {}))

    def before_saving(self) -> None:
        self._replicator.before_saving()

    def confirm(self, objects: list[Any]) -> None:
        self._setup.soundness.confirm(*objects)

    def restoring(self) -> contextlib.AbstractContextManager[None]:
        return self._replicator.restoring()
