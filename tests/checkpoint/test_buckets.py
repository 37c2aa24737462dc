"""Checkpoints at URLs, against a server that speaks S3."""

import json
import sys
import threading
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.checkpoint import buckets
from tests.checkpoint.test_storage import FORMATS, save, small_run
from tests.gpu.marks import TWO_RANKS
from tests.jobs import finish
from tests.strategies.test_same_answer import assert_same
from torchdist.checkpoint import ownership
from torchdist.checkpoint.storage import remote
from torchdist.checkpoint.storage.base import Contents
from torchdist.cli import main

DENIED, BROKEN = ("403 Forbidden", "AccessDenied"), ("500 Internal Server Error", "InternalError")


@pytest.fixture(scope="session")
def server():
    server = buckets.Server()
    yield server
    server.close()


@pytest.fixture
def s3(server):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.variables.items():
            patch.setenv(name, value)
        server.reset()
        yield server
        server.reset()
        ownership.release_all()


def listing(url):
    files, root = fsspec.core.url_to_fs(url)
    return sorted(name.rpartition("/")[2] for name in files.ls(root, refresh=True))


def test_saving_rotating_restoring_and_inspecting(s3, capsys, tmp_path):
    url = s3.bucket()
    save(url, 3, keep=2)
    checkpointer, model = save(f" {url.replace('s3', 'S3', 1)}/", 1, keep=2)
    assert (checkpointer.steps, model.weight.unique()) == (4, 4)
    ownership.release_all()
    assert listing(url) == ["000003-step-3", "000004-step-4"]
    assert td.load_weights(Path(url), step=3)["weight"].unique() == 3  # pathlib drops a slash
    assert main(["inspect", url, "--json"]) == 0
    assert [each["steps"] for each in json.loads(capsys.readouterr().out)["checkpoints"]] == [4, 3]
    assert main(["export", url, str(tmp_path / "out")]) == 0


def test_another_number_of_ranks_downloads_only_what_each_needs(s3):
    def work(strategy, url, variables):
        buckets.connect(variables)
        torch.manual_seed(0)
        model = nn.Linear(1000, 1000)
        model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters()), shard_update=True)
        checkpointer = td.Checkpointer(url, model=model, optimizer=optimizer)
        if not checkpointer.restore():
            strategy.backward(model(torch.ones(1000)).square().sum())
            optimizer.step()
            checkpointer.save()
        return [dict(model.state_dict()), strategy.state_dict(optimizer)["state"]]

    url, weights = s3.bucket(), 4e6
    expected = pool.run(work, url, s3.variables)[0]
    assert 3 * weights < s3.uploaded < 3.05 * weights
    assert_same(pool.run(work, url, s3.variables, replicas=3)[2], expected, 0)
    assert (
        (3 + 2) * weights < s3.downloaded < (3 + 2.5) * weights
    )  # each the weights, and a third of the state
    s3.reset()
    td.load_weights(url)
    assert s3.downloaded < 1.1 * weights


@pytest.mark.parametrize("setup", TWO_RANKS)
def test_gpus_save_to_a_url_and_write_frozen_weights_once(tmp_path, setup):
    def work(strategy):
        model = nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Linear(600, 1))
        checkpointer = td.Checkpointer(f"file://{tmp_path}", model=strategy.prepare(model), every=1)
        checkpointer.step(), checkpointer.step()
        expected = model[0].weight.clone()
        model[0].weight.zero_()
        return checkpointer.restore() and torch.equal(model[0].weight, expected)

    assert pool.run(work, **setup) == [True] * 2
    assert {path.name[:6] for path in (tmp_path / "frozen").iterdir()} == {"000001"}


def test_training_goes_on_while_the_server_does_not_answer(s3):
    checkpointer, model = save(url := s3.bucket(), 1)
    answers = threading.Event()
    s3.interfere = lambda *_: answers.wait(60) and None
    nn.init.constant_(model.weight, 7)
    checkpointer.save()
    nn.init.constant_(model.weight, 8)
    answers.set()
    checkpointer.wait()
    assert td.load_weights(url)["weight"].unique() == 7


def test_passing_errors_are_outlasted_and_lasting_ones_lose_nothing(s3):
    checkpointer, model = save(url := s3.bucket(), 1, keep=1)
    faults = [BROKEN] * 3
    s3.interfere = lambda method, path: faults.pop() if faults and "rank-" in path else None
    checkpointer.step()
    checkpointer.wait()
    assert not faults
    s3.interfere = lambda method, path: DENIED if method == "PUT" and "manifest" in path else None
    nn.init.constant_(model.weight, 7)
    checkpointer.step()
    with pytest.raises(td.CheckpointError, match=r"Saving step 3 in s3://.* failed .*PermissionError"):
        checkpointer.wait()
    assert td.load_weights(url)["weight"].unique() == 1
    s3.reset()
    checkpointer.step()
    checkpointer.wait()
    assert [name for name in listing(url) if "step" in name] == ["000004-step-4"]


