"""What samplers and streams remember from one batch or pass to the next, for checkpoints."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import xxhash

from torchdist import values
from torchdist.callsite import warn
from torchdist.collectives import codec

_OWN = "state_dict()"  # no attribute has this name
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


def _links(stream: Any) -> Iterator[Any]:
    """The chain behind a stream of Hugging Face's `datasets`."""
    while stream is not None:
        yield stream
        stream = getattr(stream, "_ex_iterable", None) or getattr(stream, "ex_iterable", None)


def stream_state(stream: Any) -> Any:
    """None if it is safer to read the pass again."""
    if any("BufferShuffled" in type(link).__name__ for link in itertools.islice(_links(stream), 100)):
        return None  # its state leaves out the rows that wait in its buffer
    state = stream.state_dict()
    return None if _digest(state) is None else copy.deepcopy(state)


def forget_loaded_state(stream: Any) -> None:
    """`datasets` would start every later pass from it too."""
    if getattr(stream, "_starting_state_dict", None) is not None:
        stream._starting_state_dict = None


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

    def capture(self) -> list[dict[str, Any]]:
        """What has changed since the loader was distributed. The rest is the script's own to set."""
        return [
            {
                name: copy.deepcopy(value)
                for name, value in self._read(each).items()
                if _digest(value) not in (None, first.get(name))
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
