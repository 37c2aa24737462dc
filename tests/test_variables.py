import copy
import threading

import pytest
import torch

import torchdist as td
from tests import pool
from torchdist import utils


@pytest.mark.parametrize(("aggregation", "combined"), [("sum", 6), ("mean", 2), ("only_first", 1)])
def test_replicas_amounts_are_combined(aggregation, combined):
    def work(strategy):
        mine = strategy.rank + 1
        v = td.Variable(10.0 * mine, aggregation=aggregation)
        assert (v.device, v.placement) == (strategy.device, "local") and not isinstance(v, torch.Tensor)
        seen = [
            v.read(),
            v.assign_add(mine),
            v.assign_sub(2 * mine),
            v.assign(mine),
            strategy.update(v, torch.mul, 7),
        ]
        v.read().zero_()
        with strategy.scope():
            seen += [v.assign_add(1), strategy.run(v.assign_add, mine)]
        return [float(value) for value in seen]

    assert pool.run(work, replicas=3) == [[10, 10 + combined, 10 - combined, 1, 7, 8, 8 + combined]] * 3


@pytest.mark.parametrize(("aggregation", "combined"), [("sum", 6), ("mean", 2), ("only_first", 1)])
def test_replica_local_variables_combine_on_read(aggregation, combined):
    def work(strategy):
        v = td.Variable(0.0, aggregation=aggregation, synchronization="on_read")
        for count in range(strategy.rank + 1):  # as often as each likes, since nothing is sent
            assert v.assign_add(1) == count + 1
        seen = [v.read()]
        with strategy.scope():
            v.assign_add(10)
            seen.append(v.read())
            v.assign(5)
        return [float(value) for value in (*seen, v.read())]

    assert pool.run(work, replicas=3) == [[combined, combined + 10, 5]] * 3


def test_variables_updated_in_another_order_are_a_mismatch():
    def work(strategy):
        pair = [td.Variable(0, name="hits"), td.Variable(0, name="misses")]
        with pytest.raises(td.CollectiveMismatchError, match=r"'misses'.*'hits'"):
            pair[strategy.rank].assign_add(1)
        with strategy.colocate_vars_with(pair[0]):
            return utils.is_distributed_variable(td.Variable([1, 2]))

    assert pool.run(work) == [True, True]


def test_global_step_counts_updates():
    strategy, model = td.get_strategy(device="cpu"), torch.nn.Linear(1, 1)
    _, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    optimizer.step()
    assert strategy.global_step.read() == 1
    strategy.global_step.assign(10)
    optimizer.step()
    assert strategy.global_step.read() == 11


def test_updates_from_threads_are_atomic():
    v = td.Variable(0)
    threads = [threading.Thread(target=lambda: [v.assign_add(1) for _ in range(300)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert v.read() == 1200


def test_python_floats_keep_their_precision():
    assert td.Variable(torch.zeros((), dtype=torch.float64)).assign_add(0.1).item() == 0.1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: td.Variable(0, aggregation="max"), ValueError, "sum, mean, only_first"),
        (lambda: td.Variable(0, synchronization="never"), ValueError, "on_write, on_read"),
        (lambda: td.Variable(0, aggregation="mean"), ValueError, "Start from a float"),
        (lambda: td.Variable("ten"), TypeError, "holds numbers"),
        (lambda: td.Variable(0).assign_add(0.5), TypeError, "Start it from a float"),
        (lambda: td.Variable([0, 0]).assign([1, 2, 3]), ValueError, r"shape \[2\]"),
        (lambda: td.get_strategy().update(torch.ones(1), abs), TypeError, "td.Variable"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_utils_tell_a_library_where_it_is():
    def where(answer):
        return td.in_cross_replica_context(), answer

    assert utils.call_replica_local_fn(where, 1) == (False, 1)
    with td.get_strategy() as strategy:
        assert utils.global_batch_size_supported(strategy) and not utils.global_batch_size_supported(object())
        assert not utils.is_distributed_variable(td.Variable(0)) and not utils.is_distributed_variable(
            torch.ones(1)
        )
        with strategy.scope(), utils.maybe_preemption_handler_scope(torch.nn.Linear(1, 1)):
            assert where(2) == (True, 2) and utils.call_replica_local_fn(where, answer=3) == (False, 3)
        assert not td.in_cross_replica_context()


def test_a_copy_belongs_to_no_strategy():
    def work(strategy):
        v = td.Variable(1)
        return int(copy.deepcopy(v).assign_add(strategy.rank)), int(v.read())

    assert pool.run(work) == [(1, 1), (2, 1)]
