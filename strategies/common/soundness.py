"""Keeps what a GPU has not finished, or has got wrong, from being taken for a result.

The host runs ahead of a GPU, so it learns late of a transfer that failed, or of a value that fails a check.
Training looks at what has arrived, and never waits. Saving and closing wait for all of it.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist.callsite import user_line
from torchdist.collectives.failures import Loss
from torchdist.collectives.peers import PeerCommunicator
from torchdist.eager import eager
from torchdist.errors import from_record, to_record
from torchdist.memory.allocator import is_capturing
from torchdist.parameters import is_persistent, takes_hooks
from torchdist.patches import Change, Patches


class _Hook:
    """A module's hook that its deep copies and pickles do not inherit."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        self._function(*args)

    def __reduce__(self) -> Any:
        return getattr, ("", "format")  # a built-in that takes any arguments, and does nothing


class _Check(NamedTuple):
    """A value on its way from the GPU, and the function that will judge it."""

    copied: torch.cuda.Event
    value: Tensor
    judge: Callable[[Tensor], None]
    spoils: bool
    where: str


def _explain(fault: Loss | Exception) -> Exception:
    advice = "so the weights and the optimizers' state cannot be trusted. Restore them from a checkpoint."
    if isinstance(fault, Exception):
        return RuntimeError(f"An earlier step failed a check, {advice} The cause: {fault}")
    message = f"A transfer between GPUs did not complete, {advice} The cause: {fault.error}"
    return from_record({**to_record(fault.error), "message": message})


class Soundness:
    """One strategy's record of a GPU's faults, and of the checks that it has yet to answer."""

    def __init__(self, comm: PeerCommunicator) -> None:
        self._comm = comm
        self._checks: deque[_Check] = deque()
        self._failed_checks: list[Exception] = []  # those whose step may have changed the weights
        # For each prepared module and optimizer, the faults from before it last got its values.
        self._harmless: weakref.WeakKeyDictionary[Any, list[Loss | Exception]] = weakref.WeakKeyDictionary()

    @property
    def _faults(self) -> list[Loss | Exception]:
        return [*self._comm.losses, *self._failed_checks]

    def check(self, value: Tensor, judge: Callable[[Tensor], None], spoils: bool) -> None:
        """Call `judge`, which may raise, once this value of the GPU's has reached the host."""
        if not is_capturing():
            copy = value.to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream(value.device).record_event()
            self._checks.append(_Check(copied, copy, judge, spoils, user_line()))

    @eager
    def _run_checks(self, waits: bool) -> None:
        while self._checks and not is_capturing():
            if not self._checks[0].copied.query():
                if not waits:
                    return
                self._checks[0].copied.synchronize()
            self._raise_faults(())  # the value may be an aborted transfer's
            check = self._checks.popleft()
            try:
                check.judge(check.value)
            except Exception as error:
                error.args = (f"{error} The GPU found this after the call at {check.where} had returned.",)
                if check.spoils:
                    self._failed_checks.append(RuntimeError(*error.args))
                    self._checks.clear()
                raise

    def _prepared_parts(self, held: Any) -> list[Any]:
        """Any other module, such as a moving average, may have been computed from all of them."""
        if not isinstance(held, nn.Module | Optimizer):
            return []
        parts = held.modules() if isinstance(held, nn.Module) else [held]
        return [part for part in parts if part in self._harmless] or list(self._harmless)

    @eager
    def _raise_faults(self, objects: Iterable[Any]) -> None:
        """One that the user has yet to hear of, or that has spoilt any of these."""
        for fault in self._faults:
            if isinstance(fault, Loss) and not fault.reported:
                fault.reported = True
            elif all(
                fault in self._harmless[part] for held in objects for part in self._prepared_parts(held)
            ):
                continue
            self._checks.clear()
            raise _explain(fault)

    def poll(self, *objects: Any) -> None:
        """Raise what is known so far."""
        if self._checks or self._failed_checks or self._comm.losses:
            self._raise_faults(objects)
            self._run_checks(waits=False)

    def confirm(self, *objects: Any) -> None:
        """Wait for the GPU, and raise unless its work so far is sound, and these objects' values are."""
        self._comm.await_gpu()
        self._raise_faults(objects)
        self._run_checks(waits=True)

    def guard(self, model: nn.Module, optimizers: Iterable[Optimizer], patches: Patches) -> None:
        """Have their own `state_dict` confirm, since that is how most loops save."""
        for module in model.modules():
            holds_values = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if holds_values and module not in self._harmless:
                self._note_loaded(module)
                reading = nn.Module.register_state_dict_pre_hook(module, _Hook(self._before_reading))
                # The public method refuses scripted modules.
                loading = nn.Module._register_load_state_dict_pre_hook(
                    module, _Hook(self._before_loading), True
                )
                patches.hook(Change.SOUND_STATE, module, reading, loading)
        for optimizer in optimizers:
            if optimizer not in self._harmless and takes_hooks(optimizer):
                self._note_loaded(optimizer)
                reading = optimizer.register_state_dict_pre_hook(self.confirm)
                loading = optimizer.register_load_state_dict_post_hook(self._note_loaded)
                patches.hook(Change.SOUND_STATE, optimizer, reading, loading)

    def forget_faults(self) -> None:
        """Every value is about to be put back, from where no fault has reached."""
        self._checks.clear()
        self._comm.losses.clear()

    def in_doubt(self) -> list[Any]:
        """The modules and optimizers that must stay guarded after the strategy has closed."""
        return list(self._harmless) if self._checks or self._faults else []

    def _before_reading(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if not (keep_vars or torch.compiler.is_compiling()):  # those look at the tensors, not their values
            self.confirm(module)

    def _before_loading(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        """A partial load, as of an adapter, mends only the modules that it covers."""
        trained = [name for name, each in module.named_parameters(recurse=False) if each.requires_grad]
        buffers = [name for name, _ in module.named_buffers(recurse=False) if is_persistent(module, name)]
        if all(prefix + name in state for name in (*trained, *buffers)):
            self._note_loaded(module)

    def _note_loaded(self, loaded: nn.Module | Optimizer) -> None:
        self._harmless[loaded] = self._faults
