"""Several hosts with several members each: only one member of each host uses the network."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchdist.collectives.transports.base import Transport


class Hierarchy:
    """Reduces within each host first, and then between the hosts' first members."""

    def __init__(
        self,
        host: Transport,
        host_size: int,
        leaders: Callable[[], Transport] | None,
        flat: Callable[[], Transport],
    ) -> None:
        """`leaders` is given to each host's first member; `flat` connects every member."""
        self._host, self._host_size, self._leaders, self._flat = host, host_size, leaders, flat

    def all_reduce(self, source: Tensor, result: Tensor, op: str) -> None:
        self._host.all_reduce(source, result, op)
        if self._leaders is not None:
            self._leaders().all_reduce(result, result, op)
        data = result.view(torch.uint8)
        self._host.all_gather([data] + [data[:0]] * (self._host_size - 1))

    def all_gather(self, pieces: list[Tensor]) -> None:
        self._flat().all_gather(pieces)

    def all_to_all(self, source: Tensor, result: Tensor, sizes: list[list[int]]) -> None:
        self._flat().all_to_all(source, result, sizes)
