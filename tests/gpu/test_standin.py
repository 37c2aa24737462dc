"""The stand-in must notice what it is there to notice."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests.gpu import standin
from tests.gpu.marks import gpus, stand_in_only
from tests.jobs import wait_for

pytestmark = [gpus(2), stand_in_only]


def test_it_refuses_what_a_gpu_would():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(4, device="cuda") + torch.ones(4)


def test_it_counts_the_hosts_waits():
    ones = torch.ones(4, device="cuda")
    with standin.host_waits() as waits:
        ones.sum().item(), ones.tolist(), ones[ones > 0], torch.tensor(1.0, device="cuda"), ones * 2
    assert waits.total() == 4


def test_it_reports_a_race_and_a_mismatch(tasks, gpu_faults):
    def work(strategy):
        ones = torch.ones(4, device=strategy.device)
        started = dist.all_reduce(ones, async_op=True)
        ones.sum()
        started.wait()
        dist.all_reduce(ones[strategy.rank :])
        torch.cuda.synchronize()

    tasks(work, strategy="mirrored", servers=0, device="cuda")
    found = []
    wait_for(lambda: found.extend(gpu_faults()) or len(found) == 4, lambda: found)
    assert sorted(each.partition(":")[0] for each in found) == ["MISMATCH"] * 2 + ["RACE"] * 2


def test_another_threads_query_breaks_a_capture(tasks):
    def work(strategy):
        event, errors = torch.cuda.current_stream().record_event(), []
        threading.excepthook = errors.append
        with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            (thread := threading.Thread(target=event.query)).start()
            thread.join()
        return len(errors)

    assert tasks(work, strategy="one_device", ranks=1, servers=0, device="cuda:0").results() == [1]
