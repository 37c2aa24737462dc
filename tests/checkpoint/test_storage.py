"""What is on the disk, and what happens when it is not as it should be."""

import collections
import functools
import json
import random
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import torchdist as td
from tests import pool
from tests.strategies.test_same_answer import assert_same
from torchdist.cli import main
from torchdist.regions import Region, Stored, StoredPiece

FORMATS = Path(__file__).parent / "formats"


def save(folder, steps=3, **options):
    model = nn.Linear(4, 2)
    checkpointer = td.Checkpointer(folder, model=model, every=1, **options)
    checkpointer.restore()
    for _ in range(steps):
        nn.init.constant_(model.weight, checkpointer.steps + 1)
        checkpointer.step()
    checkpointer.wait()
    return checkpointer, model


def names(folder):
    return sorted(path.name for path in folder.glob("[0-9]*"))


def test_old_ones_are_rotated_and_named_ones_stay(tmp_path):
    checkpointer, model = save(tmp_path, 1, keep=2)
    checkpointer.save("best")
    checkpointer.step()
    nn.init.constant_(model.weight, 7)
    checkpointer.save("best")
    checkpointer.wait()
    save(tmp_path, 3, keep=2)
    assert names(tmp_path) == ["000004-step-2-best", "000006-step-4", "000007-step-5"]
    assert td.load_weights(tmp_path, "best")["weight"].unique() == 7
    assert td.load_weights(tmp_path)["weight"].unique() == 5
    assert checkpointer.restore("best") and checkpointer.steps == 2
    with pytest.raises(FileNotFoundError, match="names there are: best"):
        td.load_weights(tmp_path, "worst")


def test_a_run_that_forgets_to_restore_destroys_nothing(tmp_path):
    save(tmp_path, 2)
    checkpointer = td.Checkpointer(tmp_path, every=1, keep=1)
    with pytest.warns(td.TorchdistWarning, match="restore"):
        checkpointer.step()
    checkpointer.step()
    checkpointer.wait()
    assert names(tmp_path) == ["000001-step-1", "000002-step-2", "000004-step-2"]


def flip_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


