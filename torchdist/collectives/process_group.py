"""Our collectives as a torch.distributed process group, for FSDP2 and DTensor. So their waits end too."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchdist import context
from torchdist.collectives.flat import FlatCalls
from torchdist.collectives.mesh import Mesh
from torchdist.raw import dense

_BACKEND = "torchdist"
_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}

_c10d: Any = torch._C._distributed_c10d
_Base: Any = dist.ProcessGroup  # its stubs have other signatures than those by which C++ calls a subclass

_groups: dict[tuple[int, ...], "ProcessGroup"] = {}


def _op(options: Any) -> str:
    op = getattr(options, "reduceOp", dist.ReduceOp.SUM)
    for name, ours in _OPS.items():
        if op == getattr(dist.ReduceOp, name):
            return ours
    raise ValueError(f"A torchdist process group reduces only by {', '.join(_OPS)}.")


def _done(value: Any) -> dist.Work:
    """On a GPU the stream has been told to wait, which is all that waiting for a Work would do."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    work: dist.Work = _c10d._create_work_from_future(future)  # a Work has no public maker
    return work


@contextlib.contextmanager
def _writing(tensor: Tensor) -> Iterator[Tensor]:
    """A contiguous stand-in for an output."""
    yield (flat := dense(tensor))
    if flat.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(flat)


class ProcessGroup(_Base):  # type: ignore[misc]
    """Passes each call to the current strategy's communicator for its ranks.

    It keeps no connection, since DTensor's caches hand back the groups of any mesh that looks alike.
    """

    def __init__(self, ranks: tuple[int, ...], rank: int, name: str) -> None:
        super().__init__(rank, len(ranks))
        self._ranks, self._name = ranks, name
        self.subject: str | None = None  # what an all-reduce is of, in errors and in the check

    def getBackendName(self) -> str:
        return _BACKEND

    def getGroupName(self) -> str:
        return self._name

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def _calls(self) -> FlatCalls:
        if (mesh := context.find(Mesh)) is None:
            raise RuntimeError(
                "This DTensor needs its strategy, which is closed. Close it after the last use."
            )
        return mesh.among(self._ranks)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        for tensor in tensors:
            with _writing(tensor) as flat:
                self._calls.all_reduce(flat, _op(opts), self.subject or "an all-reduce of device_mesh")
        return _done(tensors)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        with _writing(output) as flat:
            self._calls.all_gather(flat, dense(input), "an all-gather of device_mesh")
        return _done([output])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        with _writing(output) as flat:
            self._calls.reduce_scatter(flat, dense(input), _op(opts), "a reduce-scatter of device_mesh")
        return _done([output])

    def _each(
        self, call: Callable[..., Any], outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        for output, source in zip(outputs, inputs, strict=True):
            call(output, source, opts)
        return _done(outputs)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        return self._each(self.all_gather_single, outputs, inputs, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        return self._each(self.reduce_scatter_single, outputs, inputs, opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        for parts, own in zip(outputs, inputs, strict=True):
            self.all_gather_single(everyones := own.new_empty(self.size(), *own.shape), own)
            for part, theirs in zip(parts, everyones, strict=True):
                part.detach().copy_(theirs)
        return _done(outputs)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> dist.Work:
        return self._each(self.reduce_scatter_single, outputs, list(map(torch.stack, inputs)), opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        for tensor in tensors:
            with _writing(tensor) as flat:
                self._calls.broadcast(flat, opts.rootRank if opts else 0, "a broadcast of device_mesh")
        return _done(tensors)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> dist.Work:
        root, nothing = opts.rootRank if opts else 0, outputs[0].new_empty(0)
        parts = [part.reshape(-1) for part in inputs[0]] if self.rank() == root else [nothing] * self.size()
        own = self._calls.comm.all_to_all(parts, "a scatter of device_mesh")[root]
        outputs[0].detach().copy_(own.view_as(outputs[0]))
        return _done(outputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> dist.Work:
        parts = dense(input).split(input_sizes) if input_sizes else dense(input).tensor_split(self.size())
        output.detach().copy_(torch.cat(self._calls.comm.all_to_all(parts, "an all-to-all of device_mesh")))
        return _done([output])

    def barrier(self, opts: Any = None) -> dist.Work:
        self._calls.comm.barrier("a barrier of device_mesh")
        return _done([])

    # The names that other versions of torch call.
    allreduce_coalesced = allreduce
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _create(options: Any, _: object) -> ProcessGroup:
    ranks = tuple(options.global_ranks_in_group) or tuple(range(options.group_size))
    return ProcessGroup(ranks, options.group_rank, options.group_id)


def of(ranks: Sequence[int]) -> ProcessGroup:
    """The group of those ranks, this one among them. It does not block, and needs torch's default group."""
    if _BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(_BACKEND, _create, extended_api=True, devices=["cpu", "cuda"])
    with contextlib.suppress(KeyError, ValueError):  # it has gone with an earlier default group
        dist.get_process_group_ranks(_groups[tuple(ranks)])
        return _groups[tuple(ranks)]
    group: ProcessGroup = dist.new_group(list(ranks), backend=_BACKEND, use_local_synchronization=True)
    _groups[tuple(ranks)] = group
    return group
