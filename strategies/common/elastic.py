"""A strategy's side of `min_replicas`: connecting, a joiner's set-up, and following a change of ranks."""

import base64
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from torchdist.callsite import warn
from torchdist.checkpoint import joining
from torchdist.checkpoint.elasticity import Elasticity
from torchdist.checkpoint.storage import Storage, storage_at
from torchdist.cluster import Cluster, tokens
from torchdist.cluster.restarts import LauncherNotes
from torchdist.collectives import codec
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control import stores
from torchdist.collectives.control.wire import Message
from torchdist.collectives.membership.membership import Membership, NoJob, greet
from torchdist.collectives.membership.views import Member, View
from torchdist.collectives.world import World
from torchdist.data.feed import Feed
from torchdist.errors import ReplicaMismatchError
from torchdist.strategies.setup import Setup
from torchdist.version import VERSION

_MOST_LOGGED_BYTES = 64 << 20
_ANNOUNCING_SECONDS = 10.0  # for a job that has only just been started


def _release() -> str:
    return f"torchdist {VERSION} and torch {torch.__version__.partition('+')[0]}"


def _pack(value: Any) -> str:
    return base64.b64encode(codec.encode(value)).decode()


def _unpack(text: str) -> Any:
    return codec.decode(base64.b64decode(text))


def _find_job(place: str, timeout: float) -> tuple[Message, View]:
    if not tokens.given():
        raise ValueError(
            f"Joining a job needs its secret. Set {tokens.VARIABLE} to one value, both for the job and here."
        )
    storage, deadline = storage_at(place, timeout), time.monotonic() + min(timeout, _ANNOUNCING_SECONDS)

    def find_members() -> Sequence[Member]:
        while (members := joining.members_at(storage)) is None and time.monotonic() < deadline:
            time.sleep(0.1)
        return members or ()

    try:
        welcome, view = greet(find_members, timeout)
    except NoJob:
        raise ValueError(
            f"No job that takes joiners is running in {storage}. Name the Checkpointer's directory of one "
            f"that was started with min_replicas and {tokens.VARIABLE}, and is in its first "
            "checkpointer.run()."
        ) from None
    if welcome["release"] != _release():
        raise ReplicaMismatchError(
            f"This process cannot join: it has {_release()}, but the job has {welcome['release']:.100}. "
            "Install those. The job goes on."
        )
    if welcome["refusal"] is not None:
        raise ValueError(f"This process cannot join: {welcome['refusal']}. The job goes on.")
    return welcome, view


