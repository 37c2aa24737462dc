"""Which device a replica gets."""

import os
import socket
from collections import Counter

import torch
import torch.distributed as dist

from torchdist.callsite import warn
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.transports.nccl import SHARED_GPU
from torchdist.errors import name_ranks

_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_NTASKS_PER_GPU")


def _advice() -> str:
    if not torch.backends.cuda.is_built():
        return ", since this build of torch has no CUDA. Install one that has"
    return ". Check CUDA_VISIBLE_DEVICES, and the driver with nvidia-smi"


def _is_bound(gpus: int, local_size: int) -> bool:
    """Whether the launcher may show each rank only its own GPUs. `refuse_shared_gpus` checks that."""
    shows_one = gpus == 1 and bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not 0 < gpus < local_size:
        return False
    if "TORCHELASTIC_USE_AGENT_STORE" in os.environ:  # torchrun does only with --virtual-local-rank
        return shows_one and os.environ.get("LOCAL_RANK") == "0"
    return (
        shows_one or any(map(os.environ.get, _BINDINGS)) or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    )


def check_enough_gpus(asked: torch.device | None, local_size: int) -> None:
    wants_own = asked == torch.device("cuda") or (asked is None and torch.cuda.is_available())
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if asked is not None and asked.type == "cuda" and (asked.index or 0) >= gpus:
        raise ValueError(
            f"device={str(asked)!r} was asked for, but this host shows {gpus} GPUs{_advice()}. "
            "Otherwise use device='cpu'."
        )
    if wants_own and local_size > gpus and not _is_bound(gpus, local_size):
        raise ValueError(
            f"This host has {local_size} ranks but {gpus} GPUs, and each rank needs its own. Start at most "
            f"{gpus} (torchrun --nproc-per-node={gpus}), or pass device='cpu'. If the launcher shows each "
            "rank only its own GPU, pass device='cuda:0'."
        )


def choose(asked: torch.device | None, local_rank: int, local_size: int, alone: bool) -> torch.device:
    """The local rank's GPU where there is one, else the CPU. A GPU is made the current one."""
    check_enough_gpus(asked, local_size)
    device = asked or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type != "cuda":
        return device
    if alone and asked is None and (gpus := torch.cuda.device_count()) > 1:
        warn(
            f"This process uses 1 of {gpus} GPUs. To use them all, start it with "
            f"`torchrun --nproc-per-node={gpus} your_script.py`. To keep to one, pass device='cuda:0'."
        )
    own = 0 if _is_bound(torch.cuda.device_count(), local_size) else local_rank
    device = torch.device("cuda", own if device.index is None else device.index)
    torch.cuda.set_device(device)
    return device


def refuse_shared_gpus(device: torch.device, comm: Communicator, can_use_gloo: bool) -> None:
    """Called by every rank. NCCL would find out only at its first transfer."""
    identity = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
    everyones = comm.gather_values(identity, "get_strategy()'s GPUs")
    if shared := next((each for each, users in Counter(everyones).items() if users > 1), None):
        ranks = [rank for rank, each in enumerate(everyones) if each == shared]
        raise ValueError(
            f"{SHARED_GPU}, but {name_ranks(ranks)} are on the same one. Leave out device=, so that each "
            "takes its local rank's, and check CUDA_VISIBLE_DEVICES."
            + " To share a GPU, pass transport='gloo'."
            * can_use_gloo
        )


def backend(device: torch.device, transport: str = "auto") -> str:
    """For torch.distributed's default group."""
    return (
        "cpu:gloo,cuda:nccl"
        if device.type == "cuda" and transport != "gloo" and dist.is_nccl_available()
        else "gloo"
    )
