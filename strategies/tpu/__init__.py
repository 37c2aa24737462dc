"""TPUs, through torch_xla's SPMD mode: each host's one process traces the whole step for every device."""

from torchdist.strategies.tpu.strategy import TPUStrategy

__all__ = ["TPUStrategy"]
