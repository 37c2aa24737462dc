"""A growing table as named tensors: what a shard gives, how the shards' are joined, and loading them.

docs/growing-tables.md has the format.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdist.embedding import hashing
from torchdist.embedding.allocation import extended
from torchdist.embedding.growing.admission import naming_if_full
from torchdist.embedding.growing.history import Eviction, History
from torchdist.embedding.growing.rows import KEYS, KeyedRows, by_row
from torchdist.embedding.layout import DISTRIBUTED, Layout
from torchdist.regions import Region, Stored

VERSION = 1
HEADER = "header"  # the version, seed, clock, step, offset and horizon; then each eviction's stamp and total
# Each list of keys, and the tensors that have a row for each of its keys.
GROUPS = {
    KEYS: ("weight", "counts", "updated"),
    "waiting_keys": ("waiting_counts", "waiting_updated"),
    "removed_keys": ("removed_at",),
}
NAMES = (*(name for keys, others in GROUPS.items() for name in (keys, *others)), HEADER)

_CHUNK_BYTES = 8 << 20

Tensors = dict[str, Tensor]


class Changes(NamedTuple):
    """What a copy of a table needs to catch up. Both lists of keys are sorted, and no key is in both."""

    keys: Tensor
    rows: Tensor
    removed: Tensor


def _ints(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def outline(weight: Tensor) -> Tensors:
    """The dtypes and row shapes."""
    return {
        name: weight.detach()[:0]
        if name == "weight"
        else _ints([]).to(torch.int64 if name in (*GROUPS, HEADER) else torch.int32)
        for name in NAMES
    }


def export(keyed: KeyedRows, weight: Tensor, has_header: bool) -> Tensors:
    """All that this shard holds, mostly not copied. Only one shard gives the header."""
    history, held, waiting = keyed.history, keyed.admitted, keyed.waiting
    header = [VERSION, keyed.draw.seed, history.clock, history.step, history.offset, history.horizon]
    header += [number for each in history.evictions for number in each[:2]]
    is_live = waiting.uses[:, 0] > 0
    values = (
        *(held.keys, weight.detach(), *held.uses.unbind(1)),
        *(waiting.keys[is_live], *waiting.uses[is_live].unbind(1)),
        *history.removed_after(-1),
        _ints(header * has_header),
    )
    return dict(zip(NAMES, values, strict=True))


def changes(keyed: KeyedRows, weight: Tensor, since: int, now: int, may_lag: bool) -> Tensors:
    """This shard's part. If it cannot answer for that step, "refused" has the oldest that it could."""
    history, held = keyed.history, keyed.admitted
    stamp = history.serve(since, now, may_lag)
    is_too_old = since + history.offset < history.horizon and not history.is_rewound
    oldest = history.horizon - history.offset if is_too_old else now + 1
    after = history.clock + 1 if stamp is None else stamp
    rows = (held.uses[:, 1] > after).nonzero()[:, 0]
    removed = history.removed_after(after)[0].unique().to(held.keys.device)
    return {
        KEYS: held.keys[rows.to(held.keys.device)],
        "weight": weight.detach()[rows.to(weight.device)],
        "removed_keys": removed[held.find(removed) < 0],
        "refused": _ints([oldest] * (stamp is None)),
    }


def part_of(state: Tensors, part: int, parts: int, groups: Mapping[str, Sequence[str]] = GROUPS) -> Tensors:
    """One of several readers' share. It goes by key, since rows may move between their reads."""
    found = dict(state)
    for keys, others in groups.items() if parts > 1 else ():
        is_mine = hashing.owners(state[keys], parts) == part
        found |= {name: state[name][is_mine] for name in (keys, *others)}
    return found


def joined(shards: Sequence[Tensors], device: torch.device) -> Tensors:
    """The whole table's, sorted by key."""
    whole = {name: torch.cat([each[name].to(device) for each in shards]) for name in shards[0]}
    for keys, others in GROUPS.items():
        if keys in whole:
            whole[keys], order = whole[keys].sort(stable=True)
            whole |= {name: whole[name][order] for name in others if name in whole}
    return whole


def sorted_by_key(state_dict: dict[str, Any]) -> dict[str, Any]:
    """A model's stored state, in which each growing table is the shards' blocks end to end."""
    for prefix in [name.removesuffix(HEADER) for name in state_dict if str(name).endswith(HEADER)]:
        if all(prefix + name in state_dict for name in NAMES):
            table = joined([{name: state_dict[prefix + name] for name in NAMES}], torch.device("cpu"))
            state_dict.update({prefix + name: each for name, each in table.items()})
    return state_dict


# Loading


