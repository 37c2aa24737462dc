"""What a joiner finds in the checkpoints' directory, and how it checks that it belongs in the job."""

import contextlib
import json
import secrets
from typing import Any

from torchdist.checkpoint import items
from torchdist.checkpoint.storage import Storage
from torchdist.collectives.membership.views import Member, View
from torchdist.data import agreement
from torchdist.data.feed import Feed
from torchdist.data.reader import is_indexed
from torchdist.errors import ReplicaMismatchError
from torchdist.parameters import parameters_of
from torchdist.raw import dtype_name
from torchdist.sharding import global_shape, is_partial, state_dicts_hold

_MEMBERS = ".members"  # addresses only. It holds no secret


def announce(storage: Storage, view: View) -> None:
    storage.note(_MEMBERS, json.dumps(view))


def withdraw(storage: Storage) -> None:
    with contextlib.suppress(OSError):
        storage.remove(_MEMBERS)


def members_at(storage: Storage) -> tuple[Member, ...] | None:
    """None if no job is announced there, or the file is being rewritten."""
    try:
        return View.parse(json.loads(storage.read(_MEMBERS))).members
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def check_writable(storage: Storage) -> None:
    """Now, since a save that fails on one rank fails the job."""
    storage.note(name := f".joining-{secrets.token_hex(8)}", "?")
    storage.remove(name)


def _outline(item: items.Item) -> dict[str, str]:
    found = {item.name: type(item.held).__name__}
    if isinstance(item, items.ModelItem):
        with state_dicts_hold("own"):
            found[f"{item.name}'s entries"] = " ".join(item.held.state_dict(keep_vars=True))
        for name, each in item.held.named_parameters():
            spread = ", sharded" * is_partial(each)
            found[f"{item.name}.{name}"] = f"{dtype_name(each.dtype)}{list(global_shape(each))}{spread}"
    elif isinstance(item, items.OptimizerItem):
        found[f"{item.name}'s first parameter"] = str(global_shape(next(parameters_of(item.held))))
    return found


def describe(held: list[items.Item], feeds: list[Feed], facts: dict[str, str]) -> dict[str, Any]:
    """All that must be the same in a joiner."""
    facts = {**facts, "the number of loaders": str(len(feeds))}
    for item in held:
        facts |= _outline(item)
    for number, feed in enumerate(feeds):
        sizes = getattr(feed.loader, "batch_size", None), agreement.length_of(feed.loader)
        facts[f"loader {number}'s batch size and length"] = str(sizes)
    return {
        "facts": facts,
        "data": [agreement.summarise(feed.loader, is_indexed(feed.loader)) for feed in feeds],
    }


def check_belongs(own: dict[str, Any], jobs: dict[str, Any]) -> None:
    """Raises `ReplicaMismatchError`. The job never hears of it."""
    advice = "Start it with the same script, arguments and data. The job goes on."
    mine, theirs = own["facts"], jobs["facts"]
    differing = [each for each in {**theirs, **mine} if mine.get(each) != theirs.get(each)]
    if what := min(differing, key=lambda each: each.endswith("entries"), default=None):
        raise ReplicaMismatchError(
            f"This process cannot join: {what} is {mine.get(what, 'missing'):.200} here but "
            f"{theirs.get(what, 'missing'):.200} in the job. {advice}"
        )
    for number, pair in enumerate(zip(jobs["data"], own["data"], strict=True)):
        if not agreement.is_same(*pair):
            raise ReplicaMismatchError(
                f"This process cannot join: loader {number}'s dataset has other rows than the job's. {advice}"
            )
