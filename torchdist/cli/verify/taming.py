"""Makes the user's script repeatable, and keeps it off the user's checkpoints, in a process of `verify`."""

import copy
import functools
import inspect
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from torchdist.checkpoint import Checkpointer
from torchdist.data.reader import is_indexed
from torchdist.data.sources import index_list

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


def spare_checkpoints(scratch: Path) -> None:
    """Nothing is restored. What the script saves goes to the scratch folder, and is read back from there."""
    moved: dict[str, Path] = {}
    for name in ("restore", "save"):
        setattr(
            Checkpointer, name, functools.wraps(getattr(Checkpointer, name))(lambda *args, **kwargs: False)
        )

    def redirect(owner: Any, name: str, place: int, writes: bool) -> None:
        plain = getattr(owner, name)
        keyword = list(inspect.signature(plain).parameters)[place]

        @functools.wraps(plain)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(plain).bind(*args, **kwargs)
            if isinstance(target := call.arguments[keyword], str | os.PathLike):
                path = os.path.abspath(target)
                if writes:
                    moved.setdefault(path, scratch / f"{os.getpid()}-{len(moved)}")
                call.arguments[keyword] = moved.get(path, target)
            return plain(*call.args, **call.kwargs)

        setattr(owner, name, redirected)

    redirect(torch, "save", 1, writes=True)
    redirect(torch, "load", 0, writes=False)
    redirect(safetensors.torch, "save_file", 1, writes=True)
    redirect(safetensors.torch, "load_file", 0, writes=False)


class _ShortFirstBatch:
    """A batch sampler whose very first batch is cut short, so that the ranks' slices differ in size."""

    def __init__(self, sampler: Any, ranks: int) -> None:
        self._sampler, self._ranks, self._is_first = sampler, ranks, True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return map(self._shorten, self._sampler)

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
