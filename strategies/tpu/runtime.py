"""Every call to torch_xla, so that another runtime would replace only this file."""

import contextlib
import functools
import math
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchdist.callsite import warn
from torchdist.patches import Change, Patches
from torchdist.strategies.tpu import compiling, detection


def plain_class(kind: type) -> type:
    """Importing torch_xla replaces nn.GRU by a class that needs JAX."""
    plain: type = vars(kind).get("_orig", kind)
    return plain


class Runtime:
    """The devices of a TPU, or of XLA on a CPU, as one SPMD mesh."""

    def __init__(self, address: str, patches: Patches) -> None:
        detection.require_torch_xla()
        was_chosen = detection.is_device_chosen()
        import torch_xla
        import torch_xla.core.xla_model as xm
        import torch_xla.distributed.spmd as xs
        import torch_xla.runtime as xr

        self._xla, self._xm, self._xs, self._xr = torch_xla, xm, xs, xr
        self._native = torch_xla._XLAC  # for what has no public form, or only a much slower one
        if not was_chosen and xr.device_type() == "CPU":
            problem = "torch_xla finds no TPU on this host, or no libtpu."
            if address.lower() != "local":
                raise ValueError(
                    f"{problem} It cannot reach {address!r} from elsewhere: run the script on that TPU's own "
                    "hosts, as with `gcloud compute tpus tpu-vm ssh NAME --worker=all --command=...`."
                )
            warn(f"{problem} It will use the CPU. Set PJRT_DEVICE=CPU if that is what you want.")
        if not xr.is_spmd():
            xr.use_spmd()
        self.device: torch.device = torch_xla.device()
        self.devices: int = xr.global_runtime_device_count()
        self.hosts: int = xr.process_count()
        self.launches = 0
        self._register_generator(patches)
        compiling.mend_inputs(patches)
        patches.set(Change.XLA_TORCH, torch.nn, "GRU", plain_class(torch.nn.GRU))

    def _register_generator(self, patches: Patches) -> None:
        """torch looks for a device's generator in `torch.xla`, as in activation checkpointing."""
        module: Any = getattr(torch, "xla", None) or sys.modules.get("torch.xla")
        if module is None:
            module = types.ModuleType("torch.xla")
            torch._register_device_module("xla", module)
        if not hasattr(module, "get_rng_state"):
            members = {
                "get_rng_state": lambda device=None: self._xm.get_rng_state(),
                "set_rng_state": lambda seed, device=None: self._xm.set_rng_state(seed),
                "device": lambda index: contextlib.nullcontext(),
                "_initialized": True,
            }
            for name, member in members.items():
                patches.set(Change.XLA_TORCH, module, name, member)

    def pod(self) -> tuple[int, str]:
        """This host's number and the first one's address, from the runtime."""
        return self._xr.process_index(), self._xr.get_master_ip()

    def own_devices(self) -> list[int]:
        return [int(name.rpartition(":")[2]) for name in self._native._xla_get_runtime_devices()]

    def arrange(self, order: Sequence[int]) -> None:
        """The first of these devices gets a tensor's first rows, and so on."""
        self._order = list(order)
        self._mesh = self._xs.Mesh(self._order, (self.devices,), ("data",))
        self._spec = functools.cache(
            lambda dims, dim: self._xs.ShardingSpec(self._mesh, _partition(dims, dim))
        )

    def _parts(self, tensor: Tensor, dim: int | None) -> int:
        """Only equal parts: on uneven indices, as in an embedding's gradient, XLA aborts the process."""
        is_cut = dim is not None and tensor.dim() and tensor.numel()
        return math.gcd(tensor.shape[dim or 0], self.devices) if is_cut else 1

    def shard_evenly(self, tensor: Tensor, dim: int | None = 0) -> None:
        """Have its value cut along that dimension into as many parts as divide it, up to one a device."""
        parts = self._parts(tensor, dim)
        if 1 < parts < self.devices:
            mesh = self._xs.Mesh(self._order, (parts, self.devices // parts), ("data", "copies"))
            self._xs.mark_sharding(tensor, mesh, _partition(tensor.dim(), dim))
        else:
            self.shard(tensor, dim if parts > 1 else None)

    def _send(self, tensor: Tensor, dim: int | None) -> Tensor:
        parts = self._parts(tensor, dim)
        sent: Tensor
        if 1 < parts < self.devices:
            self.shard_evenly(sent := tensor.to(self.device), dim)
        else:
            spec = (
                self._spec(tensor.dim(), dim if parts > 1 else None).xla_spec(tensor)
                if tensor.dim()
                else None
            )
            (sent,) = self._native._xla_tensors_from_aten([tensor], [str(self.device)], [spec])
        return sent

    def send(self, tensors: list[Tensor], dim: int | None = None) -> list[Tensor]:
        """Cut along that dimension into as many parts as divide it, up to one a device. It does not wait."""
        return [self._send(tensor, dim) for tensor in tensors]

    def shard(self, tensor: Tensor, dim: int | None) -> None:
        """Say where its value is to be."""
        if tensor.dim():
            sharding = self._mesh.get_op_sharding(_partition(tensor.dim(), dim))
            self._native._xla_mark_sharding(tensor, sharding)

    def seed(self, number: int) -> None:
        self._xm.set_rng_state(number)

    def launch(self) -> None:
        """Start all that has been traced. Left alone, this would also reseed, and a save change the draws."""
        seed = self._xm.get_rng_state()
        self.launches += 1
        self._xla.sync()
        self._xm.set_rng_state(seed)

    def wait(self) -> None:
        self._xm.wait_device_ops()

    def compilations(self) -> int:
        return int(self._native._xla_counter_value("UncachedCompile") or 0)


def _partition(dims: int, dim: int | None) -> tuple[str | None, ...]:
    return tuple("data" if each == dim else None for each in range(dims))
