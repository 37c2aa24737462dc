"""What all of a server's handlers work with."""

from typing import Any

from torchdist.strategies.parameter_server.server.journal import Journal
from torchdist.strategies.parameter_server.server.state import Reply, ServerState, Tag
from torchdist.strategies.parameter_server.server.workers import Workers


class Replied(Exception):
    """An update failed, now or when it was first sent."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


def result_of(reply: Reply) -> Any:
    if "fault" in reply:
        raise Replied(reply)
    return reply["result"]


class Service:
    """A subclass's public methods are calls that workers can make. Each takes the `Sender` first."""

    def __init__(self, state: ServerState, workers: Workers, journal: Journal | None) -> None:
        self._state, self._workers, self._journal = state, workers, journal

    def _change(self, change: str, /, **arguments: Any) -> Any:
        if self._journal is not None:
            self._journal.append(change, arguments)
        return self._state.apply(change, arguments)

    def _once(self, tag: Tag, change: str, /, **arguments: Any) -> Any:
        return result_of(
            self._state.recall(tag) or self._change("once", tag=tag, change=change, arguments=arguments)
        )
