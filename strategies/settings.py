"""A strategy's settings: from the argument, else from TORCHDIST_<NAME>, else the default."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from torchdist.collectives.group import check_timeout, check_transport


def _device(value: Any) -> torch.device:
    try:
        device = torch.device(value)
    except (RuntimeError, TypeError):
        raise ValueError(f"Unknown device {value!r}. Use 'cpu', 'cuda' or 'cuda:N'.") from None
    return device


def _seconds(value: Any) -> float:
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        number = value
    return check_timeout(number)


def _switch(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{value!r} is neither on nor off. Use true or false.")
    return word in ("1", "true", "yes", "on")


class Option(NamedTuple):
    parse: Callable[[Any], Any]
    help: str


OPTIONS = {
    "device": Option(_device, "cpu, cuda or cuda:N (default: the local rank's GPU, if there is one)"),
    "transport": Option(check_transport, "auto, shm, gloo or nccl"),
    "timeout": Option(_seconds, "seconds that a rank waits for the others (default: 1800)"),
    "defrag": Option(_switch, "whether run() recovers from fragmented GPU memory"),
    "num_ps": Option(str, "number of parameter servers"),
    "replicas_per_worker": Option(str, "replicas in each worker of a parameter-server job"),
    "consistency": Option(str, "sync, async, or the steps that a worker may be ahead"),
    "rpc": Option(str, "how workers reach the servers"),
    "token": Option(str, "the servers' secret"),
    "snapshot_dir": Option(str, "where servers keep their snapshots"),
    "tpu": Option(str, "the TPU's name, or local"),
}


def variable(option: str) -> str:
    return f"TORCHDIST_{option.upper()}"


def refuse_unknown(arguments: Mapping[str, Any]) -> None:
    if unknown := sorted(arguments.keys() - OPTIONS.keys()):
        raise ValueError(f"Unknown option {unknown[0]!r}. The options are: {', '.join(OPTIONS)}.")


def resolve(accepted: tuple[str, ...], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The checked value of each accepted option that is set."""
    settings = {}
    for option in accepted:
        if arguments.get(option) is not None:
            settings[option] = OPTIONS[option].parse(arguments[option])
        elif text := os.environ.get(variable(option), "").strip():
            try:
                settings[option] = OPTIONS[option].parse(text)
            except ValueError as error:
                raise ValueError(f"{variable(option)} is not valid. {error}") from None
    return settings