DAMAGE = {
    "bit": lambda place: flip_last_byte(place / "rank-00000.safetensors"),
    "short": lambda place: (place / "rank-00000.safetensors").write_bytes(b"x"),
    "no file": lambda place: (place / "rank-00000.safetensors").unlink(),
    "no manifest": lambda place: (place / "manifest.json").unlink(),
    "not JSON": lambda place: flip_last_byte(place / "manifest.json"),
    "edited": lambda place: (place / "manifest.json").write_text(
        (place / "manifest.json").read_text().replace('"steps": ', '"steps": 1')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_one_is_reported_and_none_whole_is_an_error(tmp_path, damage, capsys):
    checkpointer, model = save(tmp_path, 2)
    assert main(["inspect", str(tmp_path)]) == 0
    DAMAGE[damage](tmp_path / "000002-step-2")
    with pytest.warns(td.TorchdistWarning, match="000002-step-2: .* Using 000001-step-1"):
        assert checkpointer.restore()
    assert (checkpointer.steps, model.weight.unique()) == (1, 1)
    capsys.readouterr()
    assert main(["inspect", str(tmp_path), "--json"]) == 1
    assert [each["whole"] for each in json.loads(capsys.readouterr().out)["checkpoints"]] == [False, True]
    DAMAGE[damage](tmp_path / "000001-step-1")
    for attempt in (checkpointer.restore, lambda: td.load_weights(tmp_path)):
        with pytest.raises(td.CheckpointError, match="Every checkpoint"):
            attempt()


def test_a_newer_format_is_refused(tmp_path):
    checkpointer, _ = save(tmp_path, 2)
    path = tmp_path / "000002-step-2" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(td.CheckpointError, match=r"version 99.*Upgrade"):
        checkpointer.restore()


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ({"model": nn.Linear(4, 3)}, r"weight has shape \[2, 4\] in the checkpoint but \[3, 4\]"),
        ({"model": nn.Linear(4, 2, bias=False)}, "also has bias"),
        ({"model": nn.Sequential(nn.Linear(4, 2))}, "lacks 0.bias"),
        ({"model": {}}, "of the kind 'module'"),
        ({"extra": {}}, "holds only model, first"),
    ],
)
def test_what_does_not_match_is_refused_before_anything_changes(tmp_path, objects, words):
    save(tmp_path, first={"a": 1})
    first = {"a": 2}
    with pytest.raises(td.CheckpointError, match=words):
        td.Checkpointer(tmp_path, first=first, **objects).restore()
    assert first == {"a": 2}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"epoch": 3}, TypeError, "epoch, a int"),
        ({"log": {"file": object()}}, TypeError, "log/file is a object"),
        ({"loader": torch.utils.data.DataLoader([1])}, TypeError, "strategy.distribute"),
        ({"every": 0}, ValueError, "every"),
        ({"keep": 1.5}, ValueError, "keep"),
    ],
)
def test_bad_arguments(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        td.Checkpointer(tmp_path, **options)


@pytest.mark.parametrize("name", ["../up", "", ".hidden", "a" * 101, 3])
def test_a_name_stays_inside_the_directory(tmp_path, name):
    with pytest.raises(ValueError, match="name"):
        td.Checkpointer(tmp_path).save(name)


def awkward_values():
    return {
        "numbers": [2**70, -0.0, float("-inf"), True, None, np.float32(1.5)],
        "keys": {1: "a", (2, 3): {"$tensor": "é"}},
        "kinds": [
            (1, [2]),
            {3},
            collections.Counter([1, 1]),
            b"\xff",
            b"",
            torch.bfloat16,
            torch.device("cpu"),
        ],
        "array": np.arange(6, dtype=">i2").reshape(2, 3).T,
        "tensors": [
            torch.arange(6).view(2, 3).T,
            torch.tensor(1 + 2j, dtype=torch.complex128).conj(),
            torch.empty(0, 3),
            torch.ones(3, dtype=torch.bool),
            torch.ones(2, dtype=torch.bfloat16),
            torch.eye(2).to_sparse(),
        ],
    }


def test_values_come_back_as_they_were(tmp_path):
    save(tmp_path, 1, log=awkward_values())
    log = {"stale": 1}
    save(tmp_path, 0, log=log)
    assert repr(log) == repr(awkward_values())


def test_a_full_disk_surfaces_on_every_rank_and_loses_nothing(tmp_path):
    def work(strategy):
        model = strategy.prepare(nn.Linear(300, 300))
        checkpointer = td.Checkpointer(tmp_path, model=model, every=1, keep=1)
        checkpointer.step()
        checkpointer.wait()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if strategy.rank else limits[0], limits[1]))
        try:
            checkpointer.step()
            with pytest.raises(td.CheckpointError, match=r"step 2 .* failed \(rank 1: OSError"):
                checkpointer.step()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        strategy.barrier()
        return names(tmp_path), checkpointer.restore(), checkpointer.steps

    assert pool.run(work) == [(["000001-step-1"], True, 1)] * 2


def test_a_directory_that_is_not_shared(tmp_path):
    def work(strategy):
        checkpointer = td.Checkpointer(tmp_path / str(strategy.rank))
        for call in (checkpointer.restore, checkpointer.save):
            with pytest.raises(td.CheckpointError, match="not shared: rank 1"):
                call()

    pool.run(work)


def test_each_rank_writes_a_share_and_export_joins_them(tmp_path):
    def work(strategy):
        model = nn.Sequential(nn.Linear(301, 301), nn.Linear(301, 301))
        model[1].weight = model[0].weight
        checkpointer = td.Checkpointer(tmp_path, model=torch.compile(strategy.prepare(model)))
        checkpointer.save()
        checkpointer.wait()
        return dict(model.state_dict())

    expected = pool.run(work, replicas=3)[0]
    sizes = [sum(map(torch.numel, load_file(path).values())) for path in tmp_path.glob("*/*.safetensors")]
    assert len(sizes) == 3 and max(sizes) < 301 * 301 / 2
    assert main(["export", str(tmp_path), str(tmp_path / "model.safetensors")]) == 0
    assert_same(load_file(tmp_path / "model.safetensors"), expected, 0)


