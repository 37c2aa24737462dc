"""Saves that could be lost or misread: other jobs, failing disks, network file systems, and going back."""

import errno
import json
import mmap
import os
import shutil
import signal
import threading
import time

import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.checkpoint.test_storage import FORMATS, names, save
from tests.jobs import finish, wait_for, wait_for_output
from torchdist.checkpoint import ownership
from torchdist.checkpoint.folder import Folder
from torchdist.checkpoint.storage.local import LocalStorage

# Other jobs


def test_a_second_writer_is_refused_but_not_a_reader_or_a_successor(jobs):
    script = """
        checkpointer = td.Checkpointer("run", model=torch.nn.Linear(4, 2))
        checkpointer.save()
        checkpointer.wait()
        print("saved")
        time.sleep(100)
    """
    wait_for_output(owner := jobs.start(jobs.script(script)), "saved")
    owner.send_signal(signal.SIGSTOP)
    second = td.Checkpointer(jobs.folder / "run", model=nn.Linear(4, 2), every=100)
    assert second.restore()
    for write in (second.step, second.save):
        with pytest.raises(td.CheckpointError, match=f"Another job is writing to .*run: pid {owner.pid}"):
            write()
    owner.kill()
    owner.wait()
    second.save()
    second.wait()
    assert names(jobs.folder / "run") == ["000001-step-0", "000003-step-1"]


def owner_elsewhere(folder, beat=0):
    facts = {
        "host": "far",
        "pid": 1,
        "machine": "far",
        "birth": "1",
        "is_owner": True,
        "time": time.time() - 100,
    }
    (folder / ".owner-far").write_text(json.dumps(facts | {"beat": beat}))


def test_an_owner_on_another_host_lives_for_as_long_as_its_file_changes(tmp_path, monkeypatch):
    read, beats = LocalStorage.read, iter(range(1, 100))
    owner_elsewhere(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(
            LocalStorage, "read", lambda *args: (owner_elsewhere(tmp_path, next(beats)), read(*args))[1]
        )
        with pytest.raises(td.CheckpointError, match="pid 1 on far"):
            save(tmp_path, 1)
    assert [path.name for path in tmp_path.iterdir()] == [".owner-far"]
    monkeypatch.setattr(ownership, "LEASE_SECONDS", 0.3)
    save(tmp_path, 1)
    assert names(tmp_path) == ["000001-step-1"] and not (tmp_path / ".owner-far").exists()


def test_an_owner_keeps_its_file_changing_and_stops_once_it_is_displaced(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "BEAT_SECONDS", 0.01)
    checkpointer, _ = save(tmp_path, 1, keep=1)
    (own,) = tmp_path.glob(".owner-*")
    wait_for(lambda: json.loads(own.read_text() or "{}").get("beat", 0) > 3)
    owner_elsewhere(tmp_path)
    checkpointer.step()
    with pytest.raises(td.CheckpointError, match="pid 1 on far"):
        checkpointer.wait()
    assert names(tmp_path) == ["000001-step-1"]


def test_an_owner_that_was_displaced_between_two_saves_leaves_its_successors_alone(tmp_path, monkeypatch):
    first, commit = td.Checkpointer(tmp_path, model=nn.Linear(4, 2), every=1, keep=1), Folder.commit

    def commit_and_be_displaced(self, entry, text):
        commit(self, entry, text)
        next(tmp_path.glob(".owner-*")).unlink()
        shutil.copytree(tmp_path / str(entry), tmp_path / "000002-step-2")

    monkeypatch.setattr(Folder, "commit", commit_and_be_displaced)
    first.step()
    with pytest.raises(td.CheckpointError, match="taken over"):
        first.step()
    assert names(tmp_path) == ["000001-step-1", "000002-step-2"]


def save_once(folder, **objects):
    checkpointer = td.Checkpointer(folder, **objects)
    checkpointer.save()
    checkpointer.wait()


def test_a_successor_clears_away_the_killed_save_that_fills_the_disk(tmp_path, monkeypatch):
    (leftover := tmp_path / "000001-step-0").mkdir()
    (tmp_path / ".unfinished-000001").touch()
    write = LocalStorage.write

    def write_if_there_is_room(self, path, contents, durable=True):
        if leftover.exists() and len(contents):
            (self.path / path).touch()
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, path, contents, durable)

    monkeypatch.setattr(LocalStorage, "write", write_if_there_is_room)
    save_once(tmp_path, model=nn.Linear(4, 2))
    assert names(tmp_path) == ["000002-step-0"]


