"""A set of keys with their places, counts and stamps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdist.embedding import hashing, kernels
from torchdist.embedding.allocation import resized
from torchdist.embedding.kernels.forms import Index, one_span

MOST_KEYS = (1 << 31) - 1  # on one rank or server, since a slot has 32 bits
DIGIT_BITS = 12


class KeySet:
    """Keys lie densely, behind an index. One whose count is 0 has left, and only waits to be swept out.

    `uses` has each key's count of updates, and the stamp of its last. Its device may not be the index's.
    """

    def __init__(self) -> None:
        self.keys = torch.empty(0, dtype=torch.int64, device="cpu")
        self.uses = torch.empty(0, 2, dtype=torch.int32, device="cpu")
        self.slots = torch.zeros(16, dtype=torch.int32, device="cpu")
        self.left = 0

    def __len__(self) -> int:
        return self.keys.shape[0] - self.left

    @property
    def index(self) -> Index:
        return Index(self.slots, self.keys)

    def find(self, keys: Tensor) -> Tensor:
        places = torch.empty_like(keys)
        kernels.for_tensor(keys).find([self.index], keys, one_span(len(keys), 0), places)
        return places

    def with_room(self, more: int) -> tuple[Tensor, Tensor, Tensor]:
        """The keys, uses and slots that it would need. Nothing has changed until `take` is given them."""
        count = len(self.keys) + more
        if count > MOST_KEYS:
            raise MemoryError(f"one shard holds at most {MOST_KEYS:,} keys")
        slots = (
            self.slots
            if 2 * count <= len(self.slots)
            else resized(self.slots, 1 << (2 * count - 1).bit_length())
        )
        return resized(self.keys, count), resized(self.uses, count), slots

    def take(self, keys: Tensor, uses: Tensor, slots: Tensor) -> int:
        """Returns the first place whose key now needs a slot."""
        first = len(self.keys) if slots is self.slots else 0
        self.keys, self.uses, self.slots = keys, uses, slots if first else slots.zero_()
        return first

    def extend(self, keys: Tensor, uses: Tensor) -> None:
        """With distinct keys that it does not have."""
        count, first = len(self.keys), self.take(*self.with_room(len(keys)))
        self.keys[count:], self.uses[count:] = keys, uses
        give_slots([self], [first])

    def keep(self, is_kept: Tensor, along: Sequence[Tensor] = ()) -> list[Tensor]:
        """Drop the other keys, and move the last ones into the gaps. So too the rows of those tensors."""
        count = int(is_kept.sum())
        gaps, movers = (~is_kept[:count]).nonzero()[:, 0], is_kept[count:].nonzero()[:, 0] + count
        tensors = [self.keys, self.uses, *along]
        for tensor in tensors:
            for to, source in zip(
                *(each.to(tensor.device).split(1 << 16) for each in (gaps, movers)), strict=True
            ):
                tensor[to] = tensor[source]
        self.keys, self.uses, *rest = (resized(tensor, count) for tensor in tensors)
        self.left = 0
        self.slots.zero_()
        give_slots([self], [0])
        return rest

    # Eviction orders keys by stamp, and then by a hash that has nothing to do with their owners.

    def _tiebreaks(self, chosen: Tensor) -> Tensor:
        return hashing.mix(~self.keys[chosen.to(self.keys.device)]).to(self.uses.device)

    def census(self, stamp: int | None, low: int, shift: int) -> Tensor:
        """How many keys have each digit of their stamps, from `low` up; or of their hashes, at that stamp."""
        counts, stamps = self.uses.unbind(1)
        values = (
            stamps[counts > 0].long() if stamp is None else self._tiebreaks((counts > 0) & (stamps == stamp))
        )
        digits = (values >> shift) - (low >> shift)
        return digits[(digits >= 0) & (digits < 1 << DIGIT_BITS)].bincount(minlength=1 << DIGIT_BITS).cpu()

    def survivors(self, stamp: int, least: int) -> Tensor:
        """Which keys are newer than that stamp, or have it and at least that hash."""
        counts, stamps = self.uses.unbind(1)
        is_kept, is_tied = stamps > stamp, stamps == stamp
        is_kept[is_tied] = self._tiebreaks(is_tied) >= least
        return is_kept & (counts > 0)


def give_slots(sets: Sequence[KeySet], firsts: Sequence[int]) -> None:
    """To each set's keys from that place on. The sets' indexes are on one device."""
    kernels.for_tensor(sets[0].keys).insert([each.index for each in sets], firsts)
