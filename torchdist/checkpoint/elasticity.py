"""What `checkpointer.run` asks of a strategy with `min_replicas`."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from torchdist.checkpoint.storage import Storage
from torchdist.cluster.restarts import LauncherNotes
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.membership.membership import Membership
from torchdist.data.feed import Feed


class Elasticity(ABC):
    """What a strategy with `min_replicas` adds."""

    membership: Membership
    launcher: LauncherNotes
    min_replicas: int
    first_size: int
    is_running = False

    @property
    @abstractmethod
    def is_guest(self) -> bool:
        """Whether this is a joiner that is still setting up."""

    @property
    @abstractmethod
    def takes_joiners(self) -> bool: ...

    @abstractmethod
    def refuse(self, what: str) -> None:
        """Raise for something that cannot follow a change of ranks."""

    @abstractmethod
    def check_may_train(self, call: str) -> None: ...

    @abstractmethod
    def replay(self, call: str, result: Any) -> Any:
        """Log what a call in the set-up has brought from the chief. A joiner gets the logged result."""

    @abstractmethod
    def note_group_call(self) -> None: ...

    @abstractmethod
    def optimizers(self) -> list[Optimizer]: ...

    @abstractmethod
    def feeds(self) -> list[Feed]: ...

    @abstractmethod
    def facts(self) -> dict[str, str]:
        """The settings that a joiner must share."""

    @abstractmethod
    def check_belongs(self, description: dict[str, Any], storage: Storage) -> None: ...

    @abstractmethod
    def running(self, description: dict[str, Any]) -> contextlib.AbstractContextManager[None]: ...

    @abstractmethod
    def note_running(self, location: str) -> None:
        """Tell the launcher, in each group."""

    @abstractmethod
    def let_go(self) -> None:
        """Drop the interrupted step, and whatever holds the old group's connections."""

    @abstractmethod
    def regroup(self) -> None:
        """On all ranks of the new group."""

    @abstractmethod
    def reshard(self) -> None:
        """Give the sharded weights new, empty shards, for that group."""

    @abstractmethod
    def among(self, ranks: Sequence[int]) -> Communicator: ...
