"""What a table that grows does for `state_dict`, `load_state_dict` and `changes`, whichever store has it."""

import functools
from typing import Any

from torch import Tensor

from torchdist.arguments import is_integer
from torchdist.embedding.growing import state
from torchdist.embedding.growing.rows import KEYS
from torchdist.embedding.shards import Shard
from torchdist.sharding import Keyed, Placed, state_dict_extent


def whole(shard: Shard, weight: Tensor) -> state.Tensors:
    return state.joined(shard.store.key_store().read(shard, weight), weight.device)


def entries(shard: Shard, weight: Tensor) -> dict[str, Any]:
    """The whole table's; or for a checkpoint, what stands for this rank's part."""
    if state_dict_extent() != "own":
        return whole(shard, weight)
    fetch = functools.cache(lambda: shard.store.key_store().own_part(shard, weight))

    def blocks(name: str) -> list[Tensor]:
        return [each[name] for each in fetch()]

    return {
        name: Placed(form, Keyed(functools.partial(blocks, name)))
        for name, form in state.outline(weight).items()
    }


def load(
    shard: Shard,
    weight: Tensor,
    state_dict: dict[str, Any],
    prefix: str,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Reports faults in those lists, as `nn.Module` does. Nothing changes unless the state is sound."""
    given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
    unexpected += [prefix + name for name in given if name not in state.NAMES]
    given = {name: given[name] for name in state.NAMES if name in given}
    is_rows_alone = given.keys() == {KEYS, "weight"}  # as a serving copy has them
    missing += [prefix + name for name in state.NAMES if name not in given and not is_rows_alone]
    if not given.keys() >= {KEYS, "weight"}:
        return
    try:
        found = state.completed(given, shard.keys, weight)
    except ValueError as error:
        errors.append(f"{prefix[:-1] or 'The table'} cannot take this state: {error}.")
        return
    shard.store.key_store().load(shard, weight, found, state_dict_extent() == "own")
    shard.loads, shard.keys.total = shard.loads + 1, found[KEYS].shape[0]


def changes(shard: Shard, weight: Tensor, since: Any) -> state.Changes:
    since = since.item() if isinstance(since, Tensor) and since.numel() == 1 else since
    if not is_integer(since):
        raise TypeError(f"since must be a global_step, which is a whole number, not {since!r:.60}.")
    if not 0 <= int(since) <= (now := shard.store.step_now(shard.keys)):
        raise ValueError(
            f"changes(since={since}) must name a step from 0 to the present one, {now}. If the run has gone "
            "back to a checkpoint, start the copy again from changes(since=0)."
        )
    found = state.joined(shard.store.key_store().read(shard, weight, int(since)), weight.device)
    if len(found["refused"]):
        oldest = int(found["refused"].max())
        why = (
            "it has been loaded since, or restored to an earlier step"
            if oldest > now
            else f"its log of removals goes back only to step {oldest}"
        )
        raise ValueError(
            f"{shard.keys.name} cannot give its changes since step {since}: {why}. Start the copy again from "
            "changes(since=0), which gives the whole table."
        )
    return state.Changes(found[KEYS], found["weight"], found["removed_keys"])
