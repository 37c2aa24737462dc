"""Random generators: saving and restoring them, and making replicas draw different numbers."""

import ctypes
import pickle
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CHECK_BITS = 24
_MT19937_BYTES = 4 * 625  # its words, and its place among them


def generators_of(holders: Iterable[object]) -> list[Any]:
    """The generators among these objects' attributes, in an order that a rerun repeats."""
    found = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return list({id(value): value for value in found if isinstance(value, _KINDS)}.values())


def state_of(generator: Any) -> Any:
    """As arrays, which are cheap to send from a loader's worker."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return [version, np.array(words, dtype=np.uint32), gauss]


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state.copy()))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))


def glimpse(generator: Any) -> Any:
    """A value that differs once the generator has been drawn from. It is far cheaper than `state_of`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random and type(bits := np.random.get_bit_generator()) is np.random.MT19937:
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    return pickle.dumps(state_of(generator))


def usable(generators: Sequence[Any]) -> list[Any]:
    """The global ones, and those of these that have a state."""
    own = [each for each in generators if not isinstance(each, random.SystemRandom)]
    return [torch.default_generator, np.random, random, *own]


def of_device(device: torch.device | None) -> dict[str, Any]:
    """The state of an accelerator's generator, by the device's type. The host does not wait for it."""
    if device is None or device.type == "cpu":
        return {}
    value = getattr(torch, device.type).get_rng_state(device)
    return {device.type: value.numpy() if isinstance(value, torch.Tensor) else value}


def capture(own: Sequence[Any] = (), device: torch.device | None = None) -> dict[str, Any]:
    """The state of torch's, NumPy's and Python's generators, of the device's, and of these others."""
    return {"host": [state_of(generator) for generator in usable(own)], **of_device(device)}


def restore(state: dict[str, Any], own: Sequence[Any] = (), device: torch.device | None = None) -> None:
    for generator, saved in zip(usable(own), state["host"], strict=False):
        set_state(generator, saved)
    if device is not None and (value := state.get(device.type)) is not None:
        value = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        getattr(torch, device.type).set_rng_state(value, device)


def mix(*numbers: int) -> int:
    """A 63-bit seed that depends on all of them."""
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0] >> 1)


class RankSeeds:
    """Gives each rank but the chief a random stream of its own. Call it at each batch and backward.

    A seed of ours ends in a checksum of itself and the rank, so a restored generator is recognised.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._ours: int | None = None
        self._terms: tuple[int, ...] = ()

    def regroup(self, rank: int, term: int) -> None:
        """Every rank has just been given the chief's generators, which may not have moved since last time."""
        self._rank, self._ours, self._terms = rank, None, (term,)

    def _signed(self, number: int) -> int:
        body = number >> _CHECK_BITS
        return body << _CHECK_BITS | mix(body, self._rank) % (1 << _CHECK_BITS)

    def __call__(self) -> None:
        if self._rank == 0 or (seed := torch.initial_seed()) == self._ours:
            return
        if seed != self._signed(seed):
            # Each new seed is drawn from the stream that it replaces, so seeded runs stay repeatable.
            seed = self._signed(mix(int(torch.randint(1 << 62, (), device="cpu")), self._rank, *self._terms))
            torch.manual_seed(seed)
            np.random.seed(mix(int(np.random.randint(1 << 31)), self._rank, *self._terms) % (1 << 32))
            random.seed(mix(random.getrandbits(62), self._rank, *self._terms))
        self._ours = seed
