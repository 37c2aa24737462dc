"""What all of a server's handlers work with."""

from typing import Any

from torchdist.strategies.parameter_server.server.holdings import Holdings, Reply, Tag
from torchdist.strategies.parameter_server.server.journal import Journal
from torchdist.strategies.parameter_server.server.roster import Roster


class Replied(Exception):
    """An update failed, now or when it was first sent."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


def result_of(reply: Reply) -> Any:
    if "fault" in reply:
        raise Replied(reply)
    return reply["result"]


class Desk:
    """A subclass's public methods are calls that workers can make. Each takes the `Sender` first."""

    def __init__(self, holdings: Holdings, roster: Roster, journal: Journal | None) -> None:
        self._holdings, self._roster, self._journal = holdings, roster, journal

    def _change(self, change: str, /, **arguments: Any) -> Any:
        if self._journal is not None:
            self._journal.append(change, arguments)
        return self._holdings.apply(change, arguments)

    def _once(self, tag: Tag, change: str, /, **arguments: Any) -> Any:
        return result_of(
            self._holdings.recall(tag) or self._change("once", tag=tag, change=change, arguments=arguments)
        )
