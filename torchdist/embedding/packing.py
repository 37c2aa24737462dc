"""Many tensors for many ranks in one buffer, so that one exchange carries them all."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchdist.collectives.buffers import fresh
from torchdist.collectives.communicator import Communicator

Form = tuple[torch.dtype, tuple[int, ...]]
_ALIGNMENT = 64


def _padded(form: Form) -> int:
    return -(-math.prod(form[1]) * form[0].itemsize // _ALIGNMENT) * _ALIGNMENT


def unpack(packed: Tensor, forms: Sequence[Form]) -> list[Tensor]:
    """Tensors on the buffer's memory. They are not views, so autograd lets each be changed in place."""
    storage, start, tensors = packed.untyped_storage(), int(packed.storage_offset()), []
    for form in forms:
        dtype, shape = form
        strides = (shape[1], 1) if len(shape) == 2 else (1,)
        tensors.append(
            packed.new_empty(0, dtype=dtype).set_(storage, start // dtype.itemsize, shape, strides)
        )
        start += _padded(form)
    return tensors


class SendBuffer:
    """What one exchange sends. Fill `contents[rank]`, then `send`. This rank's own part stays here."""

    def __init__(self, forms: Sequence[Sequence[Form]], rank: int, device: torch.device) -> None:
        self._sizes = [0 if peer == rank else sum(map(_padded, each)) for peer, each in enumerate(forms)]
        self._buffer = fresh(torch.empty(0, dtype=torch.uint8, device=device), (sum(self._sizes),))
        packs = self._buffer.split_with_sizes(self._sizes)
        self.contents = [
            [self._buffer.new_empty(shape, dtype=dtype) for dtype, shape in each]
            if peer == rank
            else unpack(packs[peer], each)
            for peer, each in enumerate(forms)
        ]

    def send(self, comm: Communicator, signature: str, note: Any = None) -> tuple[list[Tensor], list[Any]]:
        """What each rank sent here, and each rank's note."""
        return comm.exchange(self._buffer, self._sizes, note, signature)
