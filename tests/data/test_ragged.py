"""Batches with ragged bags, cut by `distribute`."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, IterableDataset

import torchdist as td
from tests import pool
from torchdist.data import batches, ragged

Pair = collections.namedtuple("Pair", "values offsets")


def bag_of(row):
    """Rows 7 to 13 make a batch with as many values as rows."""
    count = [2, 0, 1, 0, 3, 1, 0][row - 7] if 7 <= row < 14 else random.Random(row).choice([0, 1, 2, 5])
    return [100 * row + number for number in range(count)]


def parts(rows, shift=0):
    bags = [bag_of(row + shift) for row in rows]
    lengths = torch.tensor(list(map(len, bags)))
    values = torch.tensor(list(itertools.chain(*bags)), dtype=torch.int64)
    return (
        values,
        lengths,
        lengths.cumsum(0) - lengths,
        torch.tensor([0, *lengths.cumsum(0)]),
        torch.tensor(list(rows)),
    )


def two_features(rows):
    (values, _, offsets, _, y), (others, _, more, _, _) = parts(rows), parts(rows, 20)
    return {"a": (values, offsets, values / 2), "b": (others, more), "one": (y, torch.arange(len(y)))}, y


def flat_names(rows):
    (values, lengths, *_, y), (others, _, offsets, *_) = parts(rows), parts(rows, 20)
    return {"tags": values, "tags_lengths": lengths, "seen_ids": others, "seen_offsets": offsets, "y": y}


def of(make):
    return lambda rows: make(*parts(rows))


FORMS = {
    "offsets": of(lambda values, lengths, offsets, edges, y: (values, offsets, y)),
    "lengths": of(lambda values, lengths, offsets, edges, y: (y.float(), values, lengths)),
    "the last offset": of(
        lambda values, lengths, offsets, edges, y: ({"tags": (values.int(), edges.int())}, y)
    ),
    "named": of(
        lambda values, lengths, offsets, edges, y: {
            "values": values,
            "Lengths": lengths,
            "weights": values / 2,
            "y": y,
        }
    ),
    "a named tuple": of(lambda values, lengths, offsets, edges, y: [Pair(values, offsets), y]),
    "arrays": of(
        lambda values, lengths, offsets, edges, y: {
            "ids": values.numpy().astype(np.uint64),
            "offsets": offsets.numpy(),
            "y": y,
        }
    ),
    "two features": two_features,
    "flat names": flat_names,
}
BATCHES = [range(7), range(7, 14), range(14, 16)]


class Rows(IterableDataset):
    def __iter__(self):
        return iter(range(16))


def own_rows(rows, rank, ranks):
    """A rank with none gets a stand-in."""
    return np.array_split(rows, ranks)[rank].tolist() or [rows[0]]


@pytest.mark.parametrize("is_stream", [False, True])
def test_each_rank_gets_the_batch_of_its_own_rows(is_stream):
    def work(strategy):
        for name, make in FORMS.items():
            source = DataLoader(Rows(), 7, collate_fn=make) if is_stream else list(map(make, BATCHES))
            for rows, batch in zip(BATCHES, strategy.distribute(source), strict=True):
                expected = make(own_rows(rows, strategy.rank, 3))
                torch.testing.assert_close(batch, expected, msg=f"{name}: {batch} for {expected}")
                strategy.reduce(0.0)

    pool.run(work, replicas=3)


def test_names_tell_even_if_the_first_batch_has_as_many_values_as_rows():
    def work(strategy):
        for make in map(FORMS.get, ["named", "a named tuple", "arrays"]):
            batch = next(iter(strategy.distribute([make(BATCHES[1])])))
            torch.testing.assert_close(batch, make(own_rows(BATCHES[1], strategy.rank, 2)))

    pool.run(work)


def test_columns_that_only_look_like_bags_are_cut_as_they_were():
    def work(strategy):
        numbers, ones = torch.arange(4), torch.ones(4, dtype=torch.int64)
        padded = {"input_ids": torch.arange(12).view(4, 3), "lengths": ones}
        mine = slice(2 * strategy.rank, 2 * strategy.rank + 2)
        found = next(iter(strategy.distribute([{"pair": (numbers, numbers), "text": padded}])))
        expected = {"pair": (numbers[mine],) * 2, "text": {key: each[mine] for key, each in padded.items()}}
        torch.testing.assert_close(found, expected)
        with pytest.raises(ValueError, match=r"cannot be cut .* ragged bags"):
            list(strategy.distribute([(torch.arange(9), torch.tensor([1, 1, 1, 1]), numbers)]))

    pool.run(work)


def test_sharded_streams_are_weighed_by_their_bags():
    def gradient(strategy, batches, **options):
        table = td.ShardedEmbeddingBag.from_pretrained(torch.ones(2000, 1).double(), freeze=False)
        strategy.prepare(table)
        for values, offsets, y in strategy.distribute(batches, **options):
            strategy.backward((table(values, offsets)[:, 0] * y).mean())
        return table.weight.grad

    def work(strategy):
        make = FORMS["offsets"]
        own = [[make(range(5)), make(range(14, 17))], [make(range(5, 7))]][strategy.rank]
        whole = gradient(strategy, [make(range(7)), make(range(14, 17))])
        torch.testing.assert_close(gradient(strategy, own, sharded=True), whole)
        assert whole.any()

    pool.run(work)


def halves(*stream):
    """Of its last batch, with tensors as lists."""
    bags = ragged.Bags()
    *_, marked = (bags.marked(pytree.tree_map_only(str, numbers, each)) for each in stream)
    rows = batches.count_rows(marked, False)
    cut = [batches.cut(marked, *span, False) for span in ((0, rows // 2), (rows // 2, rows))]
    return pytree.tree_map_only(torch.Tensor, lambda each: "".join(map(str, each.tolist())), cut)


def numbers(digits):
    return torch.tensor(list(map(int, digits))).to(torch.uint64)


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        ([{"ids": "5678", "offset": "0123"}], [{"ids": "56", "offset": "01"}, {"ids": "78", "offset": "23"}]),
        (
            [{"ids": "5678", "lengths": "0022"}],
            [{"ids": "56", "lengths": "00"}, {"ids": "78", "lengths": "22"}],
        ),
        (
            [(("5678", "0001"), ("123456", "0134"))],
            [(("56", "00"), ("123", "01")), (("78", "01"), ("456", "01"))],
        ),
        (
            [{"values": "12345", "offsets": "0135"}],
            [{"values": "123", "offsets": "01"}, {"values": "45", "offsets": "02"}],
        ),
        (
            [{"values": "12", "lengths": "20", "at": "67"}, {"values": "123", "lengths": "21", "at": "678"}],
            [{"values": "12", "lengths": "2", "at": "67"}, {"values": "3", "lengths": "1", "at": "8"}],
        ),
    ],
    ids=["a column named offset", "one named lengths", "labels", "an empty last bag", "a field for each id"],
)
def test_batches_that_could_be_misread(stream, expected):
    assert halves(*stream) == expected


def test_cuts_that_fit_as_offsets_and_as_lengths_are_refused():
    with pytest.raises(ValueError, match="offsets or its lengths"):
        halves(("12345", "0122", "0101"))
