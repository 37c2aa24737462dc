"""torch's `DeviceMesh`, on process groups that go through our collectives."""

from typing import Any

import torch

from torchdist.collectives.mesh import Mesh


def _device_mesh(mesh: Mesh, device: torch.device, sizes: dict[str, int]) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    from torchdist.collectives import process_group

    ranks = torch.arange(mesh.step.size, device="cpu").view(*sizes.values())
    place = (ranks == mesh.step.rank).nonzero()[0].tolist()
    lines = [ranks[(*place[:axis], slice(None), *place[axis + 1 :])].tolist() for axis in range(len(sizes))]
    groups: list[Any] = list(map(process_group.of, lines))
    return DeviceMesh.from_group(groups, device.type, mesh=ranks, mesh_dim_names=tuple(sizes))


def whole(mesh: Mesh, device: torch.device) -> Any:
    return _device_mesh(mesh, device, {"data": mesh.grad.size, "tensor": mesh.replica_size})


def hybrid(mesh: Mesh, device: torch.device, replicas: int) -> Any:
    """For HSDP, with that many replicas to a copy of the weights."""
    sizes = {"copies": mesh.grad.size // replicas, "shards": replicas, "tensor": mesh.replica_size}
    root = _device_mesh(mesh, device, sizes)
    root["tensor"]  # torch 2.9 then takes the user's equal mesh of that name for a part of this one
    return root["copies", "shards"]


def of_term(mesh: Mesh, device: torch.device, replicas: int, term: int) -> Any:
    """After re-forming. Its names are new, or DTensor's caches would give back a mesh of the old ranks."""
    copies = {f"copies {term}": mesh.step.size // replicas} if replicas < mesh.step.size else {}
    return _device_mesh(mesh, device, {**copies, f"shards {term}": replicas})
