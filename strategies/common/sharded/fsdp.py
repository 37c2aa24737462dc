"""The private parts of FSDP2 that torchdist needs, all in one place.

FSDP2 shards, gathers, prefetches and reduces. We take over when it does so, because its own hooks assume that
the model is entered through its root's `forward`, and that every rank's graph is the same.
"""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchdist import regions
from torchdist.raw import local


def is_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _groups_of(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    return getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]


def _record_of(unit: nn.Module, sharded: Tensor) -> Any:
    groups = filter(None, _groups_of(unit))
    return next(each for group in groups for each in group.fsdp_params if each.sharded_param is sharded)


def shard(unit: nn.Module, parameters: list[Tensor], grid: Any) -> list[tuple[Tensor, Tensor]]:
    """`fully_shard`, for only those parameters. Returns each with the sharded one that has replaced it."""
    from torch.distributed.fsdp import fully_shard

    places = collections.defaultdict[Tensor, list[tuple[nn.Module, str]]](list)
    for module in unit.modules():
        for name, each in module.named_parameters(recurse=False, remove_duplicate=False):
            places[each].append((module, name))
    others: Any = set(places).difference(parameters)
    fully_shard(unit, mesh=grid, ignored_params=others)
    pairs = []
    for old in parameters:
        missed = [(module, name) for module, name in places[old] if getattr(module, name) is old]
        new = next(getattr(*place) for place in places[old] if place not in missed)
        for module, name in missed:  # FSDP2 does not look for ties inside inner units
            inner = _record_of(unit, new)
            inner._module_info.shared_modules.append(module)
            inner._module_info.shared_param_names.append(name)
            inner._setattr_on_modules(new)
        pairs.append((old, new))
    return pairs


def dissolve(unit: Any) -> None:
    """Undo `fully_shard`, which may then be called again. The module keeps its DTensors."""
    from torch.distributed import _composable_state
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed.fsdp import fully_shard

    for group in filter(None, _groups_of(unit)):
        for handle in (
            *group._module_to_pre_save_state_dict_hook_handle.values(),
            *group._module_to_pre_load_state_dict_hook_handle.values(),
            *(each._post_load_hook_handle for each in group.fsdp_params),
        ):
            handle.remove()
        for each in group.fsdp_params:
            each._sharded_param_data = None  # its record lasts until a garbage collection
    del _composable_state._module_state_mapping[unit]
    del vars(unit)[STATE_KEY][vars(fully_shard)["__wrapped__"]], vars(unit)[REGISTRY_KEY]["fully_shard"]
    unit.__class__ = type(unit).__bases__[1]


def graft(unit: nn.Module, fresh: Any, kept: Any, device: torch.device) -> None:
    """Have a DTensor that others refer to take a new one's place and shape. It is left full of NaN."""
    inner, rows = _record_of(unit, fresh), len(local(fresh))
    padded = torch.zeros(inner.padded_sharded_param_size, dtype=kept.dtype, device=device)
    kept._spec, kept._local_tensor = (
        fresh._spec,
        padded[:rows].fill_(torch.nan if kept.is_floating_point() else 0),
    )
    inner.sharded_param, inner._sharded_param_data = kept, padded.view(-1)
    inner._setattr_on_modules(kept)


def shrink(unit: nn.Module, sharded: Any) -> None:
    """Leave a shard one element of memory, which is enough for FSDP2 to start."""
    sharded._local_tensor = local(sharded).new_zeros(()).expand(local(sharded).shape)
    _record_of(unit, sharded)._sharded_param_data = local(sharded).view(-1)


_PLAIN_DATA: Any = Tensor.data


class _Gathered(nn.Parameter):
    """A whole weight that notes each use of `.data`, since a write through that leaves no other sign."""

    is_touched = False

    @property
    def data(self) -> Tensor:
        self.is_touched = True
        found: Tensor = _PLAIN_DATA.__get__(self)
        return found

    @data.setter
    def data(self, value: Tensor) -> None:
        self.data.copy_(value)  # its memory is where FSDP2 gathers it