def test_one_process_may_reach_a_directory_by_two_names_and_again_after_emptying_it(tmp_path):
    (tmp_path / "link").symlink_to(run := tmp_path / "run")
    both = [td.Checkpointer(each, model=nn.Linear(4, 2)) for each in (run, tmp_path / "link")]
    for index in (0, 1, 0):
        both[index].save(f"by-{index}")
        both[index].wait()
    shutil.rmtree(run)
    run.mkdir()
    (run / "config.json").touch()
    save_once(run, model=nn.Linear(4, 2))
    assert names(run) == ["000001-step-0"] and (run / "config.json").exists()


def test_a_renamed_checkpoint_keeps_its_frozen_weights(tmp_path):
    kept, other = (nn.Linear(600, 600).requires_grad_(False) for _ in range(2))
    save_once(tmp_path, model=kept)
    (tmp_path / "000001-step-0").rename(tmp_path / "keep-me")
    ownership.release_all()
    save_once(tmp_path, model=other)
    (tmp_path / "keep-me").rename(tmp_path / "000009-step-0")
    assert td.Checkpointer(tmp_path, model=other).restore()
    assert torch.equal(other.weight, kept.weight)


def test_the_fallback_from_a_damaged_checkpoint_is_not_an_abandoned_one(tmp_path):
    checkpointer = td.Checkpointer(tmp_path, model=nn.Linear(4, 2), every=1, keep=None)
    for _ in range(4):
        checkpointer.step()
    checkpointer.restore(step=1)
    checkpointer.step()
    checkpointer.wait()
    next(tmp_path.glob("000005-step-2/rank-*")).unlink()
    with pytest.warns(td.TorchdistWarning, match="Using 000001-step-1"):
        checkpointer.restore()


def test_an_optimizer_is_restored_without_the_module_that_first_named_its_parameters(tmp_path):
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    save_once(tmp_path, backbone=model[0], model=model, optimizer=optimizer)
    optimizer.param_groups[0]["lr"] = 1
    assert td.Checkpointer(tmp_path, model=model, optimizer=optimizer).restore()
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_a_url_made_absolute_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Pass the URL itself"):
        td.Checkpointer(tmp_path / "s3://bucket/run")


def test_what_another_run_wrote_meanwhile_is_kept(tmp_path):
    late = td.Checkpointer(tmp_path, log={}, every=1, keep=1)
    late.restore()
    first, _ = save(tmp_path, 1)
    first.save("best")
    first.wait()
    with pytest.warns(td.TorchdistWarning, match="another run's checkpoints, written since"):
        late.step()
    late.step(), late.save("best"), late.wait()
    assert names(tmp_path) == ["000001-step-1", "000002-step-1-best", "000004-step-2", "000005-step-2-best"]


def test_a_reader_follows_a_job_that_rotates_under_it(tmp_path, monkeypatch):
    writer, _ = save(tmp_path, 1, keep=1)
    read_into = LocalStorage.read_into

    def rotate_first(*args):
        monkeypatch.undo()
        writer.step(), writer.wait()
        read_into(*args)

    monkeypatch.setattr(LocalStorage, "read_into", rotate_first)
    assert save(tmp_path, 0)[0].steps == 2


def test_a_directory_that_was_deleted_is_made_again(tmp_path):
    checkpointer, _ = save(tmp_path / "run", 1)
    shutil.rmtree(tmp_path / "run")
    checkpointer.step(), checkpointer.wait()
    assert names(tmp_path / "run") == ["000001-step-2"]


# Failing disks


@pytest.mark.parametrize("how", ["no strategy", "a strategy", "rank 1 of 2", "a forked process"])
def test_a_failed_last_save_fails_the_process(jobs, how):
    script = f"""
        import multiprocessing, resource
        def work():
            model = torch.nn.Linear(500, 500)
            if {how!r} in ("a strategy", "rank 1 of 2"):
                model = td.get_strategy().prepare(model)
            if os.environ.get("RANK") != "0":
                resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
            td.Checkpointer("run", model=model).save("final")
        if {how!r} == "a forked process":
            (child := multiprocessing.get_context("fork").Process(target=work)).start()
            child.join()
            sys.exit(child.exitcode)
        work()
    """
    for process in jobs.ranks(script) if "rank" in how else [jobs.start(jobs.script(script))]:
        assert finish(process, 1).count("CheckpointError: Saving step 0") == 1
    assert names(jobs.folder / "run") == []


@pytest.mark.parametrize(("call", "stalled"), [("fsync", 0), ("fsync", 1), ("listdir", 1)])
def test_a_stalled_disk_ends_in_an_error_on_every_rank(tmp_path, call, stalled):
    def work(strategy):
        checkpointer = td.Checkpointer(tmp_path, model=strategy.prepare(nn.Linear(2, 2)))
        checkpointer.save(), checkpointer.wait()
        checkpointer._archive.folder.storage.patience, answers = 0.5, threading.Event()
        with pytest.MonkeyPatch.context() as patch:
            if strategy.rank == stalled:
                patch.setattr(os, call, lambda _: answers.wait() and [])
            with pytest.raises(td.CheckpointError, match=rf"{tmp_path}.*no answer for 0.5 s"):
                (checkpointer.save(), checkpointer.wait()) if call == "fsync" else checkpointer.restore()
        answers.set()
        checkpointer._archive.folder.storage.patience = 60
        checkpointer.save(), checkpointer.wait()

    pool.run(work)
    assert len(names(tmp_path)) == 2


