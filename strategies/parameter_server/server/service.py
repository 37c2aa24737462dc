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
    """Some of a server's calls: the public methods of a subclass. Each takes the `Sender` first."""

    def __init__(self, state: ServerState, workers: Workers, journal: Journal | None) -> None:
        self.state, self.workers, self._journal = state, workers, journal

    def change(self, record: str, /, **arguments: Any) -> Any:
        if self._journal is not None:
            self._journal.append(record, arguments)
        return self.state.apply(record, arguments)

    def once(self, tag: Tag, change: str, /, **arguments: Any) -> Any:
        return result_of(
            self.state.recall(tag) or self.change("once", tag=tag, change=change, arguments=arguments)
        )
