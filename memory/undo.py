"""Takes a step back to its start: generators, modules' buffers and gradients. What it cannot, it notices."""

import contextlib
import functools
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchdist.memory import graphs, moving, patches
from torchdist.memory.census import all_objects
from torchdist.memory.operations import RetryingOperations, generator_states
from torchdist.memory.patches import Change

_COPIED_BYTES = 1 << 20  # a larger buffer is usually a constant, and is only watched

_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # that hold parameters or buffers themselves
_steps: dict[int, "Undo"] = {}  # by thread


def current() -> "Undo | None":
    if (
        (undo := _steps.get(threading.get_ident())) is None
        and _steps
        and torch._C._current_graph_task_id() != -1
    ):
        # This is autograd's own thread.
        return next((each for each in list(_steps.values()) if each.has_gradients), None)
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


def _install() -> None:
    """Hooks on `forward` would break torch.compile's graphs, so modules are noted when they are made."""

    def note(module: nn.Module, *_: object) -> None:
        with contextlib.suppress(TypeError):  # it cannot be hashed
            _modules.add(module)

    def noting_copies(set_state: Callable[..., None], module: nn.Module, state: Any) -> None:
        set_state(module, state)
        note(module)

    def keeping_gradients(backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and (undo := current()):
            listed = tensors if isinstance(tensors, Sequence) else [tensors]
            roots = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in listed]
            undo.keep_gradients(graphs.leaves(graphs.walk(roots)))
        backward(tensors, *args, **kwargs)

    def unscaling(unscale: Callable[..., None], scaler: Any, optimizer: Any) -> None:
        if scaler.is_enabled():  # it allows one call between updates, and has no public way to forget one
            on_undo(lambda: scaler._per_optimizer_states.pop(id(optimizer), None))
        unscale(scaler, optimizer)

    for held in all_objects():
        if issubclass(type(held), nn.Module) and (
            vars(held).get("_parameters") or vars(held).get("_buffers")
        ):
            note(held)
    patches.hook(Change.NEW_MODULES, nn.modules.module.register_module_buffer_registration_hook(note))
    patches.hook(Change.NEW_MODULES, nn.modules.module.register_module_parameter_registration_hook(note))
    patches.wrap(Change.NEW_MODULES, nn.Module, "__setstate__", noting_copies)
    patches.wrap(Change.BACKWARD, torch.autograd, "backward", keeping_gradients)
    patches.wrap(Change.UNSCALE, torch.amp.GradScaler, "unscale_", unscaling)
    patches.hook(Change.UPDATES, register_optimizer_step_pre_hook(_before_update))
    patches.hook(Change.UPDATES, register_optimizer_step_post_hook(_after_update))


def uninstall() -> None:
    """Leave torch as it was found, unless a step is under way. The next one changes it again."""
    if not _steps:
        patches.remove()


def _before_update(*_: object) -> None:
    if not torch.compiler.is_compiling() and (undo := current()):
        undo.begin_update()


def _after_update(*_: object) -> None:
    if not torch.compiler.is_compiling() and (undo := current()):
        undo.end_update()


def _version(tensor: Tensor) -> int:
    if nn.parameter.is_lazy(tensor):
        return -1
    return 0 if tensor.is_inference() else tensor._version


def _write(tensor: Tensor, values: Tensor) -> None:
    tensor.data.copy_(values)  # wherever its memory is by now


def _drop_gradient(leaf: "weakref.ref[Tensor]") -> None:
    if (tensor := leaf()) is not None:
        tensor.grad = None


def _local(gradient: Tensor) -> Tensor:
    """This rank's part of a DTensor."""
    found: Tensor = getattr(gradient, "_local_tensor", gradient)
    return found


