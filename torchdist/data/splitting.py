"""Notices a sampler or a stream that splits the data by rank itself, as DDP scripts' do."""

import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from torchdist.callsite import warn

_SIZE = re.compile(r"_?(world_?size|num_(replicas|processes|ranks|tasks)|n_?gpus?)")
_RANK = re.compile(r"_?((global_)?rank|process_index)")
_ASKS_FOR_THE_SIZE = {"get_world_size", "WORLD_SIZE", "split_by_node", "pytorch_worker_info"}
_DEPTH, _BREADTH = 3, 32
_FIX = (
    "Remove that split (use shuffle=True) and give the global batch size, or keep it and pass sharded=True."
)


def _parts(holder: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """It, and what it wraps."""
    yield holder
    inner = holder[:_BREADTH] if type(holder) in (list, tuple) else getattr(holder, "__dict__", {}).values()
    for each in list(inner) if depth and not isinstance(holder, type | types.ModuleType) else ():
        if type(each) in (list, tuple) or hasattr(each, "__dict__"):
            yield from _parts(each, depth - 1)


def _holds_its_place(holder: Any, rank: int, size: int) -> bool:
    numbers = [(name, value) for name, value in getattr(holder, "__dict__", {}).items() if type(value) is int]
    return all(
        any(pattern.fullmatch(name) and value == wanted for name, value in numbers)
        for pattern, wanted in ((_RANK, rank), (_SIZE, size))
    )


def _words_of(holder: Any) -> set[str]:
    """The names and texts in its code, which may run only later, in a loader's worker."""
    kinds = [
        kind
        for kind in type(holder).__mro__
        if kind.__module__.partition(".")[0] not in ("torch", "datasets")
    ]
    functions = [holder, *(member for kind in kinds for member in vars(kind).values())]
    codes = [each.__code__ for each in functions if isinstance(each, types.FunctionType)]
    codes += [holder.gi_code] if isinstance(holder, types.GeneratorType) else []
    words = (word for code in codes for word in (code.co_name, *code.co_names, *code.co_consts))
    return {word for word in words if isinstance(word, str)}


def check_unsplit(loader: Any, rank: int, size: int) -> None:
    """Without `sharded=True` only the chief's sampler or stream is read, and other rows are lost."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    samplers = [
        each
        for each in (*samplers, *(getattr(each, "sampler", None) for each in samplers))
        if each is not None
    ]
    for sampler in samplers:
        if isinstance(sampler, DistributedSampler) or (size > 1 and _holds_its_place(sampler, rank, size)):
            name = "DistributedSampler" if isinstance(sampler, DistributedSampler) else type(sampler).__name__
            raise ValueError(
                f"This loader already has a {name}, "
                f"which splits the rows by rank, so its data would be split twice. {_FIX}"
            )
    stream = loader.dataset if isinstance(loader, DataLoader) else loader
    is_stream = isinstance(stream, IterableDataset) or not (
        isinstance(loader, DataLoader) or type(loader) in (list, tuple)
    )
    holders = [*samplers, *(_parts(stream) if is_stream else ())] if size > 1 else []
    # A stream may merely keep the script's arguments.
    uses_rank = any(_RANK.fullmatch(word) for holder in holders for word in _words_of(holder))
    for holder in holders:
        if type(holder).__name__ == "DistributedConfig" and _holds_its_place(holder, rank, size):
            raise ValueError(
                "This stream comes from split_dataset_by_node, so it has only its rank's share of the data, "
                f"and the chief's alone would be read. {_FIX}"
            )
        is_placed = _holds_its_place(holder, rank, size) and (uses_rank or isinstance(holder, Iterable))
        if is_placed or _words_of(holder) & _ASKS_FOR_THE_SIZE:
            warn(
                f"This loader's {getattr(holder, '__name__', type(holder).__name__)} seems to keep only its "
                "rank's share of the data. The chief's share alone is read, so the other rows would never "
                f"be seen. {_FIX}"
            )
            return