def test_a_read_only_directory_serves_a_reader_and_stops_a_writer_early(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    save(tmp_path / "run", 1)
    monkeypatch.setattr(LocalStorage, "write", refuse)
    with pytest.warns(td.TorchdistWarning, match="can restore from it, but not save"):
        assert td.Checkpointer(tmp_path / "run").restore()
    for checkpointer in (td.Checkpointer(tmp_path / "run", every=5), td.Checkpointer(tmp_path / "new")):
        with pytest.raises(td.CheckpointError, match=r"Rank 0 cannot write to .*Read-only"):
            checkpointer.restore()


# Other file systems


def test_nothing_needs_a_rename_a_directorys_sync_or_linuxs_advice(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EINVAL, "not on this file system")

    for name in ("rename", "replace", "link", "symlink", "fsync"):
        monkeypatch.setattr(os, name, refuse)
    for name in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        monkeypatch.delattr(mmap, name)
    save(tmp_path, 3, keep=1)
    assert names(tmp_path) == ["000003-step-3"] and td.load_weights(tmp_path)["weight"].unique() == 3


def test_hosts_that_see_each_others_files_late_or_not_at_all(tmp_path):
    def work(strategy):
        listdir, first_seen = os.listdir, {}

        def lagging(path):
            own = f"{strategy.rank}.safetensors"
            found = [name for name in listdir(path) if name.endswith(own) or "safetensors" not in name]
            now = time.monotonic()
            return [
                name for name in found if ".probe" not in name or now > first_seen.setdefault(name, now) + 2.5
            ]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "listdir", lagging)
            checkpointer = td.Checkpointer(tmp_path / "run", model=strategy.prepare(nn.Linear(2, 2)), every=1)
            assert not checkpointer.restore()
            checkpointer.step()
            if strategy.is_chief:  # with no further call
                wait_for((tmp_path / "run/000001-step-1/manifest.json").exists)

    pool.run(work)
    assert td.load_weights(tmp_path / "run")


def test_a_save_outlasts_an_abort_and_a_reset(tmp_path):
    def work(strategy):
        checkpointer, goes_on, fsync = td.Checkpointer(tmp_path, log={}), threading.Event(), os.fsync
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda descriptor: goes_on.wait() and fsync(descriptor))
            checkpointer.save()
            wait_for(lambda: len(list(tmp_path.glob("*/rank-*"))) == 2)
            td.abort("out of memory")
            td.reset()
            goes_on.set()
            checkpointer.wait()
        return checkpointer.restore()

    assert pool.run(work) == [True] * 2


@pytest.mark.parametrize("manifest", [None, "{"])
def test_what_a_killed_save_left_is_no_damage_and_is_cleared(tmp_path, manifest, recwarn):
    save(tmp_path, 2)
    ownership.release_all()
    (tmp_path / ".unfinished-000002").touch()
    (tmp_path / ".partial-000009-step-9").mkdir()
    path = tmp_path / "000002-step-2/manifest.json"
    path.write_text(manifest) if manifest else path.unlink()
    assert save(tmp_path, 1)[0].steps == 2 and not recwarn
    ownership.release_all()
    assert sorted(os.listdir(tmp_path)) == ["000001-step-1", "000003-step-2"]


# Going back


def test_going_back_rotates_the_abandoned_away_first_even_after_a_restart(tmp_path):
    checkpointer, model = save(tmp_path, 4, keep=4)
    assert checkpointer.restore(step=2) and (checkpointer.steps, model.weight.unique()) == (2, 2)
    checkpointer.step(), checkpointer.wait()
    assert names(tmp_path) == ["000001-step-1", "000002-step-2", "000004-step-4", "000005-step-3"]
    assert save(tmp_path, 1, keep=4)[0].steps == 4
    assert names(tmp_path) == ["000001-step-1", "000002-step-2", "000005-step-3", "000006-step-4"]
    assert checkpointer.restore("000001-step-1") and checkpointer.steps == 1
    with pytest.raises(td.CheckpointError, match=r"no checkpoint of step 7.*The steps are: 1, 2, 3, 4"):
        checkpointer.restore(step=7)
    with pytest.raises(ValueError, match="whole number"):
        checkpointer.restore(step="2")


