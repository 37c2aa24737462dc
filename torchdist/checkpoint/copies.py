"""Cheap copies of an object's small state, made at every step. Large tensors are only sealed, not copied."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchdist.checkpoint import items
from torchdist.parameters import is_persistent
from torchdist.raw import local
from torchdist.variables import store_of

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_LARGEST_COPIED = 1 << 20  # bytes
_SAMPLED = 8  # elements of each sealed tensor

PutBack = Callable[[], object]  # may be called any number of times
Copier = Callable[[list[Tensor]], PutBack]  # adds the tensors that it leaves uncopied to the list


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_meta or tensor.is_inference())
    )


def _is_small(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and tensor.numel() * tensor.element_size() <= _LARGEST_COPIED


def _copy(value: Any, uncopied: list[Tensor]) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) in _PLAIN else _copy(item, uncopied) for key, item in value.items()}
    if kind is list or kind is tuple:
        is_plain = _PLAIN.issuperset(map(type, value))
        return value[:] if is_plain else kind([_copy(item, uncopied) for item in value])
    if kind in _PLAIN:
        return value
    if isinstance(value, Tensor):
        if _is_small(value):
            return value.detach().clone()
        uncopied.append(value)
        return value
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = _copy(item, uncopied)
        return twin
    return copy.deepcopy(value)


def _sample(tensor: Tensor) -> Tensor:
    """A view of a few bytes from its middle."""
    count = min(_SAMPLED, tensor.numel()) if tensor.is_contiguous() else 1
    start = tensor.storage_offset() + (tensor.numel() - count) // 2 * tensor.is_contiguous()
    return tensor.detach().as_strided((count,), (1,), start).view(torch.uint8)


class Seals:
    """Tell whether tensors have changed. Writes through `.data` leave no mark, so values are sampled too."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._samples: list[list[Tensor]] = []  # by device
        self._given: list[int] = []
        self._ordinary: list[Tensor] = []

    def _read(self, tensors: list[Tensor]) -> tuple[list[int], list[Tensor]]:
        if (given := list(map(id, tensors))) != self._given:
            self._given, self._ordinary = (
                given,
                [each for each in map(local, tensors) if _is_ordinary(each) and each.numel()],
            )
        if (addresses := [each.data_ptr() for each in self._ordinary]) != self._addresses:
            by_device: dict[torch.device, list[Tensor]] = {}
            for tensor in self._ordinary:
                by_device.setdefault(tensor.device, []).append(_sample(tensor))
            self._addresses, self._samples = addresses, list(by_device.values())
        return [each._version for each in self._ordinary], list(map(torch.cat, self._samples))

    def seal(self, tensors: list[Tensor]) -> Callable[[], bool]:
        """Returns whether they are still as they are now."""
        versions, samples = self._read(tensors)

        def is_unbroken() -> bool:
            later_versions, later = self._read(tensors)
            return (
                versions == later_versions
                and len(later) == len(samples)
                and all(map(torch.equal, samples, later))
            )

        return is_unbroken


def _of_object(held: Any) -> Copier:
    def take(uncopied: list[Tensor]) -> PutBack:
        state = _copy(
            held.state_dict(keep_vars=True) if isinstance(held, nn.Module) else held.state_dict(), uncopied
        )
        return lambda: held.load_state_dict(_copy(state, []))

    return take


def _of_dict(held: Any) -> Copier:
    def take(uncopied: list[Tensor]) -> PutBack:
        state = _copy(dict(held), uncopied)

        def put_back() -> None:
            held.clear()
            for key, value in _copy(state, []).items():
                held[key] = value

        return put_back

    return take


def _of_variable(held: Any) -> Copier:
    def take(uncopied: list[Tensor]) -> PutBack:
        value = store_of(held).read()
        return lambda: store_of(held).restore(value)

    return take


def _of_optimizer(held: Any) -> Copier:
    """Its options. The rest of its state changes only in an update."""

    def take(uncopied: list[Tensor]) -> PutBack:
        groups = [(group, group.copy()) for group in held.param_groups]
        rates = [(rate, rate.clone()) for group, _ in groups if isinstance(rate := group.get("lr"), Tensor)]

        def put_back() -> None:
            del held.param_groups[len(groups) :]
            for group, options in groups:
                group.clear()
                group.update(options)
            for rate, value in rates:
                rate.detach().copy_(value)

        return put_back

    return take


def _of_module(held: nn.Module) -> Copier:
    """Its buffers, in one kernel for each dtype. `state_dict` would cost more than a small model's step."""
    parameters: list[Tensor] = list(held.parameters())
    known = {id(each) for each in (*parameters, *held.buffers())}
    if not all(id(each) in known for each in held.state_dict(keep_vars=True).values()):
        return _of_object(held)
    places = [
        (module._buffers, name)
        for module in held.modules()
        for name in module._buffers
        if is_persistent(module, name)
    ]

    def take(uncopied: list[Tensor]) -> PutBack:
        uncopied += parameters
        buffers, alike = [owner[name] for owner, name in places], dict[Any, list[Tensor]]()
        for each in buffers:
            if each is not None and each.layout == torch.strided and _is_small(each):
                alike.setdefault((each.dtype, each.device), []).append(each)
            elif each is not None:
                uncopied.append(each)
        copies = [
            (group, [each.shape for each in group], torch.cat([each.detach().reshape(-1) for each in group]))
            for group in alike.values()
        ]

        def put_back() -> None:
            for (owner, name), buffer in zip(places, buffers, strict=True):
                owner[name] = buffer
            for group, shapes, flat in copies:
                for buffer, shape, value in zip(
                    group, shapes, flat.split([each.numel() for each in shapes]), strict=True
                ):
                    with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                        (buffer if buffer.shape == shape else buffer.resize_(shape)).copy_(value.view(shape))

        return put_back

    return take


_BY_CLASS: dict[type[items.Item], Callable[[Any], Copier]] = {
    items.Item: _of_object,
    items.DictItem: _of_dict,
    items.VariableItem: _of_variable,
    items.OptimizerItem: _of_optimizer,
    items.ModelItem: _of_module,
}


def copiers_for(held: list[items.Item]) -> list[Copier]:
    """Loaders and generators are the deputy's."""
    return [_BY_CLASS[type(item)](item.held) for item in held if type(item) in _BY_CLASS]
