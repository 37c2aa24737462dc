"""Notices padding on the left that differs between slices, under a model that numbers its positions."""

import re
from typing import Any

from torch import nn

from torchdist.data import Slice
from torchdist.strategies.common.gradients.sync import GradientSync
from torchdist.strategies.setup import Setup

_POSITIONS = re.compile(r"(^|[._])(wpe|pos|positions?|positional)($|[._])")


class LeftPadding:
    """Has each slice's width go along with the gradients. Rotary and relative positions come to no harm."""

    def __init__(self, setup: Setup, gradients: GradientSync) -> None:
        self._tracker, self._gradients, self._has_positions = setup.tracker, gradients, False
        gradients.listeners.append(self._hear)

    def watch(self, model: nn.Module) -> None:
        # Subclasses, such as OPT's, work their positions out from the mask.
        tables = (name for name, module in model.named_modules() if type(module) is nn.Embedding)
        self._has_positions |= any(map(_POSITIONS.search, tables))

    def note(self, part: Slice | None) -> None:
        if self._has_positions and part is not None and part.rows and part.padding is not None:
            self._gradients.notes["padding"] = part.padding

    def _hear(self, notes: list[dict[str, Any]], _: object) -> None:
        found = [each["padding"] for each in notes if "padding" in each]
        if len(widths := {width for width, _ in found}) > 1 and any(is_left for _, is_left in found):
            self._tracker.warn_once(
                "padding",
                f"The slices of a batch are padded on the left, to the widths {sorted(widths)[:8]}, so "
                "their tokens are at other positions than in one process. Pad on the right or to a fixed "
                "length, or pass the model position_ids = (attention_mask.cumsum(1) - 1).clamp(min=0) from "
                "the collator.",
            )
