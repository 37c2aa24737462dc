"""A survivor takes over the checkpoint directory of a chief that it knows to be lost."""

import json
import os
from types import SimpleNamespace

import pytest

import torchdist as td
from torchdist.checkpoint import ownership, rescue
from torchdist.collectives.control.job import this_process


@pytest.mark.parametrize("node_rank", [None, 0])
def test_a_killed_chief_that_still_looks_alive_loses_the_directory(tmp_path, monkeypatch, node_rank):
    # Its sockets close before it leaves /proc. Our parent stands for such a process.
    chief = this_process(0, node_rank)
    chief.pid = os.getppid()
    who = {"host": chief.host, "pid": chief.pid, "machine": this_process(0).machine, "is_owner": True}
    (tmp_path / ".owner-chief").write_text(json.dumps({**who, "birth": ownership._birth(chief.pid)}))
    monkeypatch.setattr(ownership, "_superseded", set())
    with td.get_strategy("one_device", device="cpu"):
        checkpointer = td.Checkpointer(tmp_path, log={"steps": 6})
        with pytest.raises(td.CheckpointError, match="Another job is writing"):
            checkpointer.save()
        job = SimpleNamespace(process=this_process(1, node_rank), chief=chief, has_lost_chief=True)
        assert rescue._may_write(job)
        checkpointer.save()
        checkpointer.wait()
        assert td.Checkpointer(tmp_path, log=(log := {})).restore() and log == {"steps": 6}
