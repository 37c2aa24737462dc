"""Loops that use the real `datasets`, torchdata, torchmetrics, schedule-free and Prodigy."""

import importlib.util
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td
from tests import pool

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("datasets") is None, reason="only the core environment has these libraries"
)


def table():
    import datasets

    return datasets.Dataset.from_dict({"row": list(range(40))})


def stateful(*args, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **options)


def interleaved(stream):
    import datasets

    return datasets.interleave_datasets([stream.shuffle(seed=0, buffer_size=7), stream])


# Each makes a loader from a stream, and says whether that can go on without reading its pass again.
LOADERS = {
    "a stream": (lambda stream: DataLoader(stream, 8), True),
    "filtered": (lambda stream: DataLoader(stream.filter(lambda row: row["row"] % 5), 8), True),
    "torchdata": (lambda stream: stateful(stream, 8), True),
    "shuffled": (lambda stream: DataLoader(stream.shuffle(seed=0, buffer_size=7), 8), False),
    "shuffled, in torchdata": (lambda stream: stateful(stream.shuffle(seed=0, buffer_size=7), 8), False),
    "shuffled and interleaved": (lambda stream: DataLoader(interleaved(stream), 8), False),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_resumed_stream_loses_no_row(tmp_path, name):
    make, skips = LOADERS[name]

    def run(strategy, folder, stop=None):
        reads, seen = [], []
        stream = table().to_iterable_dataset(4).map(lambda row: reads.append(1) or row)
        batches = strategy.distribute(make(stream))
        saver = td.Checkpointer(tmp_path / folder, loader=batches)
        saver.restore()
        for _ in batches.epochs(2):
            for batch in batches:
                seen.append(strategy.gather(batch["row"]).tolist())
                if len(seen) == stop:
                    saver.save()
                    saver.wait()
                    return seen, len(reads)
        return seen, len(reads)

    def work(strategy):
        (whole, all_reads), (first, _) = run(strategy, "whole"), run(strategy, "stopped", 3)
        rest, reads = run(strategy, "stopped")
        assert first + rest == whole
        return reads < all_reads

    assert pool.run(work, device="cpu")[0] == skips


def test_splits_that_would_lose_or_leak_rows_are_refused():
    def work(strategy):
        from datasets.distributed import split_dataset_by_node

        strategy.distribute(DataLoader(table().train_test_split(0.25, seed=0)["train"], 10))
        with pytest.raises(ValueError, match="train_test_split"):
            strategy.distribute(DataLoader(table().train_test_split(0.25, seed=strategy.rank)["train"], 10))
        loader = DataLoader(split_dataset_by_node(table().to_iterable_dataset(4), strategy.rank, 2), 10)
        with pytest.raises(ValueError, match="sharded=True"):
            strategy.distribute(loader)
        return sorted(
            row
            for x in strategy.distribute(loader, sharded=True)
            for row in strategy.gather(x["row"]).tolist()
        )

    assert pool.run(work, device="cpu") == [list(range(40))] * 2


def test_the_recipe_for_torchmetrics():
    def work(strategy):
        import torchmetrics

        metric, loader = torchmetrics.MeanMetric(), strategy.distribute(DataLoader(torch.arange(41.0), 10))
        with warnings.catch_warnings():
            warnings.simplefilter("error", td.TorchdistWarning)
            for _ in range(2):
                for x in loader:
                    if loader.local_rows:
                        metric.update(x)
        return float(metric.compute())

    assert td.launch(work, replicas=2, device="cpu") == [20.0] * 2


@pytest.mark.parametrize(
    ("module", "kind"), [("schedulefree", "AdamWScheduleFree"), ("prodigyopt", "Prodigy")]
)
def test_an_optimizer_with_state_in_its_groups_is_resumed(tmp_path, module, kind):
    def build():
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(41, 4, dtype=torch.float64), torch.randint(3, (41,)))
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
        return model, getattr(importlib.import_module(module), kind)(model.parameters()), DataLoader(data, 9)

    def train(model, optimizer, loader, backward, epochs):
        for _ in epochs:
            getattr(optimizer, "train", int)()
            for x, y in loader:
                optimizer.zero_grad()
                backward(F.cross_entropy(model(x), y))
                optimizer.step()
            getattr(optimizer, "eval", int)()
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    def work(strategy):
        for last in (1, 3):
            model, optimizer, loader = build()
            strategy.prepare(model, optimizer)
            loader = strategy.distribute(loader)
            saver = td.Checkpointer(tmp_path, model=model, optimizer=optimizer, loader=loader)
            saver.restore()
            weights = train(model, optimizer, loader, strategy.backward, loader.epochs(last))
            saver.save()
            saver.wait()
        return weights

    expected = train(*build(), torch.Tensor.backward, range(3))
    for weights in pool.run(work, device="cpu"):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)