def test_a_wrong_folder_never_starts_from_scratch_in_silence(tmp_path, caplog):
    save(tmp_path / "runs/a", 1)
    (tmp_path / "theirs/checkpoint-500").mkdir(parents=True)
    with pytest.raises(td.CheckpointError, match="It is one itself"):
        td.Checkpointer(tmp_path / "runs/a/000001-step-1").restore()
    for folder, words in (("runs", "directories in it do: a"), ("theirs", "checkpoint-500, which is not")):
        with pytest.warns(td.TorchdistWarning, match=words):
            assert not td.Checkpointer(tmp_path / folder).restore()
    assert not td.Checkpointer(tmp_path / "runs/A").restore()
    assert "runs/A holds no checkpoint. Starting from scratch" in caplog.text


# Optimizers


def layers(order, groups=None):
    model = nn.ModuleDict({name: nn.Linear(4, 4 + (name == "v")) for name in order})
    chosen = [
        {"params": [each for name in group for each in model[name].parameters()]}
        for group in groups or [order]
    ]
    return model, torch.optim.Adam(chosen)


@pytest.mark.parametrize("how", ["replicated", "shard_update", "the model left out"])
def test_optimizer_state_follows_the_parameters_names(tmp_path, how):
    def work(strategy, order):
        model, optimizer = strategy.prepare(*layers(order), shard_update=how == "shard_update")
        objects = {"optimizer": optimizer} | ({} if how == "the model left out" else {"model": model})
        checkpointer = td.Checkpointer(tmp_path, **objects)
        if not checkpointer.restore():
            strategy.backward(sum(ord(name) * model[name].bias.sum() for name in order))
            optimizer.step()
            checkpointer.save()
        state = strategy.state_dict(optimizer)["state"]
        return {name: state[2 * order.index(name) + 1]["exp_avg"].tolist() for name in order}

    assert pool.run(work, "qkv") == pool.run(work, "vqk")


@pytest.mark.parametrize(
    ("saved", "restored", "words"),
    [(["q"], ["k"], "trains k.weight here, but did not"), (["q", "k"], ["k", "q"], "in other groups")],
)
def test_an_optimizer_of_other_parameters_is_refused(tmp_path, saved, restored, words):
    model, optimizer = layers("qk", saved)
    (checkpointer := td.Checkpointer(tmp_path, model=model, optimizer=optimizer)).save()
    checkpointer.wait()
    model, optimizer = layers("qk", restored)
    with pytest.raises(td.CheckpointError, match=words):
        td.Checkpointer(tmp_path, model=model, optimizer=optimizer).restore()


def test_format_1_is_refused_to_layers_in_another_order(tmp_path):
    shutil.copytree(FORMATS / "1", tmp_path / "old")
    model = nn.ModuleDict({"1": nn.Linear(2, 1), "0": nn.Embedding(5, 2)})
    with pytest.raises(td.CheckpointError, match="saved by position"):
        td.Checkpointer(
            tmp_path / "old", model=model, optimizer=torch.optim.SGD(model.parameters())
        ).restore()


# Frozen weights


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_frozen_weights_are_written_once_on_any_number_of_ranks(tmp_path):
    def work(strategy):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(2100, 2100).requires_grad_(False), nn.Linear(2100, 100), nn.Linear(100, 1)
        )
        model.register_buffer("quantised", torch.randint(255, (1 << 20,), dtype=torch.uint8))
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model[2].parameters(), 0.1))
        checkpointer = td.Checkpointer(tmp_path, model=model, optimizer=optimizer, every=1, keep=None)
        checkpointer.restore()
        for _ in range(2):
            strategy.backward(model(torch.ones(2100)).sum())
            optimizer.step()
            checkpointer.step()
        return dict(model.state_dict())

    pool.run(work)
    weights = pool.run(work, replicas=3)[0]
    assert len(names(tmp_path)) == 4
    assert stored_bytes(tmp_path) < sum(each.nbytes for each in weights.values()) + 300_000
    torch.testing.assert_close(dict(td.load_weights(tmp_path)), weights, rtol=0, atol=0)


def test_frozen_weights_that_change_are_written_again_and_the_old_ones_go(tmp_path):
    average = nn.Linear(600, 600, bias=False).requires_grad_(False)
    checkpointer = td.Checkpointer(tmp_path, model=average, every=1, keep=2)
    for value in (1, 2, 2, 1, 3):
        average.weight.data.fill_(value)
        checkpointer.step(), checkpointer.wait()
        assert td.load_weights(tmp_path)["weight"].unique() == value
    assert td.load_weights(tmp_path, step=4)["weight"].unique() == 1
    assert len(os.listdir(tmp_path / "frozen")) == 2
    shutil.rmtree(tmp_path / "frozen")
    with pytest.raises(td.CheckpointError, match="is missing"):
        td.load_weights(tmp_path)
    checkpointer.step(), checkpointer.wait()
    assert td.load_weights(tmp_path)["weight"].unique() == 3
