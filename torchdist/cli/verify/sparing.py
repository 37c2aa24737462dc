"""Keeps the user's script off the user's checkpoints, in a process of `verify`."""

import builtins
import functools
import inspect
import io
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torchdist.checkpoint import Checkpointer, access, rescue
from torchdist.checkpoint.writing import Writer
from torchdist.strategies import settings

_CHECKPOINT = re.compile(r"\.(pth?|pkl|pickle|safetensors)\b|ckpt|checkpoint", re.IGNORECASE)
_LOOKED_AT = 1000  # of a folder's entries


def _absolute(target: Any) -> str | None:
    return os.path.abspath(os.fsdecode(target)) if isinstance(target, str | os.PathLike) else None


def _intercept(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    plain = getattr(owner, name)
    setattr(owner, name, functools.wraps(plain)(lambda *args, **kwargs: replacement(plain, *args, **kwargs)))


class _Scratch:
    """What the script saves goes to a scratch folder, and is read back from there."""

    def __init__(self, folder: Path) -> None:
        self._folder = tempfile.mkdtemp(dir=folder)
        self._ours = str(folder)
        self._moved: dict[str, str] = {}
        self._numbers = itertools.count()

    def _is_checkpoint(self, target: Any) -> bool:
        """Whether it is one by its name or by what the script did with it, or is a folder that holds one."""
        if (path := _absolute(target)) is None or path.startswith(self._ours):
            return False
        inside = itertools.islice(Path(path).rglob("*"), _LOOKED_AT) if os.path.isdir(path) else ()
        return any(Path(each).is_relative_to(path) for each in self._moved) or any(
            _CHECKPOINT.search(each.name) for each in itertools.chain([Path(path)], inside)
        )

    def _place(self, target: Any, writes: bool) -> Any:
        if (path := _absolute(target)) is None or path.startswith(self._ours):
            return target
        if writes:
            self._moved[path] = os.path.join(self._folder, str(next(self._numbers)))
        return self._moved.get(path, target)

    def save_or_load(
        self, index: int, writes: bool, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        call = inspect.signature(plain).bind(*args, **kwargs)
        name = list(call.signature.parameters)[index]
        call.arguments[name] = self._place(call.arguments[name], writes)
        return plain(*call.args, **call.kwargs)

    def open(
        self, plain: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if "b" in mode and ("r" in mode or self._is_checkpoint(file)):
            file = self._place(file, "r" not in mode)
        return plain(file, mode, *args, **kwargs)

    def copy_or_move(
        self, plain: Callable[..., Any], /, src: Any, dst: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # A download that is moved to a new name overwrites nothing.
        if not (self._is_checkpoint(src) or (self._is_checkpoint(dst) and os.path.isfile(dst))):
            return plain(src, dst, *args, **kwargs)
        self._moved[os.path.abspath(dst)] = self._place(src, False)
        return dst

    def remove(self, plain: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
        is_spared = kwargs.get("dir_fd") is None and self._is_checkpoint(path)
        return None if is_spared else plain(path, *args, **kwargs)


def spare_checkpoints(folder: Path) -> None:
    """Nothing is restored, and no checkpoint is written, replaced or removed."""
    scratch = _Scratch(folder)
    for name in ("restore", "save"):
        _intercept(Checkpointer, name, lambda *args, **kwargs: False)
    _intercept(rescue, "save_last_step", lambda *args: None)
    _intercept(settings, "is_elastic", lambda *args: False)
    _intercept(Writer, "claim", lambda *args: True)
    _intercept(access, "probe", lambda *args: None)
    for owner, saves, loads in ((torch, "save", "load"), (safetensors.torch, "save_file", "load_file")):
        _intercept(owner, saves, functools.partial(scratch.save_or_load, 1, True))
        _intercept(owner, loads, functools.partial(scratch.save_or_load, 0, False))
    for owner, names, replacement in (
        (builtins, ["open"], scratch.open),
        (io, ["open"], scratch.open),
        (os, ["rename", "replace"], scratch.copy_or_move),
        (shutil, ["copy", "copy2", "copyfile", "copytree", "move"], scratch.copy_or_move),
        (os, ["remove", "unlink"], scratch.remove),
        (shutil, ["rmtree"], scratch.remove),
    ):
        for name in names:
            _intercept(owner, name, replacement)
