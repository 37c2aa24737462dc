"""What the tpu strategy does on the hosts, which needs no torch_xla."""

import contextlib
import random
import sys
import types
from importlib import metadata

import pytest
import torch
from torch.utils.data import DataLoader

import torchdist as td
from tests import pool
from torchdist.cluster import Cluster
from torchdist.strategies.tpu import data, detection
from torchdist.strategies.tpu import strategy as tpu

VARIABLES = ("TORCHDIST_TPU", "TPU_NAME", "PJRT_DEVICE", "TPU_WORKER_ID", "TPU_ACCELERATOR_TYPE")


@pytest.mark.parametrize("variable", VARIABLES)
@pytest.mark.parametrize(("version", "words"), [(None, "not installed"), ("1.13.0", "1.13.0 does not work")])
def test_each_variable_chooses_the_tpu_and_torch_xla_must_match(monkeypatch, variable, version, words):
    def installed(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    with pytest.raises(ValueError, match="--tpu"):
        td.get_strategy("tpu")
    monkeypatch.setenv(variable, "0")
    monkeypatch.setattr(detection.metadata, "version", installed)
    with pytest.raises(ImportError, match=rf"{words}.*pip install .*torch_xla"):
        td.get_strategy()


@pytest.mark.parametrize(("device", "is_tpu"), [("0x005e", True), ("0x0042", False)], ids=["a chip", "a NIC"])
def test_a_plain_tpu_vm_is_known_by_its_chips(monkeypatch, tmp_path, device, is_tpu):
    (tmp_path / "vendor").write_text("0x1ae0\n")
    (tmp_path / "device").write_text(f"{device}\n")
    monkeypatch.setattr(detection.glob, "glob", lambda pattern: [str(tmp_path / "vendor")])
    monkeypatch.setattr(detection.metadata, "version", lambda name: "1.13.0")
    with pytest.raises(ImportError, match="torch_xla") if is_tpu else contextlib.nullcontext():
        td.get_strategy().close()
    assert td.get_strategy(device="cpu").name == "one_device"


def test_torch_xlas_own_choice_of_the_cpu_asks_for_no_tpu(monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    assert detection.address(None) is None
    monkeypatch.setenv("CPU_NUM_DEVICES", "4")
    assert detection.address(None) == "local"


@pytest.mark.parametrize(
    ("found", "expected"),
    [((3, "10.0.0.9"), (3, "10.0.0.9")), ((0, "localhost"), (2, "lead"))],
    ids=["pod", "slices"],
)
def test_hosts_without_variables_ask_the_runtime(monkeypatch, found, expected):
    monkeypatch.setenv("MEGASCALE_SLICE_ID", "2")
    monkeypatch.setenv("MEGASCALE_COORDINATOR_ADDRESS", "lead:8080")
    cluster = tpu._describe_pod(Cluster(), types.SimpleNamespace(hosts=4, pod=lambda: found))
    assert (cluster.rank, cluster.host, cluster.world_size) == (*expected, 4)


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 23

    def __getitem__(self, index):
        self.loaded.append(index)
        return {"x": torch.full((2,), index + 1), "name": str(index)}


@pytest.mark.parametrize("indexed", [True, False])
def test_each_host_of_a_pod_loads_only_its_devices_rows(indexed):
    def work(strategy):
        rows = Rows()
        loader = DataLoader(rows, 8) if indexed else list(DataLoader(Rows(), 8))
        return [
            batch for batch, _ in data.OwnRows(loader, False, strategy._mesh.step, devices=4).start()
        ], rows.loaded

    (first, first_loaded), (second, second_loaded) = pool.run(work)
    *even, ragged = DataLoader(Rows(), 8)
    for mine, theirs, plain in zip(first, second, even, strict=False):
        assert torch.equal(mine["x"], plain["x"] * (torch.arange(8) < 4)[:, None])
        assert (
            torch.equal(mine["x"] + theirs["x"], plain["x"])
            and mine["name"] == theirs["name"] == plain["name"]
        )
    assert torch.equal(first[-1]["x"], ragged["x"]) and torch.equal(second[-1]["x"], ragged["x"])
    if indexed:
        assert first_loaded == [row for row in range(23) if row % 8 < 4] and len(second_loaded) == 11


def test_a_pod_refuses_batches_that_would_give_its_hosts_different_programs():
    def work(strategy):
        ragged = DataLoader(
            [torch.ones(n) for n in range(1, 5)], 4, collate_fn=torch.nn.utils.rnn.pad_sequence
        )
        by_rows = DataLoader(ragged.dataset, 4, collate_fn=lambda rows: ragged.collate_fn(rows).T)
        for loader, sharded, words in (
            (ragged, False, "dimension 0"),
            (by_rows, False, "fixed length"),
            ([torch.ones(2, 1 + strategy.rank)], True, "fixed length"),
        ):
            with pytest.raises(ValueError, match=words):
                next(data.OwnRows(loader, sharded, strategy._mesh.step, devices=4).start())

    pool.run(work)


def test_the_hosts_of_a_pod_draw_alike_between_batches():
    def work(strategy):
        torch.manual_seed(strategy.rank)
        batches = data.OwnRows(
            DataLoader(range(8), 4, shuffle=True), False, strategy._mesh.step, devices=4
        ).start()
        return [torch.rand(()).item() for _ in batches] + [random.random()]

    first, second = pool.run(work)
    assert first == second
