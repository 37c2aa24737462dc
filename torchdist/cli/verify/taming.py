"""Makes the user's script repeatable, in a process of `verify`."""

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from torchdist import randomness
from torchdist.data.reader import is_indexed
from torchdist.data.sampling import index_list

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_RATES = ("dropout", "drop_prob", "drop_path_rate", "layerdrop", "attention_dropout")


def seed() -> None:
    for each in (torch.manual_seed, np.random.seed, random.seed):
        each(0)
    torch.backends.cudnn.allow_tf32 = False  # its rounding depends on the batch's size


def turn_dropout_off() -> None:
    attend: Any = F.scaled_dot_product_attention

    def attend_to_all(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            return attend(*args[:4], 0.0, *args[5:], **kwargs)
        return attend(*args, **kwargs | {"dropout_p": 0.0})

    vars(F).update(
        dict.fromkeys(_DROPOUTS, lambda input, *args, **kwargs: input),
        scaled_dot_product_attention=attend_to_all,
    )


def turn_own_dropout_off(model: nn.Module) -> None:
    """Of layers that draw for themselves: recurrent ones, stochastic depth and layer drop."""
    for module in model.modules():
        for name in (*_RATES, *["p"] * ("StochasticDepth" in type(module).__name__)):
            if type(vars(module).get(name)) is float:
                setattr(module, name, 0.0)


class _ShortFirstBatch:
    """A batch sampler whose very first batch is cut short, so that the ranks' slices differ in size."""

    def __init__(self, sampler: Any, ranks: int) -> None:
        self._sampler, self._ranks, self._is_first, self._calls = sampler, ranks, True, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        batches = self._seeded(iter, self._sampler)
        drawn = (self._seeded(next, batches, None) for _ in itertools.count())
        return map(self._shorten, itertools.takewhile(lambda each: each is not None, drawn))

    def _seeded(self, call: Callable[..., Any], *args: Any) -> Any:
        """So that the order of the rows does not depend on how many numbers the steps have drawn."""
        state, self._calls = randomness.capture(), self._calls + 1
        for each in (torch.default_generator.manual_seed, np.random.seed, random.seed):
            each(self._calls)
        try:
            return call(*args)
        finally:
            randomness.restore(state)

    def _shorten(self, indices: Any) -> Any:
        is_first, self._is_first = self._is_first, False
        sizes = (size for size in (2 * self._ranks + 1, self._ranks + 1) if size <= len(indices))
        return index_list(indices)[: next(sizes, len(indices))] if is_first else indices


def with_short_first_batch(loader: Any, ranks: int) -> Any:
    if not is_indexed(loader):
        return loader
    twin = copy.copy(loader)
    vars(twin)["batch_sampler"] = _ShortFirstBatch(loader.batch_sampler, ranks)
    return twin
