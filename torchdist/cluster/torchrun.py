"""The variables of torchrun, and of whatever else sets up torch.distributed's env://."""

from collections.abc import Mapping

from torchdist.cluster.description import Cluster

_FIX = "Start the script with torchrun, or set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or none."


def _integer(environ: Mapping[str, str], name: str, low: int, high: int) -> int | None:
    text = environ.get(name, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10 and low <= int(text) <= high):
        raise ValueError(f"{name}={text[:40]!r} must be a whole number from {low} to {high}. {_FIX}")
    return int(text)


def resolve(environ: Mapping[str, str], needs_address: bool = True) -> Cluster | None:
    present = [name for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK") if environ.get(name, "").strip()]
    if not present:
        return None
    size = _integer(environ, "WORLD_SIZE", 1, 1_000_000)
    required = ["RANK", "WORLD_SIZE"]
    if needs_address and size != 1:
        required += ["MASTER_ADDR", "MASTER_PORT"]
    missing = [name for name in required if not environ.get(name, "").strip()]
    if missing and needs_address:
        raise ValueError(
            f"The launcher's variables are half set: found {', '.join(present)} "
            f"but not {', '.join(missing)}. {_FIX}"
        )
    if missing or size is None:
        return None
    local_size = 1 if size == 1 else _integer(environ, "LOCAL_WORLD_SIZE", 1, size)
    local_rank = _integer(environ, "LOCAL_RANK", 0, (local_size or size) - 1)
    return Cluster(
        launcher="torchrun",
        rank=_integer(environ, "RANK", 0, size - 1) or 0,
        world_size=size,
        local_rank=local_rank or 0,
        local_world_size=local_size,
        node_rank=_integer(environ, "GROUP_RANK", 0, size - 1),
        host=environ.get("MASTER_ADDR", "").strip() or None,
        port=_integer(environ, "MASTER_PORT", 0 if size == 1 else 1, 65535),
    )
