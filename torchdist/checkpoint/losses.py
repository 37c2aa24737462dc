"""Telling a lost rank from any other error, and knowing when re-forming leads nowhere."""

import re
from collections.abc import Iterator

import torch.distributed as dist

from torchdist.collectives.membership.membership import Membership
from torchdist.collectives.membership.roster import Failed
from torchdist.errors import CollectiveAbortedError, CollectiveTimeoutError, PeerLostError, quote

_MOST_LOSSES = 10  # in a row, with no new step between them
_MOST_FALSE_ALARMS = 2  # likewise, of errors after which every rank is still there
_BROKEN_CONNECTION = re.compile(r"Connection (closed|reset) by|[gG]loo/transport|Broken pipe")  # gloo's words


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """It, and what it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__


def is_sign_of_loss(error: BaseException) -> bool:
    return any(
        isinstance(each, PeerLostError | CollectiveTimeoutError | CollectiveAbortedError | dist.DistError)
        or (type(each) is RuntimeError and _BROKEN_CONNECTION.search(str(each)) is not None)
        for each in chain(error)
    )


class Losses:
    """Counts the re-formings since the job last made a new step."""

    def __init__(self) -> None:
        self._furthest = self._count = self._false_alarms = 0
        self._first_cause: BaseException | None = None

    def note(self, steps: int, cause: BaseException | None, is_real: bool) -> None:
        """Raises the cause if no rank was lost after all, and trying again will not help."""
        if steps > self._furthest:
            self._furthest, self._count, self._false_alarms, self._first_cause = steps, 0, 0, None
        if cause is None:
            return
        self._first_cause, self._count = self._first_cause or cause, self._count + 1
        self._false_alarms += not is_real
        is_ours = isinstance(cause, PeerLostError | CollectiveTimeoutError) or Membership.is_echo(cause)
        if not is_real and (not is_ours or self._false_alarms > _MOST_FALSE_ALARMS):
            raise cause

    @property
    def are_too_many(self) -> bool:
        return self._count >= _MOST_LOSSES

    def error(self) -> Failed:
        return Failed(
            f"Ranks were lost {_MOST_LOSSES} times with no new step between. The first cause: "
            f"{quote(self._first_cause or Exception())}"
        )
