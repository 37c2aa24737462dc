"""Takes a step back to its start: generators, modules' buffers and gradients. What it cannot, it notices."""

import contextlib
import functools
import gc
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchdist.memory import moving
from torchdist.memory.operations import RetryingOperations, generator_states

_COPIED_BYTES = 1 << 20  # a larger buffer is usually a constant, and is only watched

_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # that hold parameters or buffers themselves
_steps: dict[int, "Undo"] = {}  # by thread


def current() -> "Undo | None":
    if (
        (undo := _steps.get(threading.get_ident())) is None
        and _steps
        and torch._C._current_graph_task_id() != -1
    ):
        return next(
            (each for each in list(_steps.values()) if each.has_gradients), None
        )  # autograd's own thread
    return undo


def on_undo(restore: Callable[[], Any]) -> None:
    """If a step is under way and is undone, call this. The last one given is called first."""
    if undo := current():
        undo.restorers.append(restore)


def forbid(why: str) -> None:
    """The step that is under way, if any, has done what cannot be undone."""
    if undo := current():
        undo.obstacle = undo.obstacle or why


def keep_gradients() -> None:
    """Before the strategy changes any."""
    if undo := current():
        undo.keep_gradients(())


def _leaves(roots: Any) -> Iterator[Tensor]:
    listed = roots if isinstance(roots, Sequence) else [roots]
    nodes = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in listed]
    seen = set(nodes)
    for node in nodes:
        if (leaf := getattr(node, "variable", None)) is not None:
            yield leaf
        for child, _ in () if node is None else node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)


@functools.cache
def _install() -> None:
    """Hooks on `forward` would break torch.compile's graphs, so modules are noted when they are made."""

    def note(module: nn.Module, *_: object) -> None:
        with contextlib.suppress(TypeError):  # it cannot be hashed
            _modules.add(module)

    for held in gc.get_objects():
        if issubclass(type(held), nn.Module) and (
            vars(held).get("_parameters") or vars(held).get("_buffers")
        ):
            note(held)
    nn.modules.module.register_module_buffer_registration_hook(note)
    nn.modules.module.register_module_parameter_registration_hook(note)
    set_state, backward = nn.Module.__setstate__, torch.autograd.backward

    @functools.wraps(set_state)
    def noting_copies(module: nn.Module, state: Any) -> None:
        set_state(module, state)
        note(module)

    @functools.wraps(backward)
    def keeping_gradients(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and (undo := current()):
            undo.keep_gradients(_leaves(tensors))
        backward(tensors, *args, **kwargs)

    nn.Module.__setstate__, torch.autograd.backward = noting_copies, keeping_gradients  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(_before_update)
    register_optimizer_step_post_hook(_after_update)


def _before_update(*_: object) -> None:
    if not torch.compiler.is_compiling() and (undo := current()):
        undo.begin_update()


def _after_update(*_: object) -> None:
    if not torch.compiler.is_compiling() and (undo := current()):
        undo.end_update()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _copy(tensor: Tensor, on_host: bool) -> Tensor:
    if on_host and tensor.layout == torch.strided and tensor.numel():
        return moving.host_bytes(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return tensor.detach().clone()


class Undo:
    def __init__(self, trained: Callable[[], Iterable[Tensor]], copies: bool, on_host: bool) -> None:
        """Any backward pass may change the gradients of the `trained`. Without `copies` it only watches."""
        self._trained, self._copies, self._on_host = trained, copies, on_host
        self.restorers: list[Callable[[], Any]] = []
        self.obstacle: str | None = None
        self.has_gradients = self.holds_device_memory = False
        self._watched: list[tuple[Tensor, int, str]] = []
        self._kept: set[int] = set()
        self._updates: list[RetryingOperations | None] = []
        self._modes = 0

    @contextlib.contextmanager
    def recording(self, inputs: Iterable[Any]) -> Iterator[None]:
        _install()
        _steps[threading.get_ident()], self._modes = self, torch._C._len_torch_dispatch_stack()
        try:
            self._keep_generators()
            self._watched += [
                (each, _version(each), "an argument") for each in inputs if isinstance(each, Tensor)
            ]
            with torch.no_grad():
                for module in list(_modules):
                    self._keep_module(module)
            yield
        finally:
            while self._updates:
                self.end_update()
            del _steps[threading.get_ident()]

    def _keep_generators(self) -> None:
        self.restorers += [
            generator_states(),
            functools.partial(np.random.set_state, np.random.get_state()),
            functools.partial(random.setstate, random.getstate()),
        ]
        if xla := sys.modules.get("torch_xla.core.xla_model"):
            self.restorers.append(functools.partial(xla.set_rng_state, xla.get_rng_state()))

    def _keep_module(self, module: nn.Module) -> None:
        self._watched += [
            (each, each._version, "a parameter")
            for each in module._parameters.values()
            if type(each) is nn.Parameter and not each.is_inference()
        ]
        if buffers := module._buffers:
            self.restorers.append(functools.partial(buffers.update, dict(buffers)))  # it may assign new ones
            for buffer in (each for each in buffers.values() if type(each) is Tensor):
                is_copied = (
                    self._copies
                    and module.training
                    and buffer.layout == torch.strided
                    and not buffer.is_inference()
                )
                if is_copied and buffer.nbytes <= _COPIED_BYTES and 0 not in buffer.stride():
                    self.restorers.append(functools.partial(buffer.data.copy_, buffer.clone()))
                else:
                    self._watched.append((buffer, _version(buffer), f"a buffer of {type(module).__name__}"))

    def keep_gradients(self, leaves: Iterable[Tensor]) -> None:
        if not self._copies:
            self.obstacle = self.obstacle or "a backward pass had begun"
            return
        trained, self.has_gradients = () if self.has_gradients else self._trained(), True
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            for leaf in (*trained, *leaves):
                if id(leaf) not in self._kept:
                    self.restorers.append(self._gradient_restorer(leaf))
                    self._kept.add(id(leaf))
                    self._watched.append((leaf, _version(leaf), "a parameter"))

    def _gradient_restorer(self, leaf: Tensor) -> Callable[[], None]:
        gradient, kind = leaf.grad, type(leaf.grad)
        if gradient is None:
            return functools.partial(setattr, leaf, "grad", None)
        if hasattr(gradient, "_undo_point"):  # it has no values of its own to copy
            rewind = gradient._undo_point()
        else:
            rewind = functools.partial(gradient.copy_, _copy(gradient, self._on_host))
            self.holds_device_memory |= not self._on_host

        def restore() -> None:
            rewind()
            gradient.__class__, leaf.grad = kind, gradient  # type: ignore[assignment]

        return restore

    def begin_update(self) -> None:
        """An update cannot be taken back, so its operations are repeated one by one instead."""
        self.obstacle = self.obstacle or "the optimizer had begun its update"
        is_clear = self._copies and torch._C._len_torch_dispatch_stack() == self._modes
        self._updates.append(RetryingOperations().__enter__() if is_clear else None)

    def end_update(self) -> None:
        if self._updates and (mode := self._updates.pop()) is not None:
            mode.__exit__(None, None, None)

    def why_not(self) -> str | None:
        changed = next((what for tensor, version, what in self._watched if _version(tensor) != version), None)
        return self.obstacle or (changed and f"{changed} had been changed in place")

    def rewind(self) -> None:
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            while self.restorers:
                self.restorers.pop()()
