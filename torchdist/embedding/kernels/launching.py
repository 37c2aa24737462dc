"""The kernels of `reference`, as launches of Triton's programs. Each launch serves all the tables."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from torchdist.embedding import hashing
from torchdist.embedding.kernels import programs, reference
from torchdist.embedding.kernels.forms import (
    BAGS,
    FIRST_BAG,
    FIRST_ID,
    IDS,
    MATRIX,
    ORIGIN,
    OUT,
    PLACE,
    Absent,
    Array,
    Bags,
    Index,
    Rule,
    Update,
    one_span,
    starts,
)
from torchdist.embedding.kernels.routing import upload
from torchdist.raw import dtype_name

route, sum_terms = reference.route, reference.sum_terms

_TILE = 1024  # elements of rows in one program
_KEYS = 128  # in one program, so that each has one thread


def _bits(numbers: Any) -> Array:
    return np.array(numbers, np.float64).view(np.int64)


def _types(dtype: torch.dtype) -> dict[str, Any]:
    """What is stored, and what sums and optimizers' states are kept in."""
    return {
        "DTYPE": getattr(tl, dtype_name(dtype)),
        "EXACT": tl.float64 if dtype.itemsize == 8 else tl.float32,
    }


def _tile(width: int) -> dict[str, int]:
    padded = max(1 << (width - 1).bit_length(), 16)
    return {"BLOCK": max(_TILE // padded, 1), "WIDTH": padded}


def launch(program: Any, count: int, *arguments: Any, **constants: Any) -> None:
    """Triton launches on the current device, which need not be the tensors'."""
    device = arguments[0].device
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        program[(count,)](*arguments, **constants)


def _launch_jobs(
    program: Any,
    device: torch.device,
    sizes: Array,
    columns: Sequence[Array],
    *arguments: Any,
    **constants: Any,
) -> None:
    """With as many programs for each job as its size needs."""
    blocks = -(-sizes // constants["BLOCK"])
    if count := int(blocks.sum()):
        jobs = np.stack([starts(blocks), sizes, *columns], 1)
        both = upload(np.concatenate([jobs.ravel(), np.arange(len(jobs)).repeat(blocks)]), device)
        launch(program, count, both, both[jobs.size :], *arguments, **constants)


def pool(
    matrices: Sequence[Tensor],
    bags: Bags,
    spans: Array,
    outs: Sequence[Tensor],
    divisors: Tensor | None = None,
    absent: Absent | None = None,
) -> None:
    device, size = outs[0].device, outs[0].itemsize
    facts = np.array([(each.data_ptr(), each.stride(0), each.shape[1]) for each in matrices], np.int64)
    draws = [each or (0, 0.0) for each in ([None] * len(matrices) if absent is None else absent.draws)]
    seeds, stds = np.array([each[0] for each in draws], np.int64), _bits([each[1] for each in draws])
    matrix, buffers = spans[:, MATRIX], np.array([each.data_ptr() for each in outs], np.int64)
    address, stride, width = facts[matrix].T
    columns = [address - spans[:, ORIGIN] * stride * size, stride, width, spans[:, FIRST_BAG]]
    columns += [buffers[spans[:, OUT]] + spans[:, PLACE] * size, seeds[matrix], stds[matrix]]
    _launch_jobs(
        programs.pool,
        device,
        spans[:, BAGS],
        columns,
        *(bags.ids, bags.lengths, bags.lengths.cumsum(0), bags.scales, divisors),
        *((None, None) if absent is None else (absent.keys, hashing.levels(device))),
        **_types(outs[0].dtype),
        IS_SCALED=bags.scales is not None,
        DIVIDES=divisors is not None,
        DRAWS=absent is not None,
        **_tile(int(facts[:, 2].max())),
    )


def _list_terms(updates: Sequence[Update], first_rows: Array) -> tuple[Tensor, Tensor, Tensor]:
    """For every id of these updates: its row counted through all tables, its vector's address, its scale."""
    weight, ends, facts, all_spans = updates[0].weight, dict[int, Tensor](), [], []
    for each, first_row in zip(updates, first_rows.tolist(), strict=True):
        for (ids, lengths, scales), vectors, spans, _ in each.terms:
            if id(lengths) not in ends:  # the tables of one lookup share them
                ends[id(lengths)] = lengths.cumsum(0)
            held = (ids, lengths, ends[id(lengths)], scales, vectors)
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in held]
            facts += [(*addresses, each.weight.shape[1] * weight.itemsize, first_row, each.padding)] * len(
                spans
            )
            all_spans.append(spans)
    spans, columns = np.concatenate(all_spans), np.array(facts, np.int64).T
    columns[1:3] += 8 * spans[:, FIRST_BAG]
    columns[4] += weight.itemsize * spans[:, PLACE]
    count = int(spans[:, IDS].sum())
    terms = *torch.empty(2, count, dtype=torch.int64, device=weight.device), weight.new_empty(count)
    _launch_jobs(
        programs.list_terms,
        weight.device,
        spans[:, BAGS] * (spans[:, IDS] > 0),
        [*columns, starts(spans[:, IDS]) - spans[:, FIRST_ID]],
        *terms,
        DTYPE=_types(weight.dtype)["DTYPE"],
        BLOCK=_KEYS,
    )
    return terms[0], terms[1], terms[2]


def _update_alike(rule: Rule, updates: Sequence[Update]) -> None:
    weight = updates[0].weight
    first_rows = starts(np.array([len(each.weight) for each in updates], np.int64))
    keys, sources, factors = _list_terms(updates, first_rows)
    if not len(keys):
        return
    facts = [
        (
            each.weight.shape[1],
            *(
                0 if held is None else held.data_ptr()
                for held in (each.weight, *(*each.states, None, None)[:2], each.uses)
            ),
            each.stamp,
        )
        for each in updates
    ]
    tables = upload(
        np.column_stack([first_rows, facts, _bits([each.step for each in updates])]), weight.device
    )
    keys, order = keys.sort(stable=True)
    table_of = torch.searchsorted(tables[:, 0].contiguous(), keys, right=True) - 1
    tile = _tile(max(each[0] for each in facts))
    arguments = tables, table_of, keys, order, sources, factors, len(keys)
    launch(
        programs.update,
        -(-len(keys) // tile["BLOCK"]),
        *arguments,
        RULE=int(rule),
        **_types(weight.dtype),
        **tile,
    )


def update(updates: Sequence[Update]) -> None:
    alike: dict[tuple[Rule, torch.dtype, torch.device], list[Update]] = {}
    for each in updates:
        alike.setdefault((each.rule, each.weight.dtype, each.weight.device), []).append(each)
    for (rule, _, _), group in alike.items():
        _update_alike(rule, group)


def _facts(indexes: Sequence[Index]) -> Array:
    return np.array([(slots.data_ptr(), held.data_ptr(), len(slots)) for slots, held in indexes], np.int64)


def find(indexes: Sequence[Index], keys: Tensor, spans: Array, out: Tensor) -> None:
    columns = [*_facts(indexes)[spans[:, MATRIX]].T, spans[:, FIRST_ID]]
    _launch_jobs(programs.find, keys.device, spans[:, IDS], columns, keys, out, BLOCK=_KEYS)


def insert(indexes: Sequence[Index], firsts: Sequence[int]) -> None:
    sizes = np.array([len(each.keys) for each in indexes]) - firsts
    columns = [*_facts(indexes).T, np.array(firsts)]
    _launch_jobs(programs.insert, indexes[0].keys.device, sizes, columns, BLOCK=_KEYS)


def check(device: torch.device) -> None:
    """Raises unless Triton can compile and launch here, which needs a C compiler and a GPU that it knows."""
    keys = torch.arange(300, device=device)
    index, found = Index(torch.zeros(1024, dtype=torch.int32, device=device), keys), torch.zeros_like(keys)
    insert([index], [0])
    find([index], keys, one_span(len(keys), 0), found)
    if not torch.equal(found, keys):
        raise RuntimeError("a trial gave a wrong result")