class Slot:
    """One sharded parameter, and the whole one that stands in its place while it is gathered."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.name: str = inner._param_fqn
        self.sharded: Tensor = inner.sharded_param
        self._version = 0
        self._home: tuple[Any, ...] = ()  # the storage, offset, shape and strides that FSDP2 gathers into

    @property
    def holders(self) -> list[nn.Module]:
        return [self._inner._module_info.module, *self._inner._module_info.shared_modules]

    @property
    def whole(self) -> Tensor | None:
        found: Tensor | None = getattr(self._inner, "_unsharded_param", None)
        return found

    @property
    def has_gradient(self) -> bool:
        return self.whole is not None and self.whole.grad is not None

    def show(self, is_whole: bool) -> None:
        self._inner._setattr_on_modules(self.whole if is_whole else self.sharded)

    def watch(self) -> None:
        """Until `keep_edits`."""
        if (whole := self.whole) is not None:
            self._version = whole._version
            if type(whole) is nn.Parameter:
                whole.__class__ = _Gathered
            if not self._home and type(whole) is _Gathered:
                self._home = whole.untyped_storage(), whole.storage_offset(), whole.shape, whole.stride()

    def _bring_home(self, whole: Tensor) -> None:
        """cuDNN's RNNs move their weights into one chunk, where no later gather would reach them."""
        if self._home and whole.untyped_storage() is not self._home[0]:
            _PLAIN_DATA.__set__(whole, whole.new_empty(0).set_(*self._home).copy_(whole.data))

    def keep_edits(self) -> bool:
        """Copy what has been written to the whole weight into this rank's shard. Returns whether any was."""
        if (whole := self.whole) is None:
            return False
        self._bring_home(whole)
        if not (vars(whole).pop("is_touched", False) or whole._version != self._version):
            return False
        own, dim = local(self.sharded).detach(), self._inner.fsdp_placement.dim
        values, info = local(whole).detach(), self._inner.mesh_info
        start = regions.chunk(range(values.shape[dim]), info.shard_mesh_rank, info.shard_mesh_size).start
        values = values.narrow(dim, start, own.shape[dim])
        own.copy_(own.where(values == own.to(values.dtype), values))  # it may have been gathered in 16 bits
        return True

    def is_in(self, tensor: Tensor) -> bool:
        whole, held = self.whole, local(tensor)
        if whole is None or held.layout != torch.strided:
            return False
        return held.untyped_storage() is local(whole).untyped_storage()

    def borrowers(self) -> int:
        """A count that rises with each tensor that shares the whole weight's memory."""
        whole = self.whole
        return 0 if whole is None else torch._C._storage_Use_Count(local(whole).untyped_storage()._cdata)

    def fault(self) -> str | None:
        """What has been done to it that FSDP2 would undo or overlook."""
        inner, place = self._inner, self._inner._module_info
        if place.module._parameters.get(place.param_name) is not self.sharded:
            return "replaced"
        if len(self.sharded._backward_hooks or ()) > 1 or self.sharded._post_accumulate_grad_hooks:
            return "given a gradient hook, which would never be called,"
        if local(self.sharded).untyped_storage() is not inner._sharded_param_data.untyped_storage():
            inner.reset_sharded_param()  # it was converted there and back
        return "converted" if self.sharded.dtype != inner.orig_dtype else None

    def hollow(self) -> None:
        """Writes to it then do nothing, and reads raise."""
        self._inner.sharded_param._local_tensor = local(self.sharded).to("meta")

    def gather_as(self, dtype: torch.dtype) -> None:
        if self.whole is None and self._inner.param_dtype is None:
            self._inner.param_dtype = dtype

    def hand_in(self, dtype: torch.dtype | None) -> None:
        """Its gradient, or else zeros. All of a unit's must have one dtype, which its weights need not."""
        whole = self.whole
        assert whole is not None
        gradient = torch.zeros_like(whole, dtype=dtype) if whole.grad is None else whole.grad
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        whole.grad, self._inner.unsharded_accumulated_grad = None, gradient.to(dtype or gradient.dtype)

    def forget_gradient(self) -> None:
        self._inner.unsharded_accumulated_grad = None
        if self.whole is not None:
            self.whole.grad = None


class _Carrier:
    """What `set_custom_all_gather` and `set_custom_reduce_scatter` take."""

    def __init__(self, transfer: Callable[[Tensor, Tensor], None]) -> None:
        self._transfer = transfer

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        self._transfer(output_tensor, input_tensor)


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(each is None or _is_immutable(each) for each in value)
    return isinstance(value, Tensor)