def test_a_kill_in_the_middle_of_an_upload_and_an_upload_that_outlasts_the_script(s3, jobs):
    script = jobs.script("""
        state = {"large": torch.zeros(9_000_000)}
        checkpointer = td.Checkpointer(sys.argv[1], state=state, every=1, keep=1)
        checkpointer.restore()
        print("from", checkpointer.steps, state["large"].unique().tolist())
        while checkpointer.steps < 2:
            state["large"] += 1
            checkpointer.step()
    """)
    url, reached = s3.bucket(), threading.Event()

    def kill(method, path):
        if "step-2" in path and "partNumber=2" in path:
            process.kill()
            reached.set()
            return BROKEN

    s3.interfere = kill
    process = jobs.start(script, url)
    finish(process, -9)
    assert reached.is_set()
    s3.reset()
    assert finish(jobs.start(script, url)).splitlines() == ["from 1 [1.0]"]
    assert listing(url) == ["000003-step-2"]


def test_damage_is_found_as_it_is_read(s3):
    checkpointer, model = save(url := s3.bucket(), 2)
    files, root = fsspec.core.url_to_fs(url)
    data = bytearray(files.cat_file(path := f"{root}/000002-step-2/rank-00000.safetensors"))
    data[len(data) // 2] ^= 1
    files.pipe_file(path, bytes(data))
    with pytest.warns(td.TorchdistWarning, match="fails its checksum.*Using 000001-step-1"):
        checkpointer.restore()
    assert model.weight.unique() == 1 and main(["inspect", url]) == 1


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_directory_that_was_uploaded_resumes(s3, tmp_path, version):
    files, root = fsspec.core.url_to_fs(url := s3.bucket())
    for path in (FORMATS / version).rglob("*.*"):
        files.pipe_file(f"{root}/{path.relative_to(FORMATS / version)}", path.read_bytes())
    strategy = td.get_strategy(device="cpu")
    assert_same(small_run(strategy, url)[:2], small_run(strategy, tmp_path)[:2], 0)
    strategy.close()


@pytest.mark.parametrize("fault", ["no rights", "no right to write", "no bucket", "a password in the URL"])
def test_restore_reports_what_would_fail_a_save_and_shows_no_credential(s3, fault):
    url = {"no bucket": "s3://absent/run", "a password in the URL": "s3://user:hunter2@b/run"}.get(
        fault
    ) or s3.bucket()
    refused = {"no rights": ("GET", "PUT"), "no right to write": ("PUT",)}.get(fault, ())
    s3.interfere = lambda method, path: DENIED if method in refused else None
    with pytest.raises(td.CheckpointError, match=r"cannot (use|write to) s3://(?s:.*)credentials") as caught:
        td.Checkpointer(url).restore()
    told = str(caught.getrepr(style="native")).partition("CheckpointError")[2]
    assert not any(secret in told for secret in (buckets.KEY, buckets.SECRET, "hunter2"))


def test_a_scheme_that_is_unknown_or_not_installed(monkeypatch):
    with pytest.raises(ValueError, match=r"unknown scheme 's4'.*pip install s3fs"):
        td.Checkpointer("s4://bucket/run")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match="pip install gcsfs"):
        td.load_weights("gs://bucket/run")


def test_any_back_end_takes_a_large_file_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_PART_BYTES", 1 << 16)
    monkeypatch.chdir(tmp_path)
    state, url = {"large": torch.randn(100_000)}, f"memory://{tmp_path.name}/run"
    save(url, 4, keep=1, state=state)
    save(url, 0, state=(restored := {}))
    assert torch.equal(restored["large"], state["large"]) and not list(tmp_path.iterdir())


def test_a_url_that_an_earlier_release_took_for_a_folder_is_pointed_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "memory:/stray/000001-step-1").mkdir(parents=True)
    with pytest.warns(
        td.TorchdistWarning, match="earlier release took this URL for the folder .*memory:/stray"
    ):
        assert not td.Checkpointer("memory://stray").restore()


def test_any_slice_of_a_files_contents():
    contents, whole = Contents([b"ab", b"", b"cde", b"f"]), b"abcdef"
    assert all(contents[a:b] == whole[a:b] for a in range(8) for b in range(a, 9))
