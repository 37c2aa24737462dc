"""`strategy.building()`: parameters live in a temporary file, one for each host, not in any rank's memory.

Every rank runs the constructor, from the chief's random numbers. The first rank of each host keeps what it
writes, in the file. The others' writes are thrown away as they go, and in the end they map that file too.
"""

import contextlib
import ctypes
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch import Tensor, nn

from torchdist import environment
from torchdist.collectives.mesh import Mesh
from torchdist.embedding.tables import Table
from torchdist.errors import ReplicaMismatchError
from torchdist.patches import Change, Patches
from torchdist.strategies.common.sharded.replica import share_draws

_LEAST_BYTES = 64 << 10  # smaller parameters stay where they are
_ARENA_BYTES = 1 << 30  # each mapping holds a descriptor, so there are few
_TRIM_SECONDS = 0.01
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # or Transformers' threads convert most of a model ahead of time


def _tensor_in(memory: mmap.mmap, offset: int, like: Tensor) -> Tensor:
    """Its pages are given back as soon as it is dropped."""
    view = memoryview(memory)[offset : offset + like.nbytes]
    weakref.finalize(view, memory.madvise, mmap.MADV_DONTNEED, offset, like.nbytes).atexit = False
    return torch.frombuffer(view, dtype=like.dtype).as_strided(
        like.shape, torch.empty_like(like, device="meta").stride()
    )


class _Spill:
    """Moves parameters out of this process's own memory."""

    def __init__(self, file: IO[bytes] | None) -> None:
        """With no file, what is written to them is lost."""
        self._file = file
        self._arenas: list[tuple[int, mmap.mmap]] = []  # each with its offset in the file
        self._end = 0
        # In the order made, which is the same on every rank. With the address and the offset of each.
        self.moved: list[tuple[weakref.ref[Tensor], int, int]] = []
        self._numbers: dict[int, int] = {}  # places in that list, by id

    def _room(self, size: int) -> tuple[int, mmap.mmap]:
        if not self._arenas or self._end + size > self._arenas[-1][0] + len(self._arenas[-1][1]):
            length = max(size, _ARENA_BYTES)
            if self._file is None:
                memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
            else:
                self._file.truncate(self._end + length)
                memory = mmap.mmap(self._file.fileno(), length, offset=self._end)
            self._arenas.append((self._end, memory))
        if self._file is not None and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self._file.fileno(), self._end, size)  # or a full disk would be a SIGBUS
            except OSError as error:
                raise OSError(
                    f"building() keeps the model in {tempfile.gettempdir()}, which has no room ({error}). "
                    "Set TMPDIR to a disk that can hold it."
                ) from None
        return self._arenas[-1]

    def move(self, parameter: Tensor | None) -> None:
        is_plain = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.layout == torch.strided
        if parameter is None or not is_plain or parameter.nbytes < _LEAST_BYTES:
            return
        number = self._numbers.get(id(parameter))
        if number is None or self.moved[number][0]() is not parameter:
            number = self._numbers[id(parameter)] = len(self.moved)
            self.moved.append((weakref.ref(parameter), 0, 0))
        if self.moved[number][1] != parameter.data_ptr():
            size = -(-parameter.nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
            start, memory = self._room(size)
            mapped = _tensor_in(memory, self._end - start, parameter)
            parameter.data = mapped if self._file is None else mapped.copy_(parameter.detach())
            self.moved[number] = self.moved[number][0], mapped.data_ptr(), self._end
            self._end += size

    def trim(self, is_over: threading.Event) -> None:
        """The file keeps what its pages held. glibc would keep the memory that parameters have left."""
        trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)
        while not is_over.wait(_TRIM_SECONDS):
            trim_heap(0)
            for _, memory in list(self._arenas):
                memory.madvise(mmap.MADV_DONTNEED)

    def live(self) -> dict[int, Tensor]:
        found = {number: reference() for number, (reference, _, _) in enumerate(self.moved)}
        return {number: each for number, each in found.items() if each is not None and each.is_cpu}


@contextlib.contextmanager
def _spilling(spill: _Spill) -> Iterator[None]:
    """Wherever a parameter gets new memory: when it is registered, copied or converted."""
    patches, is_over = Patches(), threading.Event()
    plain_copy, plain_apply = nn.Parameter.__deepcopy__, nn.Module._apply

    def on_registering(module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if not isinstance(module, Table):  # each rank has rows of its own
            spill.move(parameter)

    def copying(parameter: nn.Parameter, memo: dict[int, Any]) -> Any:
        spill.move(twin := plain_copy(parameter, memo))
        return twin

    def converting(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = plain_apply(module, *args, **kwargs)
        for name, parameter in module.named_parameters(recurse=False):
            on_registering(module, name, parameter)
        return result

    patches.hook(
        Change.BUILDING, None, nn.modules.module.register_module_parameter_registration_hook(on_registering)
    )
    patches.set(Change.BUILDING, nn.Parameter, "__deepcopy__", copying)
    patches.set(Change.BUILDING, nn.Module, "_apply", converting)
    trimmer = threading.Thread(target=spill.trim, args=(is_over,), name="torchdist-building", daemon=True)
    trimmer.start()
    try:
        with environment.setting(environment.unchosen({_ONE_AT_A_TIME: "1"})):
            yield
    finally:
        is_over.set()
        trimmer.join()
        patches.undo()


def _map_leaders(spill: _Spill, path: str, offsets: dict[int, list[Any]]) -> str | None:
    """Privately, so that a later change by one rank does not reach the others. Returns any misfit."""
    if not offsets:
        return None
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ | mmap.PROT_WRITE)
    for number, parameter in spill.live().items():
        if number in offsets:  # or the leader has collected it already
            offset, form = offsets[number]
            if form != _form(parameter):
                return f"a parameter of {_form(parameter)} where its host's first rank has one of {form}"
            parameter.data = _tensor_in(memory, offset, parameter)
    return None


def _form(parameter: Tensor) -> str:
    return f"{parameter.dtype}{list(parameter.shape)}"


@contextlib.contextmanager
def building(mesh: Mesh, device: torch.device) -> Iterator[None]:
    comm = mesh.step
    comm.check_allowed("building()")
    if comm.size == 1 and mesh.guest is None:
        yield
        return
    hosts = mesh.step_hosts
    leader = hosts.index(hosts[comm.rank]) if os.path.isdir("/proc/self/fd") else comm.rank
    share_draws(comm, device)
    with tempfile.TemporaryFile() if leader == comm.rank else contextlib.nullcontext() as file:
        try:
            with _spilling(spill := _Spill(file)):
                yield
            for parameter in spill.live().values() if file else ():
                spill.move(parameter)  # in case its `.data` was replaced
        except BaseException as error:
            if not isinstance(error, GeneratorExit):
                comm.fail("building()", error)
            raise
        offsets = {number: [spill.moved[number][2], _form(each)] for number, each in spill.live().items()}
        offer = [f"/proc/{os.getpid()}/fd/{file.fileno()}", offsets] if file else None
        path, offsets = comm.gather_values(offer, "the end of building()")[leader]
        # This call also keeps the file open until all have mapped it.
        for rank, fault in enumerate(comm.gather_values(_map_leaders(spill, path, offsets), "building()")):
            if fault is not None:
                raise ReplicaMismatchError(
                    f"Inside building(), rank {rank} has made {fault}. Build the same models, in the same "
                    "order, on every rank.",
                    [rank],
                )
        share_draws(comm, device)