class State:
    """FSDP2's record of one unit."""

    def __init__(self, module: Any) -> None:
        self._state = state = module._get_fsdp_state()
        state._lazy_init()  # so outer units must come first
        if len(groups := _groups_of(module)) > 1:
            raise ValueError("A unit of fully_shard has parameters on several meshes. Give it only one.")
        self._group = groups[0]
        self.modules: tuple[nn.Module, ...] = state._modules
        self.slots = [Slot(each) for each in (self._group.fsdp_params if self._group else ())]
        self.tree: object = state._state_ctx  # the same for all the units under one root
        self._keep_final_callback()

    def ranks(self) -> tuple[list[int], list[int]]:
        """Those that share a copy of its weights, and those that hold this rank's shard of each copy."""
        info, ranks_of = self._group.mesh_info, torch.distributed.get_process_group_ranks
        groups = (getattr(info, f"{kind}_process_group", None) for kind in ("shard", "replicate"))
        shards, copies = (
            [torch.distributed.get_rank()] if each is None else ranks_of(each) for each in groups
        )
        return shards, copies

    def remove_hooks(self) -> None:
        self._state._pre_forward_hook_handle.remove()
        self._state._post_forward_hook_handle.remove()

    def route(
        self, gather: Callable[[Tensor, Tensor], None], reduce: Callable[[Tensor, Tensor], None], copies: Any
    ) -> None:
        """Have the transfers made by these functions, and by that process group between HSDP's copies."""
        group = self._group
        group._all_gather_comm, group._reduce_scatter_comm = _Carrier(gather), _Carrier(reduce)
        group.force_sum_reduction_for_comms = True
        if hasattr(group.mesh_info, "replicate_process_group"):
            group.mesh_info.replicate_process_group = copies

    def intercept(self, name: str, around: Callable[..., None]) -> None:
        """`around` gets the plain `pre_backward`, `post_backward` or `reshard`, and then its arguments."""
        plain = getattr(self._group, name)
        setattr(self._group, name, functools.partial(around, plain))

    def before_forward(self, args: Any, kwargs: Any) -> Any:
        """FSDP2 would copy a list or a dict that the module may change, so it is not shown those."""
        if torch.is_inference_mode_enabled():  # its buffers outlast this call
            with torch.inference_mode(False), torch.no_grad():
                return self.before_forward(args, kwargs)
        if self._state._mp_policy.param_dtype is not None:  # the user's policy has it convert them
            return self._state._pre_forward(self.modules[0], args, kwargs)
        given = {**dict(enumerate(args)), **kwargs}
        shown = {key: value for key, value in given.items() if _is_immutable(value)}
        wrapped = self._state._pre_forward(self.modules[0], tuple(shown.values()), {})[0]
        given.update(zip(shown, wrapped, strict=True))
        return tuple(given.pop(place) for place in range(len(args))), given

    def before_backward(self, *_: object) -> None:
        self._state._pre_backward(None)

    def await_edits(self) -> None:
        """Have the next gather wait for what the current stream does to the shards."""
        context = self._state._comm_ctx
        for stream in (context.all_gather_copy_in_stream, context.all_gather_stream):
            stream.wait_stream(self._state._device_handle.current_stream())

    def after_forward(self, output: Any) -> Any:
        return self._state._post_forward(self.modules[0], (), output)

    @property
    def is_gathered(self) -> bool:
        return self._group is not None and not self._group.is_sharded

    @property
    def has_one_dtype(self) -> bool:
        """Whether its trained weights are all gathered as one, as they are under a policy of the user's."""
        return (
            len(
                {
                    each.whole.dtype
                    for each in self.slots
                    if each.whole is not None and each.sharded.requires_grad
                }
            )
            < 2
        )

    def divide_by(self, factor: float) -> None:
        """At the next reduction, which also takes the dtypes of weights that have been unfrozen."""
        self._group.gradient_divide_factor = factor
        self._group.reduce_grads = self._group.all_reduce_grads = True
        self._group._orig_dtype = next(
            each.sharded.dtype for each in self.slots if each.sharded.requires_grad
        )

    def release(self) -> None:
        if self._group is not None:
            self._group._to_sharded()

    def rest(self) -> None:
        """It may be run again in this backward pass, as checkpointing does."""
        for each in filter(None, (self._state, self._group)):
            each._training_state = type(self._state._training_state).IDLE

    def _keep_final_callback(self) -> None:
        """FSDP2 would queue it on the first pass that it sees, which may be a reentrant checkpoint's."""
        self._state._state_ctx.post_backward_final_callback_queued = True

    def finish_tree(self) -> None:
        """Reduce what is left of every unit under its root, and have the stream wait for all of it."""
        self._state._root_post_backward_final_callback()
        self._keep_final_callback()

    def abandon(self) -> None:
        """After an exception in the middle of a pass. A GPU may still be writing to what is dropped here."""
        current = self._state._device_handle.current_stream()
        for kind in ("all_gather_copy_in", "all_gather", "reduce_scatter", "all_reduce"):
            current.wait_stream(getattr(self._state._comm_ctx, f"{kind}_stream"))
        self.rest()
        self._state._state_ctx.iter_forward_root = None
        if self._group is not None:
            self._group._all_gather_result = None
            self._group._post_forward_indices.clear()
        for slot in self.slots:
            slot.forget_gradient()
            slot.show(is_whole=False)
        self.release()


def states_in(model: nn.Module, root: nn.Module | None = None) -> Iterator[tuple[str, State]]:
    """Each unit's, with its name, from the outside in. `root` stands for a model that cannot be a unit."""
    seen = set()
    for name, module in [*([("", root)] if root is not None else []), *model.named_modules()]:
        if is_unit(module) and (state := module._get_fsdp_state()) not in seen:  # type: ignore[operator]
            seen.add(state)
            yield name, State(module)