@pytest.mark.parametrize("command", [["inspect"], ["export", "out"]])
def test_commands_explain_an_empty_directory(tmp_path, command, capsys):
    assert main([command[0], str(tmp_path), *command[1:]]) == 1
    assert "holds no checkpoint" in capsys.readouterr().err


def test_any_cut_can_be_read_from_any_other():
    def cut(draw, whole):
        parts = draw.randint(1, 4)
        if draw.random() < 0.5:
            return [Region(range(min(first, len(whole)), len(whole), parts), True) for first in range(parts)]
        by_rows = draw.random() < 0.5
        size = len(whole) if by_rows else whole.numel()
        edges = sorted([0, size, *(draw.randint(0, size) for _ in range(parts))])
        return [Region(range(*edges[place : place + 2]), by_rows) for place in range(parts + 1)]

    def take(whole, region):
        return (whole if region.by_rows else whole.view(-1))[list(region.span)]

    def fill(data, out, offset):
        out.copy_(data[offset : offset + len(out)])

    for seed in range(200):
        draw = random.Random(seed)
        whole = torch.randn([draw.randint(1, 7) for _ in range(draw.randint(1, 3))])
        pieces = [
            StoredPiece(region, functools.partial(fill, take(whole, region).view(-1).view(torch.uint8)))
            for region in cut(draw, whole)
            if region.span
        ]
        stored = Stored(whole.shape, whole.dtype, pieces)
        assert torch.equal(stored.read(), whole)
        for region in cut(draw, whole):
            assert torch.equal(stored.read(region), take(whole, region)), seed


def small_run(strategy, folder, shard_update=False):
    """The files under formats/ hold this run after one step on 2 replicas, with shard_update."""
    model = nn.Sequential(
        td.ShardedEmbedding.from_pretrained(torch.ones(5, 2), freeze=False), nn.Linear(2, 1)
    )
    nn.init.ones_(model[1].weight), nn.init.zeros_(model[1].bias)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    strategy.prepare(model, optimizer, shard_update=shard_update)
    loader = strategy.distribute(torch.utils.data.DataLoader(range(4), 2))
    objects = {"model": model, "optimizer": optimizer, "loader": loader, "log": {}, "seen": td.Variable(0)}
    checkpointer = td.Checkpointer(folder, every=1, **objects)
    checkpointer.restore()
    for ids in loader:
        optimizer.zero_grad()
        strategy.backward(model(ids).mean())
        optimizer.step()
        objects["log"][checkpointer.steps] = int(objects["seen"].assign_add(len(ids)))
        checkpointer.step()
    checkpointer.wait()
    return [dict(strategy.state_dict(model)), objects["log"], int(strategy.global_step.read())]


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_version_still_resumes(tmp_path, version):
    shutil.copytree(FORMATS / str(version), tmp_path / "old")
    assert td.load_weights(tmp_path / "old")["0.weight"][:, 0].tolist() == [0.75, 0.75, 1, 1, 1]
    strategy = td.get_strategy(device="cpu")
    assert_same(small_run(strategy, tmp_path / "old"), [*small_run(strategy, tmp_path / "new")[:2], 2], 0)


def test_format_2_has_frozen_weights_in_a_file_of_their_own():
    assert list((FORMATS / "2/frozen").iterdir())
    assert td.load_weights(FORMATS / "2", item="base")["weight"].tolist() == [[1, 2, 3]]


def test_a_name_that_is_not_there_leaves_the_old_run_alone(tmp_path):
    old = td.Checkpointer(tmp_path, log={})
    old.save()
    old.wait()
    (found,) = tmp_path.glob("0*")
    new = td.Checkpointer(tmp_path, log={}, keep=1)
    with pytest.warns(td.TorchdistWarning, match="no checkpoint named 'typo'. .* The steps are: 0"):
        assert not new.restore("typo")
    with pytest.warns(td.TorchdistWarning, match="another run"):
        new.save()
    new.wait()
    assert found.exists()


def test_two_checkpointers_can_share_a_directory(tmp_path):
    td.get_strategy(device="cpu")
    first, second = (td.Checkpointer(tmp_path, log={"large": torch.zeros(1 << 23)}) for _ in range(2))
    first.save("one")
    second.save("other")
    first.wait()
    second.wait()
    assert len(names(tmp_path)) == 2
