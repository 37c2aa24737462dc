"""A strategy's settings: from the argument, else from TORCHDIST_<NAME>, else the default."""

import os
from collections.abc import Callable, Iterable, Mapping
from configparser import ConfigParser
from typing import Any, NamedTuple

import torch

from torchdist.arguments import keyword
from torchdist.arguments import variable as read_variable
from torchdist.cluster import tokens
from torchdist.cluster.variables import is_whole
from torchdist.collectives.group import check_transport
from torchdist.collectives.peers import check_timeout


def _device(value: Any) -> torch.device:
    try:
        device = torch.device(value.strip().lower() if isinstance(value, str) else value)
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
    if (found := ConfigParser.BOOLEAN_STATES.get(str(value).lower())) is None:
        raise ValueError(f"{value!r} is neither on nor off. Use true or false.")
    return found


def _whole(low: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not is_whole(text := str(value), low, 999999):
            raise ValueError(f"{value!r:.40} is not a whole number from {low} to 999999.")
        return int(text)

    return parse


def _consistency(value: Any) -> str | int:
    if isinstance(value, str) and keyword(value) in ("sync", "async"):
        return str(keyword(value))
    try:
        return _whole(0)(value)
    except ValueError:
        raise ValueError(
            f"Unknown consistency {value!r:.40}. Use 'sync', 'async', or the steps that a worker may be "
            "ahead."
        ) from None


def _rpc(value: Any) -> str:
    if keyword(value) not in ("zmq", "torch"):
        raise ValueError(f"Unknown rpc {value!r:.40}. Use 'zmq' or 'torch'.")
    return str(keyword(value))


class Option(NamedTuple):
    """How to check one setting, and its flag's help."""

    parse: Callable[[Any], Any]
    help: str


OPTIONS = {
    "device": Option(_device, "cpu, cuda or cuda:N (default: the local rank's GPU, if there is one)"),
    "transport": Option(check_transport, "auto, shm, gloo or nccl"),
    "timeout": Option(_seconds, "seconds that a rank waits for the others (default: 1800)"),
    "defrag": Option(_switch, "whether run() recovers from fragmented GPU memory"),
    "audit": Option(_switch, "whether the replicas' weights and buffers are compared now and then"),
    "tensor_parallel": Option(_whole(1), "ranks in each replica, which split its layers"),
    "min_replicas": Option(_whole(1), "train on through lost ranks while this many are left"),
    "join": Option(os.fspath, "join the live job whose checkpoints are in this directory"),
    "num_ps": Option(_whole(0), "number of parameter servers"),
    "replicas_per_worker": Option(_whole(1), "replicas in each worker, or each TF_CONFIG task"),
    "consistency": Option(_consistency, "sync, async, or the steps that a worker may be ahead"),
    "rpc": Option(_rpc, "how workers reach the servers: zmq or torch"),
    "token": Option(str, "the servers' secret"),
    "snapshot_dir": Option(str, "where servers keep their snapshots"),
    "tpu": Option(str, "the TPU's name, or local"),
}


COMMON = ("device", "timeout", "defrag", "audit")


def variable(option: str) -> str:
    return f"TORCHDIST_{option.upper()}"


def _from_environment(option: str) -> str:
    # A secret's quotes may be a part of it.
    return tokens.given() if option == "token" else read_variable(variable(option))


def refuse_unknown(arguments: Mapping[str, Any]) -> None:
    if unknown := sorted(arguments.keys() - OPTIONS.keys()):
        raise ValueError(f"Unknown option {unknown[0]!r}. The options are: {', '.join(OPTIONS)}.")


def refuse_foreign(strategy: str, accepted: tuple[str, ...], given: Iterable[str]) -> None:
    if foreign := sorted(set(given) - set(accepted)):
        raise ValueError(f"{strategy} has no option {foreign[0]!r}. Its options are: {', '.join(accepted)}.")


def resolve(accepted: tuple[str, ...], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The checked value of each accepted option that is set."""
    settings = {}
    for option in accepted:
        if arguments.get(option) is not None:
            try:
                settings[option] = OPTIONS[option].parse(arguments[option])
            except ValueError as error:
                raise ValueError(str(error) if option in str(error) else f"{option}: {error}") from None
        elif text := _from_environment(option):
            try:
                settings[option] = OPTIONS[option].parse(text)
            except ValueError as error:
                raise ValueError(f"{variable(option)} is not valid. {error}") from None
    return settings


def is_elastic(settings: Mapping[str, Any]) -> bool:
    return settings.get("min_replicas") is not None or settings.get("join") is not None