def completed(given: Mapping[str, Any], keyed: KeyedRows, weight: Tensor) -> dict[str, Any]:
    """With defaults for all but the keys and weight. Raises ValueError if it is not this table's form."""
    found, forms = dict(given), outline(weight)
    for name, value in given.items():
        is_alike = isinstance(value, Tensor | Stored) and len(value.shape) == forms[name].dim()
        if not is_alike or value.shape[1:] != forms[name].shape[1:]:
            shape = ", ".join(map(str, ["n", *forms[name].shape[1:]]))
            raise ValueError(
                f"{name} must be a tensor of shape [{shape}], not {getattr(value, 'shape', value)!s:.60}"
            )
        if name != "weight" and (value.dtype.is_floating_point or value.dtype.is_complex):
            raise ValueError(f"{name} must be integers, not {value.dtype}")
    for keys, others in GROUPS.items():
        count = found.setdefault(keys, forms[keys]).shape[0]
        for name in others:
            first = keyed.min_count if name == "counts" else 0
            if name not in found:
                found[name] = torch.full((count,), first, dtype=torch.int32, device="cpu")
            if found[name].shape[0] != count:
                raise ValueError(f"it has {count} {keys} but {found[name].shape[0]} rows of {name}")
        if (
            keys != "removed_keys"
            and isinstance(held := found[keys], Tensor)
            and len(held.long().unique()) < count
        ):
            raise ValueError(f"a key comes twice in {keys}")
    header = found.get(HEADER, _ints([VERSION, keyed.draw.seed, 0, 0, 0, 0]))
    found[HEADER] = header.read() if isinstance(header, Stored) else header.cpu()
    if len(header := found[HEADER]) and header[0] > VERSION:
        raise ValueError(
            f"it has format {int(header[0])}, newer than this torchdist's {VERSION}. Upgrade torchdist"
        )
    if len(header) < 6 or len(header) % 2:
        raise ValueError("its header is cut short")
    return found


def _read(source: Tensor | Stored, rows: range) -> Tensor:
    region = Region(rows, True)
    return source.read(region) if isinstance(source, Stored) else region.cut(source.detach().to_dense())


def chunks(
    state: Mapping[str, Any], keys: str, others: Sequence[str], layout: Layout, wanted: Sequence[int]
) -> Iterator[tuple[int, Tensors]]:
    """The wanted shards' rows of those tensors, a bounded number at a time. Other shards' are not read."""
    count, width = state[keys].shape[0], max([1, *(state[name].shape[1:].numel() for name in others)])
    step = max(1, _CHUNK_BYTES // (4 * width + 8))
    for start in range(0, count if wanted else 0, step):
        ids = _read(state[keys], range(start, min(start + step, count))).long()
        owners = (
            hashing.owners(ids, layout.shards)
            if layout.target == DISTRIBUTED
            else torch.full_like(ids, layout.target)
        )
        read: Tensors = {}
        for shard in wanted:
            if len(places := (owners == shard).nonzero()[:, 0]):
                read = read or {name: _read(state[name], range(start, start + len(ids))) for name in others}
                yield (
                    shard,
                    {
                        keys: ids[places],
                        **{name: each[places.to(each.device)] for name, each in read.items()},
                    },
                )


def own_rows(entries: dict[str, Any], layout: Layout, shard: int) -> dict[str, Any]:
    """An optimizer's state for a table, with only that shard's rows. Shard -1 has none."""
    names = by_row(entries)
    found = [chunk for _, chunk in chunks(entries, KEYS, names, layout, [shard] * (shard >= 0))]
    found = found or [{name: _read(entries[name], range(0)) for name in (KEYS, *names)}]
    return entries | {name: torch.cat([each[name] for each in found]) for name in found[0]}


def table_chunks(
    state: Mapping[str, Any], layout: Layout, wanted: Sequence[int]
) -> Iterator[tuple[int, Tensors]]:
    for keys, others in GROUPS.items():
        yield from chunks(state, keys, others, layout, wanted)


def begin_load(keyed: KeyedRows, weight: Tensor, header: Tensor, is_checkpoint: bool) -> None:
    """Empty the shard. A copy stays good only if this is a checkpoint that it has not gone past."""
    before, history = keyed.history, History()
    _, seed, history.clock, history.step, history.offset, history.horizon, *log = header.tolist()
    for stamp, total in zip(log[::2], log[1::2], strict=True):
        history.add(Eviction(stamp, total, _ints([])))
    history.served, history.is_loaded = before.served, True
    if before.served is not None and (
        before.is_rewound or not is_checkpoint or before.served > history.clock
    ):
        history.served, history.horizon, history.is_rewound = 0, history.clock, True
    keyed.clear(weight)
    keyed.draw, keyed.history, keyed.is_lost = keyed.draw._replace(seed=seed), history, False


def load_chunk(keyed: KeyedRows, weight: Tensor, chunk: Tensors) -> None:
    """A chunk that comes again, as it may to a server, changes nothing."""
    history = keyed.history
    if "removed_keys" in chunk:
        stamps, order = chunk["removed_at"].cpu().sort(stable=True)
        stamps, sizes = stamps.unique_consecutive(return_counts=True)
        lost = dict(
            zip(stamps.tolist(), chunk["removed_keys"].cpu()[order].split(sizes.tolist()), strict=True)
        )
        for _ in range(len(history.evictions)):
            each = history.evictions.popleft()
            more = lost.pop(each.stamp, each.keys[:0])
            history.evictions.append(
                each._replace(keys=torch.cat([each.keys, more]).unique() if len(more) else each.keys)
            )
        return
    prefix = "" if KEYS in chunk else "waiting_"
    held = keyed.key_set(bool(prefix))
    is_new = (held.find(chunk[prefix + KEYS].to(held.keys.device)) < 0).cpu()
    if not is_new.any():
        return
    chunk = chunk if is_new.all() else {name: each[is_new] for name, each in chunk.items()}
    keys, counts, stamps = (chunk[prefix + name] for name in (KEYS, "counts", "updated"))
    with naming_if_full(keyed):
        rows = weight.detach() if prefix else extended(weight.detach(), chunk["weight"])
        held.extend(keys, torch.stack([counts.clamp(min=1), stamps], 1))
    weight.data = rows
    history.clock = max(history.clock, int(stamps.max()))  # an asynchronous server's may be ahead
    keyed.generation += 1
