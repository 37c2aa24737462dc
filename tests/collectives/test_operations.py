"""The contract of each operation, on every transport, for threads and for processes."""

import functools
import hashlib
import random

import pytest
import torch

import torchdist as td

DTYPES = [
    torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128,
    torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool,
]  # fmt: skip
# Empty; a scalar; inside the announcement; one round of shared memory; by shares; several rounds.
SHAPES = [(0,), (3, 0), (), (1,), (5, 3), (9001,), (301, 251), (2_300_003,)]
REFERENCES = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}


def sample(rank, shape, dtype):
    """Small whole numbers, so that every order of adding them gives the same result."""
    values = torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(rank))
    return (values + 1j * (3 - values) if dtype.is_complex else values).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def check_everything(seat, group, shape, dtype, op="sum"):
    everyone = [sample(rank, shape, dtype) for rank in range(seat.size)]
    mine = everyone[seat.rank].to(seat.device, copy=True)
    if mine.dim() == 2:
        mine = mine.T.contiguous().T
    total = functools.reduce(REFERENCES[op], everyone)
    assert_equal(group.all_reduce(mine, op), total)
    assert_equal(group.all_gather(mine), torch.cat(everyone) if shape else torch.stack(everyone))
    assert_equal(group.broadcast(mine, src=seat.size - 1), everyone[-1])
    if shape:
        assert_equal(group.reduce_scatter(mine, op), total.tensor_split(seat.size)[seat.rank])
        for found, whole in zip(group.all_to_all(mine.tensor_split(seat.size)), everyone, strict=True):
            assert_equal(found, whole.tensor_split(seat.size)[seat.rank])
    assert_equal(mine, everyone[seat.rank])


def test_the_first_examples(members):
    def member(seat):
        group, one = seat.group(), seat.tensor([1.0])
        sent = seat.tensor([1.0, 2.0, 3.0]) * (seat.rank == 0)
        assert group.barrier() is None
        return [
            result.tolist()
            for result in (group.all_reduce(one), group.all_gather(one), group.broadcast(sent))
        ]

    assert members(member) == [[[2.0], [1.0, 1.0], [1.0, 2.0, 3.0]]] * 2


@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_dtype_and_shape(members, size):
    def member(seat):
        group = seat.group()
        for dtype in DTYPES:
            for shape in SHAPES if dtype is torch.float32 else SHAPES[:-1]:
                check_everything(seat, group, shape, dtype)

    members(member, size)


def test_seeded_shapes_and_ops(members):
    def member(seat):
        group, draw = seat.group(), random.Random(1)
        for _ in range(40):
            shape = tuple(int(2 ** draw.uniform(0, 9)) for _ in range(draw.randint(0, 2)))
            dtype = draw.choice([dtype for dtype in DTYPES if not dtype.is_complex])
            check_everything(seat, group, shape, dtype, draw.choice(list(REFERENCES)))

    members(member, 3)


@pytest.mark.parametrize("count", [7, 9001, 1_500_000])
def test_results_are_bit_identical_and_keep_nan(members, count):
    def member(seat):
        group = seat.group()
        everyone = [torch.randn(count, generator=torch.Generator().manual_seed(rank)) for rank in range(3)]
        everyone[1][2] = torch.nan
        mine = everyone[seat.rank].to(seat.device)
        assert_equal(group.all_reduce(mine, "max"), torch.stack(everyone).amax(0))
        mean = group.all_reduce(mine, "mean").cpu()
        torch.testing.assert_close(mean, torch.stack(everyone).mean(0), equal_nan=True)
        return hashlib.sha256(mean.numpy().tobytes()).hexdigest()

    assert len(set(members(member, 3))) == 1


def test_lengths_may_differ(members):
    def member(seat):
        group = seat.group()
        for lengths in ([0, 2, 1], [40_000, 0, 3], [9000, 9001, 9002], [0, 0, 0]):
            parts = [sample(rank, (length, 2), torch.int32) for rank, length in enumerate(lengths)]
            assert_equal(group.all_gather(parts[seat.rank].to(seat.device)), torch.cat(parts))
        received = group.all_to_all([seat.tensor([seat.rank] * to, dtype=torch.int64) for to in range(3)])
        assert [part.tolist() for part in received] == [[sender] * seat.rank for sender in range(3)]
        scalars = group.all_to_all([seat.tensor(10 * seat.rank + to) for to in range(3)])
        assert [part.tolist() for part in scalars] == [10 * sender + seat.rank for sender in range(3)]

    members(member, 3)


def test_views_of_every_kind(members):
    def member(seat):
        group = seat.group()
        numbers = seat.tensor([1 + 2j, 3 - 1j])
        for view in (
            numbers.conj(),
            numbers.conj().imag,
            numbers[:1].expand(4),
            numbers.real[1:],
            numbers.clone().requires_grad_(),
        ):
            plain = view.detach().cpu().resolve_conj().resolve_neg()
            assert_equal(group.all_reduce(view), plain * 2)
            assert_equal(group.all_gather(view), torch.cat([plain, plain]))
        bits = torch.ones(40_000, device=seat.device).to(torch.float8_e4m3fn)
        assert_equal(group.broadcast(bits).float(), torch.ones(40_000))

    members(member)


