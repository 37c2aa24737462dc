"""What samplers and streams remember from one batch or pass to the next, for checkpoints."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import xxhash
from torch.torch_version import TorchVersion
from torch.utils.data import IterableDataset

from torchdist import values
from torchdist.callsite import warn
from torchdist.collectives import codec

_OWN = "state_dict()"  # no attribute has this name
_BREADTH = 256  # a longer list holds rows, not streams
_DATA = ("data_source", "dataset", "sampler")


def has_methods(holder: Any) -> bool:
    return all(callable(getattr(holder, name, None)) for name in ("state_dict", "load_state_dict"))


def _digest(value: Any) -> int | None:
    """None for what a checkpoint cannot hold."""
    try:
        values.Encoder().encode(value, "")
        return xxhash.xxh3_64_intdigest(codec.encode(value))
    except TypeError:
        return None


def _is_of_datasets(link: Any) -> bool:
    return type(link).__module__ == "datasets.iterable_dataset"


def _links(stream: Any) -> list[Any]:
    """It, and the streams that it wraps or interleaves."""
    links = [stream]
    for link in links:
        for value in getattr(link, "__dict__", {}).values():
            for each in value[:_BREADTH] if type(value) in (list, tuple) else [value]:
                if isinstance(each, IterableDataset) or _is_of_datasets(each):
                    links += [] if any(each is known for known in links) else [each]
    return links


def _state_loses_rows(link: Any) -> bool:
    """The state of some links of Hugging Face's `datasets` leaves out the rows that wait in them."""
    name = type(link).__name__
    if name in ("MappedExamplesIterable", "FilteredExamplesIterable"):
        return TorchVersion(sys.modules["datasets"].__version__) < "5.2"
    return name == "BufferShuffledExamplesIterable"


def stream_state(stream: Any, between_passes: bool) -> Any:
    """None if it is safer to read the pass from its start."""
    links = _links(stream)
    # Those of `datasets` carry nothing from one pass to the next.
    if any(_state_loses_rows(each) or (between_passes and _is_of_datasets(each)) for each in links):
        return None
    state = stream.state_dict()
    return None if _digest(state) is None else copy.deepcopy(state)


def forget_loaded_state(stream: Any) -> None:
    """`datasets` would start every later pass from it too."""
    for link in _links(stream):
        if getattr(link, "_starting_state_dict", None) is not None:
            link._starting_state_dict = None


class Origin:
    """A loader's samplers and stream as a new process would find them, since a bookmark has only changes."""

    def __init__(self, samplers: "SamplerStates", stream: Any) -> None:
        self._samplers, self._first = samplers, samplers.capture(everything=True)
        self._stream, self._state = stream, None if stream is None else stream_state(stream, True)

    def go_back(self) -> None:
        self._samplers.restore(self._first)
        if self._state is not None:
            self._stream.load_state_dict(copy.deepcopy(self._state))


class SamplerStates:
    """A sampler may count its epochs, or shuffle its own list in place. This keeps whatever it changes."""

    def __init__(self, samplers: list[Any]) -> None:
        distinct = {id(each): each for each in samplers if hasattr(each, "__dict__")}.values()
        self._samplers = [each for each in distinct if not type(each).__module__.startswith("torch.")]
        self._first = [
            {name: _digest(value) for name, value in self._read(each).items()} for each in self._samplers
        ]

    def _read(self, sampler: Any) -> dict[str, Any]:
        if has_methods(sampler) and _digest(state := sampler.state_dict()) is not None:
            return {_OWN: state}
        return {name: value for name, value in vars(sampler).items() if name not in _DATA}

    def capture(self, everything: bool = False) -> list[dict[str, Any]]:
        """What has changed since the loader was distributed. The rest is the script's own to set."""
        return [
            {
                name: copy.deepcopy(value)
                for name, value in self._read(each).items()
                if _digest(value) not in (None, None if everything else first.get(name))
            }
            for each, first in zip(self._samplers, self._first, strict=True)
        ]

    def restore(self, states: list[dict[str, Any]]) -> None:
        for sampler, state in zip(self._samplers, copy.deepcopy(states), strict=False):
            if _OWN in state and has_methods(sampler):
                sampler.load_state_dict(state.pop(_OWN))
            vars(sampler).update(state)
            if not has_methods(sampler) and any(
                isinstance(each, Iterator) for each in vars(sampler).values()
            ):
                warn(
                    f"The sampler {type(sampler).__name__} keeps an iterator from one pass to the next, "
                    "which a checkpoint cannot hold, so the resumed run may repeat or miss rows. Give the "
                    "sampler state_dict and load_state_dict."
                )