class Elastic(Elasticity):
    """Connects a strategy in place of `setup.connect`. A joiner sets up alone, until `checkpointer.run`."""

    def __init__(self, setup: Setup, cluster: Cluster, has_servers: bool = False) -> None:
        self.servers: Any = None  # how a joiner finds them
        self._setup, self._has_run, self.is_running = setup, False, False
        self._broadcasts: list[str] = []  # of the set-up, which a joiner's repeats
        self._unread: Iterator[str] = iter(())
        self._refusal: str | None = None  # of joiners
        self._has_own_streams = False
        self._welcomed_by = (
            None if (place := setup.settings.get("join")) is None else _find_job(place, setup.timeout)
        )
        is_ours = not stores.is_the_chiefs(cluster) and "TORCHELASTIC_RUN_ID" not in os.environ
        self.launcher = LauncherNotes(
            stores.connect(cluster, setup.timeout) if is_ours and cluster.port else None
        )
        if self._welcomed_by is None:
            self.min_replicas, self.first_size = setup.settings["min_replicas"], cluster.world_size
            self._check_settings()
            mesh = setup.connect(cluster, World.join(cluster, setup.timeout) if has_servers else None)
        else:
            welcome = self._welcomed_by[0]
            self.min_replicas, self.first_size = welcome["min_replicas"], welcome["first_size"]
            self._check_settings()
            self.servers = welcome["servers"]
            if has_servers != (self.servers is not None):
                raise ReplicaMismatchError(
                    f"This process cannot join: it has the strategy {setup.name}, but the job has "
                    f"{'no ' * has_servers}parameter servers. Name the job's strategy in the script, or in "
                    "TORCHDIST_STRATEGY. The job goes on."
                )
            self._broadcasts, self._unread = welcome["broadcasts"], iter(welcome["broadcasts"])
            alone = dataclasses.replace(cluster, rank=0, world_size=1)
            mesh = setup.connect(alone, World.join(alone, setup.timeout))
            setup.cluster, mesh.guest = cluster, (max(1, self.first_size - 1), self.first_size)
        mesh.step.is_elastic, setup.elasticity = True, self
        self.membership = Membership(mesh, setup.timeout, self._welcomed_by)
        setup.on_close.append(lambda _: self.membership.close())

    def _check_settings(self) -> None:
        if self.min_replicas > self.first_size:
            raise ValueError(
                f"min_replicas={self.min_replicas}, but the launcher has started {self.first_size}. Start at "
                f"least that many, as with `torchdist run -n {self.min_replicas}`, or lower it."
            )
        if self._setup.settings.get("tensor_parallel", 1) > 1:
            self.refuse("tensor_parallel")

    @property
    def is_guest(self) -> bool:
        return self._setup.mesh.guest is not None

    @property
    def takes_joiners(self) -> bool:
        return bool(tokens.given()) and self.membership.roster.runs == 0

    # The set-up

    def refuse(self, what: str) -> None:
        raise ValueError(
            f"{what} cannot follow a change of ranks, so it does not go with min_replicas. Leave one of them "
            "out. With torchrun's --max-restarts the job resumes from its newest checkpoint."
        )

    def check_may_train(self, call: str) -> None:
        if not self._has_run:
            raise RuntimeError(
                f"min_replicas is set, but {call} was called outside checkpointer.run(), so a lost rank "
                "would still end the job. Put the loop in a function, and call checkpointer.run(function)."
            )

    def replay(self, call: str, result: Any) -> Any:
        if self.is_guest:
            if (logged := next(self._unread, None)) is None:
                raise ReplicaMismatchError(
                    f"This process cannot join: its set-up calls {call} more often than the job's did. "
                    "Start it with the same script and arguments. The job goes on."
                )
            return _unpack(logged)
        if not self._has_run and self._refusal is None:
            self._broadcasts.append(_pack(result))
            if sum(map(len, self._broadcasts)) > _MOST_LOGGED_BYTES * 4 / 3:
                self._broadcasts.clear()
                self._refusal = f"the job's set-up has broadcast more than {_MOST_LOGGED_BYTES >> 20} MB"
        return result

    def note_group_call(self) -> None:
        if not self._has_run:
            self._refusal = (
                "the job's set-up sends tensors on strategy.group, which a joiner cannot repeat. Use "
                "strategy.broadcast there, or move the call into the function"
            )

    def optimizers(self) -> list[Optimizer]:
        return list(self._setup.prepared.optimizers)

    def feeds(self) -> list[Feed]:
        return [feed for source in self._setup.feeds for feed in source]

    def facts(self) -> dict[str, str]:
        settings = self._setup.settings
        facts = {
            name: str(settings.get(name, usual)) for name, usual in (("transport", "auto"), ("audit", True))
        }
        return {
            **facts,
            **{f"prepare() number {n}": each for n, each in enumerate(self._setup.prepared.calls)},
        }

    def check_belongs(self, description: dict[str, Any], storage: Storage) -> None:
        assert self._welcomed_by is not None
        joining.check_belongs(description, _unpack(self._welcomed_by[0]["description"]))
        joining.check_writable(storage)
        if storage.identity() != storage_at(self._setup.settings["join"], storage.patience).identity():
            raise ReplicaMismatchError(
                f"This process cannot join: its Checkpointer's directory, {storage}, is not the one that it "
                "was told to join. Give both the job's. The job goes on."
            )

    # The run

    @contextlib.contextmanager
    def running(self, description: dict[str, Any]) -> Iterator[None]:
        if self.is_running or self._setup.mesh.connection.is_shared:
            raise RuntimeError(
                "With min_replicas, only one checkpointer.run() may be under way, and only one strategy open."
            )
        self._has_own_streams = any(feed.sharded for feed in self.feeds())
        if self._has_own_streams:
            self._refusal = "the job has a loader with sharded=True, whose rows were divided at its start"
        if self.takes_joiners and self._refusal is not None and self._setup.mesh.step.rank == 0:
            warn(f"This job can lose ranks, but none can join it: {self._refusal}.")
        welcome = {"release": _release(), "min_replicas": self.min_replicas, "first_size": self.first_size}
        welcome |= {
            "broadcasts": self._broadcasts,
            "description": _pack(description),
            "refusal": self._refusal,
            "servers": self.servers,
        }
        self.membership.roster.welcome = welcome if self.takes_joiners else None
        self._has_run = self.is_running = True
        try:
            yield
        finally:
            self.membership.roster.welcome, self.is_running = None, False

    def note_running(self, location: str) -> None:
        me = self.membership.roster.me
        lost = [pid for machine, pid in self.membership.departed(unless_left=True) if machine == me.machine]
        self.launcher.note_running(location if self.takes_joiners and self._refusal is None else "", lost)

    def let_go(self) -> None:
        for callback in self._setup.on_interruption:
            callback()

    def regroup(self) -> None:
        for callback in self._setup.on_regroup:
            callback(self.membership.view.term)
        if self._has_own_streams and self._setup.mesh.step.rank == 0:
            self._setup.tracker.warn_once(
                "lost streams",
                "A loader with sharded=True cannot be divided anew, so a lost rank's rows are no longer "
                "read. To use them all, leave sharded=True out, or restart the job.",
            )

    def reshard(self) -> None:
        for callback in self._setup.on_resharding:
            callback(self.membership.view.term)

    def among(self, ranks: Sequence[int]) -> Communicator:
        mesh = self._setup.mesh
        return mesh.step if list(ranks) == list(range(mesh.step.size)) else mesh.among(ranks).comm