@pytest.mark.parametrize("count", [4, 200_000])
def test_out_is_written_in_place(members, count):
    def member(seat):
        group = seat.group()
        mine, threes = torch.full((count,), seat.rank + 1.0, device=seat.device), torch.full((count,), 3.0)
        for out in (torch.empty_like(mine), mine.new_empty(count, 2)[:, 0]):
            assert group.all_reduce(mine, out=out) is out
            assert_equal(out, threes)
        assert_equal(group.reduce_scatter(mine, out=mine.new_empty(count // 2)), threes[: count // 2])
        both = mine.new_empty(2 * count)
        group.all_gather(mine, out=both)
        assert (both[0], both[-1]) == (1, 2)
        with pytest.raises(ValueError, match="out= has shape"):
            group.all_gather(mine, out=both[1:])
        outs = [torch.empty_like(mine) for _ in range(2)]
        assert group.all_to_all([mine, mine], out=outs) is outs
        assert (outs[0][0], outs[1][0]) == (1, 2)
        with torch.inference_mode():
            assert_equal(group.all_reduce(mine, out=torch.empty_like(mine), async_op=True).wait(), threes)
        assert_equal(group.all_reduce(mine, out=mine), threes)

    members(member)


@pytest.mark.parametrize("count", [2, 100_000])
def test_a_group_of_one_returns_a_copy(members, count):
    def member(seat):
        group, mine = seat.group(), torch.ones(count, device=seat.device)
        for result in (
            group.all_reduce(mine),
            group.all_gather(mine),
            group.broadcast(mine),
            *group.all_to_all([mine]),
        ):
            assert result.zero_().shape == mine.shape and mine.all()

    members(member, 1)


def test_a_large_result_is_not_reused_while_a_view_of_it_lives():
    group, mine = td.Group("large", 1, 0), torch.ones(5 << 20)
    kept = group.all_reduce(mine)[-3:]
    for _ in range(2):
        assert group.all_reduce(mine * 2)[-1] == 2
    assert kept.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda g: td.Group("k", 0, 0), ValueError, "size must be"),
        (lambda g: td.Group("k", 10**9, 0), ValueError, "size must be"),
        (lambda g: td.Group("k", 2, 2), ValueError, "rank must be"),
        (lambda g: td.Group(1.5, 1, 0), TypeError, "string or an integer"),
        (lambda g: td.Group("k" * 2000, 1, 0), ValueError, "1024 characters"),
        (lambda g: td.Group("k", 1, 0, transport="mpi"), ValueError, "auto, shm, gloo, nccl"),
        (lambda g: td.Group("k", 1, 0, timeout=float("nan")), ValueError, "positive number"),
        (lambda g: g.barrier(timeout=0), ValueError, "positive number"),
        (lambda g: g.barrier(order=1), TypeError, "OrderingToken"),
        (lambda g: g.barrier(colour=1), TypeError, "colour"),
        (lambda g: g.all_reduce([1.0]), TypeError, "must be a tensor"),
        (lambda g: g.all_reduce(torch.ones(2).to_sparse()), TypeError, "dense"),
        (lambda g: g.all_reduce(torch.ones(2, device="meta")), ValueError, "meta"),
        (lambda g: g.all_reduce(torch.ones(2), "xor"), ValueError, "sum, mean, min, max, prod"),
        (lambda g: g.all_reduce(torch.ones(2).long(), "mean"), TypeError, "float"),
        (lambda g: g.all_reduce(torch.ones(2), out=torch.ones(3)), ValueError, "out= must be"),
        (lambda g: g.broadcast(torch.ones(2), src=1), ValueError, "src must be"),
        (lambda g: g.reduce_scatter(torch.tensor(1.0)), ValueError, "scalar"),
        (lambda g: g.all_to_all([]), ValueError, "one tensor for each"),
        (lambda g: td.CancelScope("ignore"), ValueError, "'cancel' or 'abort'"),
    ],
)
def test_bad_arguments_are_refused_and_harm_nothing(call, error, words):
    group = td.Group("arguments", 1, 0)
    with pytest.raises(error, match=words):
        call(group)
    assert group.all_reduce(torch.ones(1)) == 1


def test_a_sum_of_several_chunks_whether_or_not_a_member_gives_out(members):
    def work(seat):
        group, values = seat.group(), torch.arange(3_300_001, dtype=torch.float64, device=seat.device)
        out = torch.empty_like(values) if seat.rank else None
        result = group.all_reduce(values * (seat.rank + 1), "mean", out=out)
        return torch.equal(result, values * 1.5) and (out is None or result is out)

    assert members(work) == [True, True]
