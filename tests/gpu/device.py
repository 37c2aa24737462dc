"""Makes a GPU lag, hang or crash, whether it is real or the stand-in."""

import contextlib
import ctypes
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.gpu import standin
from torchdist.collectives.transports.nccl import Nccl

_HANG_MS = 9000  # longer than any test waits for an error


@functools.cache
def _queue_on_stream():
    function = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
    function.argtypes = [ctypes.c_void_p] * 3
    return function


def stall(milliseconds):
    """What is queued next on a real GPU's current stream starts that late. The host and the GPU stay free."""
    stream = torch.cuda.current_stream()
    stream.query()  # gives this thread the context
    assert not _queue_on_stream()(stream.cuda_stream, ctypes.CDLL(None).usleep, milliseconds * 1000)


@contextlib.contextmanager
def far_behind(milliseconds=2):
    """A real GPU stalls before each linear layer and each update, so that its host runs steps ahead."""
    with (
        nn.modules.module.register_module_forward_pre_hook(
            lambda module, _: stall(milliseconds) if isinstance(module, nn.Linear) else None
        ),
        register_optimizer_step_pre_hook(lambda *_: stall(milliseconds)),
    ):
        yield


@contextlib.contextmanager
def _stalling_calls(stalls):
    start = Nccl.start

    def start_late(*args, **kwargs):
        stall(next(stalls, 0))
        return start(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Nccl, "start", start_late)
        yield


def lagging(milliseconds):
    """Each NCCL call made inside starts that late, so the device falls behind its host."""
    return (
        standin.lagging(milliseconds)
        if standin.is_active()
        else _stalling_calls(itertools.repeat(milliseconds))
    )


def hanging():
    """Each NCCL call made inside hangs. On real GPUs, rank 0's kernel spins while the others' stall."""
    return (
        standin.hanging()
        if standin.is_active()
        else _stalling_calls(iter([_HANG_MS * bool(dist.get_rank())]))
    )


@contextlib.contextmanager
def crashing():
    """A kernel's assert fails once the calls inside have been queued, and before any of them has run."""
    if standin.is_active():
        with standin.hanging():
            yield
        standin.crash()
        return
    false = torch.zeros((), dtype=torch.bool, device="cuda")
    torch._assert_async(~false)  # loading a kernel waits for the GPU
    stall(1000)
    torch._assert_async(false)
    yield