def _copy(tensor: Tensor, on_host: bool) -> Tensor:
    if on_host and tensor.layout == torch.strided and tensor.numel():
        return moving.host_bytes(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return tensor.detach().clone()


class Undo:
    """Records one attempt at a step, so that it can be taken back."""

    def __init__(self, trained: Callable[[], Iterable[Tensor]], copies: bool, on_host: bool) -> None:
        """Any backward pass may change the gradients of the `trained`. Without `copies` it only watches."""
        self._trained, self._copies, self._on_host = trained, copies, on_host
        self.restorers: list[Callable[[], Any]] = []
        self.obstacle: str | None = None
        self.has_gradients = self.holds_device_memory = False
        # Held weakly, since the step or a recovery may need to free them.
        self._watched: list[tuple[weakref.ref[Tensor], int, str]] = []
        self._kept: dict[int, weakref.ref[Tensor]] = {}
        self._found: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor], int]] = []  # parameters' gradients
        self._edited: list[Tensor] = []  # copies of gradients that the step had already changed
        self._in_place = True
        self._updates: list[RetryingOperations | None] = []
        self._modes = 0

    @contextlib.contextmanager
    def recording(self, inputs: Any) -> Iterator[None]:
        if not patches.is_made(Change.BACKWARD):
            _install()
        _steps[threading.get_ident()], self._modes = self, torch._C._len_torch_dispatch_stack()
        try:
            self._keep_generators()
            self._keep_arguments(inputs)
            with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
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

    def _watch(self, tensor: Tensor, what: str) -> None:
        self._watched.append((weakref.ref(tensor), _version(tensor), what))

    def _keep_arguments(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._watch(value, "an argument")
        elif isinstance(value, Iterator):
            self.obstacle = "it was given an iterator. Fetch batches outside the step"
        elif isinstance(value, MutableMapping):
            items = dict(value)
            self.restorers += [functools.partial(value.update, items), value.clear]
            self._keep_arguments(tuple(items.values()))
        elif isinstance(value, list | tuple):
            if isinstance(value, list):
                self.restorers.append(functools.partial(value.__setitem__, slice(None), list(value)))
            for item in value:
                self._keep_arguments(item)

    def _keep_module(self, module: nn.Module) -> None:
        for parameter in module._parameters.values():
            if parameter is not None:
                self._watch(parameter, "a parameter")
                if not parameter.is_leaf:
                    continue
                if (gradient := parameter.grad) is None:
                    self.restorers.append(functools.partial(_drop_gradient, weakref.ref(parameter)))
                else:
                    self._found.append((weakref.ref(parameter), weakref.ref(gradient), _version(gradient)))
        for name, buffer in module._buffers.items():
            # The step may assign a new tensor to the buffer.
            self.restorers.append(functools.partial(module._buffers.__setitem__, name, buffer))
            if buffer is None:
                continue
            is_plain = type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_inference()
            if (
                self._copies
                and module.training
                and is_plain
                and buffer.nbytes <= _COPIED_BYTES
                and 0 not in buffer.stride()
            ):
                self.restorers.append(functools.partial(_write, buffer, buffer.clone()))
            else:
                self._watch(buffer, f"a buffer of {type(module).__name__}")

    def _is_kept(self, leaf: Tensor) -> bool:
        return id(leaf) in self._kept and self._kept[id(leaf)]() is leaf

    def keep_gradients(self, leaves: Iterable[Tensor]) -> None:
        if not self._copies:
            self.obstacle = self.obstacle or "a backward pass had begun"
            return
        trained, self.has_gradients = () if self.has_gradients else self._trained(), True
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            new = {id(leaf): leaf for leaf in (*trained, *leaves) if not self._is_kept(leaf)}
            edited = {id(leaf) for leaf, _ in self._changed_gradients()} if new else set()
            for leaf in new.values():
                self.restorers.append(self._gradient_restorer(leaf, id(leaf) in edited))
                self._kept[id(leaf)] = weakref.ref(leaf)
                self._watch(leaf, "a parameter")

    def _gradient_restorer(self, leaf: Tensor, is_edited: bool) -> Callable[[], None]:
        gradient, kind = leaf.grad, type(leaf.grad)
        if gradient is None:
            return functools.partial(_drop_gradient, weakref.ref(leaf))
        rewind = getattr(gradient, "undo_point", lambda: None)()  # if it has no values of its own to copy
        saved = None if rewind else _copy(_local(gradient), self._on_host)
        self._edited += [saved] if is_edited and saved is not None else []
        self.holds_device_memory |= saved is not None and not self._on_host

        def restore() -> None:
            if saved is None:
                rewind()  # type: ignore[misc]
            elif self._in_place:
                _local(gradient).copy_(saved)
            else:
                _local(gradient).data = saved.to(gradient.device)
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

    def _changed_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """The parameters, with their gradients, that the step has changed before any copy was kept."""
        pairs = ((reference(), found(), version) for reference, found, version in self._found)
        return [
            (leaf, now)
            for leaf, found, version in pairs
            if leaf is not None and not self._is_kept(leaf) and (now := leaf.grad) is not None
            if (now is not found or _version(now) != version) and not hasattr(now, "undo_point")
        ]

    def _has_handwritten_gradient(self) -> bool:
        """Zeroing one does no harm, since that may happen twice."""
        with torch._C.DisableTorchFunctionSubclass():
            changed = [*self._edited, *(now for _, now in self._changed_gradients())]
            return any(bool(_local(each).cpu().to_dense().any()) for each in changed)

    def why_not(self) -> str | None:
        if self.obstacle is not None:
            return self.obstacle
        for reference, version, what in self._watched:
            if (tensor := reference()) is not None and _version(tensor) != version:
                return (
                    "a lazy module had been initialised"
                    if version < 0
                    else f"{what} had been changed in place"
                )
        return "a gradient had been changed by hand" if self._has_handwritten_gradient() else None

    def rewind(self, in_place: bool) -> None:
        """Gradients get new memory if a transfer that was given up may still write to the old."""
        self._in_place = in_place
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            while self.restorers:
                self.restorers.pop()()
