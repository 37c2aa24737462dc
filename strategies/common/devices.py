"""Which device a replica gets."""

import torch
import torch.distributed as dist

from torchdist.callsite import warn


def check_enough_gpus(asked: torch.device | None, local_size: int) -> None:
    wants_own = asked == torch.device("cuda") or (asked is None and torch.cuda.is_available())
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if asked is not None and asked.type == "cuda" and (asked.index or 0) >= gpus:
        raise ValueError(
            f"device={str(asked)!r} was asked for, but this host shows {gpus} GPUs. Use device='cpu'."
        )
    if wants_own and local_size > gpus:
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
    device = torch.device("cuda", local_rank if device.index is None else device.index)
    torch.cuda.set_device(device)
    return device


def backend(device: torch.device, transport: str = "auto") -> str:
    """For torch.distributed's default group."""
    return (
        "cpu:gloo,cuda:nccl"
        if device.type == "cuda" and transport != "gloo" and dist.is_nccl_available()
        else "gloo"
    )
