"""Keeps what a GPU has not finished, or has got wrong, from being taken for a result.

The host runs ahead of a GPU, so it learns late of a transfer that failed, or of a value that fails a check.
Training looks at what has arrived, and never waits. Saving and closing wait for all of it.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist import gpu
from torchdist.callsite import user_line
from torchdist.collectives.standing import Loss
from torchdist.collectives.team import Team
from torchdist.eager import eager
from torchdist.errors import from_record, to_record


class _Hook:
    """A module's hook that its deep copies and pickles do not inherit."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        self._function(*args)

    def __reduce__(self) -> Any:
        return getattr, ("", "format")  # a built-in that takes any arguments, and does nothing


class Soundness:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._checks: deque[tuple[torch.cuda.Event, Tensor, Callable[[Tensor], None], str]] = deque()
        # For each module and optimizer, the losses from before it last got its values.
        self._harmless: weakref.WeakKeyDictionary[Any, list[Loss]] = weakref.WeakKeyDictionary()

    def check(self, value: Tensor, check: Callable[[Tensor], None]) -> None:
        """Call `check`, which may raise, with the value on the host: at once, or when the GPU has it."""
        if not value.is_cuda:
            check(value.detach().cpu())
        elif not gpu.is_capturing():
            copy = value.detach().to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream(value.device).record_event()
            self._checks.append((copied, copy, check, user_line()))

    @eager
    def _run_checks(self, waits: bool) -> None:
        while self._checks and not gpu.is_capturing() and (waits or self._checks[0][0].query()):
            copied, value, check, where = self._checks.popleft()
            if not copied.query():
                copied.synchronize()
            try:
                check(value)
            except Exception as error:
                error.args = (f"{error} The GPU found this after the call at {where} had returned.",)
                raise

    @eager
    def _raise_losses(self, objects: Iterable[Any]) -> None:
        """One that the user has yet to hear of, or that has spoilt any of these."""
        if not (losses := self._team.losses):
            return
        self._checks.clear()  # their values are undefined too
        parts = [
            part for each in objects for part in (each.modules() if isinstance(each, nn.Module) else [each])
        ]
        known = [
            self._harmless.get(part, losses) for part in parts if isinstance(part, nn.Module | Optimizer)
        ]
        for loss in losses:
            if not loss.reported or any(loss not in harmless for harmless in known):
                loss.reported = True
                message = (
                    f"A transfer between GPUs did not complete, so the weights and the optimizers' state are "
                    f"undefined. Restore them from a checkpoint. The cause: {loss.error}"
                )
                raise from_record({**to_record(loss.error), "message": message})

    def poll(self, *objects: Any) -> None:
        """Raise what is known so far."""
        if self._checks or self._team.losses:
            self._raise_losses(objects)
            self._run_checks(waits=False)

    def confirm(self, *objects: Any) -> None:
        """Wait for the GPU, and raise unless its work so far is sound, and these objects' values are."""
        self._team.await_gpu()
        self._raise_losses(objects)
        self._run_checks(waits=True)

    def guard(self, model: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        """Have their own `state_dict` confirm, since that is how most loops save."""
        for module in model.modules():
            holds_values = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if holds_values and module not in self._harmless:
                self._note_loaded(module)
                nn.Module.register_state_dict_pre_hook(module, _Hook(self._before_reading))
                nn.Module.register_load_state_dict_pre_hook(module, _Hook(self._note_loaded))
        for optimizer in optimizers:
            if optimizer not in self._harmless:
                self._note_loaded(optimizer)
                optimizer.register_state_dict_pre_hook(self.confirm)
                optimizer.register_load_state_dict_post_hook(self._note_loaded)

    def _before_reading(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if not (keep_vars or torch.compiler.is_compiling()):  # those look at the tensors, not their values
            self.confirm(module)

    def _note_loaded(self, loaded: Any, *_: object) -> None:
        self._harmless[loaded] = list(self._team.losses)
