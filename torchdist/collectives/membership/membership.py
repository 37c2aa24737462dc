"""One process's place in a job that outlives its ranks: founding it, joining it, and re-forming it."""

import dataclasses
import logging
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torchdist import clock
from torchdist.cluster import tokens
from torchdist.cluster.description import is_loopback
from torchdist.collectives.control import interfaces, liveness, stores
from torchdist.collectives.control.job import this_process
from torchdist.collectives.control.wire import Message
from torchdist.collectives.membership import door
from torchdist.collectives.membership.roll import Roll
from torchdist.collectives.membership.roster import Failed, Finished, Invitation, Roster
from torchdist.collectives.membership.views import Member, View
from torchdist.collectives.mesh import Mesh
from torchdist.errors import (
    CollectiveAbortedError,
    CollectiveError,
    CollectiveTimeoutError,
    PeerLostError,
    quote,
)

_SILENCE_SECONDS = 45.0  # unless TORCHDIST_SILENCE_LIMIT or `timeout` says otherwise
_CONNECTING_SECONDS = 10.0
_KNOCK_SECONDS = 0.1
_REFORMING = "is re-forming the group"

logger = logging.getLogger("torchdist")


class NoJob(PeerLostError):
    """The job that this process was to join has ended."""


def _listens_outward(address: str) -> bool:
    """The user's own token is what lets other hosts join, so without one a job on one host stays there."""
    return not is_loopback(address) or bool(tokens.users())


def greet(find_members: Callable[[], Sequence[Member]], timeout: float) -> tuple[Message, View]:
    """Ask a live job what a joiner needs to know. Raises `NoJob`, or ValueError if the token is refused."""
    deadline, machine = clock.now() + timeout, this_process(0).machine
    while clock.now() < deadline:
        members, gone = find_members(), list[door.Gone]()
        for member in members:
            try:
                answer = door.ask(member, machine, tokens.given(), {"type": "welcome"})
            except door.Gone as error:
                gone.append(error)
            except (OSError, ValueError):
                continue
            else:
                if answer["welcome"] is not None:
                    return answer["welcome"], View.parse(answer["views"][0])
        if any(isinstance(each, door.Stranger) for each in gone) and len(gone) == len(members):
            raise ValueError(
                f"The job has refused this process. Give it the {tokens.VARIABLE} that the job was started "
                "with."
            )
        if len(gone) == len(members) and members == find_members():
            raise NoJob("The job has ended")
        time.sleep(_KNOCK_SECONDS)
    raise CollectiveTimeoutError(
        f"No rank of the job has answered in {timeout:g} s. Check that this host reaches "
        f"{', '.join(sorted({each.address for each in members})[:8])}. GLOO_SOCKET_IFNAME chooses the "
        "interface that the job announces."
    )


class Membership:
    """Keeps a mesh connected to whichever ranks are in the job."""

    def __init__(self, mesh: Mesh, timeout: float, welcomed_by: tuple[Message, View] | None):
        """Founders make it together. A joiner makes it alone, from what `greet` gave."""
        self._world = world = mesh.connection
        self._mesh, self._timeout = mesh, timeout
        self._former: set[Member] = set()
        self._leavers: set[Member] = set()
        self.silence_limit = liveness.silence_limit(default=max(1.0, min(_SILENCE_SECONDS, timeout)))
        self._roll: Roll | None = None  # while re-forming
        self._seen = View(0, ())  # by a joiner: the job's latest group
        address, born = world.address, float(mesh.step.rank)
        if welcomed_by is not None:
            welcome, self._seen = welcomed_by
            born = max(time.time(), *(each.born + 1 for each in self._seen.members))
            address = self._address_towards(self._seen.members)
        if is_outward := _listens_outward(address):
            address = interfaces.outward_address() if is_loopback(address) else address
        self.roster = roster = Roster(born, address, not is_outward, tokens.given())
        try:
            if welcomed_by is None:
                world.limit_silence(self.silence_limit)
                roster.secret = mesh.step.broadcast_value(secrets.token_hex(), "get_strategy(min_replicas)")
                founders = mesh.step.gather_values(list(roster.me), "get_strategy(min_replicas)")
                roster.note_formed(View.parse([1, founders]))
            else:
                roster.secret = welcome["secret"]
        except BaseException:
            roster.close()
            raise

    @staticmethod
    def _address_towards(members: Sequence[Member]) -> str:
        machine = this_process(0).machine
        if (far := next((each for each in members if each.machine != machine), None)) is None:
            return members[0].address
        with socket.socket(
            socket.AF_INET6 if ":" in far.address else socket.AF_INET, socket.SOCK_DGRAM
        ) as route:
            route.connect((far.address, far.port))  # which sends nothing
            return str(route.getsockname()[0])

    @property
    def view(self) -> View:
        return self.roster.history.formed

    def departed(self, unless_left: bool = False) -> list[tuple[str, int]]:
        """The machine and pid of each former member. With `unless_left`, only of those that were lost."""
        gone = self._former - set(self.view.members) - (self._leavers if unless_left else set())
        return [(each.machine, each.pid) for each in gone]

    # Leaving one group

    def interrupt(self, error: BaseException | None, leavers: Sequence[int] = ()) -> None:
        """End the others' waits, and note whom the error blames. Without one, all have come here together."""
        members, me = self.view.members, self.roster.me
        roll = self._roll = self._roll or Roll(self.silence_limit, self._timeout)
        self._leavers.update(members[rank] for rank in leavers)
        roll.note_left(self._leavers)
        if (job := self._world.job) is None or error is None:
            return
        blamed = error.ranks if isinstance(error, CollectiveTimeoutError) else []
        suspects = {members[rank] for rank in (*job.silent.copy(), *blamed) if rank < len(members)}
        machines = {each.machine for each in suspects} - {me.machine}
        roll.suspect(each for each in members if each in suspects or each.machine in machines)
        job.abort(quote(error), _REFORMING)

    @staticmethod
    def is_echo(error: BaseException) -> bool:
        """Whether it only says that another rank has begun to re-form."""
        return isinstance(error, CollectiveAbortedError) and error.cause == _REFORMING

    def was_aborted_by_user(self) -> bool:
        job = self._world.job
        abort = None if job is None else job.aborts.get(job.generation)
        return abort is not None and abort.cause != _REFORMING

    def _disconnect(self, roll: Roll) -> None:
        if self._world.has_lapsed:
            roll.note_lapse()
        self._world.disconnect(_REFORMING)
        self._mesh.refuse("this process is no longer connected to them.")

    # Forming the next

    def reform(self) -> None:
        """Raises `Excluded`, `Outvoted`, `Failed` or `Finished` if this process is not to go on."""
        roll = self._roll = self._roll or Roll(self.silence_limit, self._timeout)
        self._disconnect(roll)
        while not self._connect(self.roster.meet(roll), roll):
            pass

    def apply(self, should_give_up: Callable[[], bool]) -> bool:
        """As a joiner, wait to be admitted. Raises `NoJob` if the job ends first."""
        roster = self.roster
        roster.begin_waiting()
        while (invitation := roster.await_invitation(0)) is None:
            if should_give_up():
                return False
            self._knock()
            roster.await_invitation(_KNOCK_SECONDS)
        roll = self._roll = Roll(self.silence_limit, self._timeout)
        self._disconnect(roll)
        if not self._connect(invitation, roll):
            self.reform()
        return True

    def _knock(self) -> None:
        gone = 0
        for member in self._seen.members:
            answer = self.roster.ask([member], "knock", known=[self._seen.key])[member]
            if isinstance(answer, dict) and answer["failure"] is None and answer["runs"] <= self.roster.runs:
                if not isinstance(formed := answer["views"][0], str) and formed[0] > self._seen.term:
                    self._seen = View.parse(formed)
                return
            gone += answer is not None
        if gone == len(self._seen.members):
            raise NoJob("The job has ended")

    def _open_store(self, invitation: Invitation) -> tuple[dist.Store, str, int]:
        chief, me = invitation.view.members[0], self.roster.me
        if invitation.port is None:
            is_local = all(each.machine == me.machine for each in invitation.view.members)
            store = stores.host(loopback=is_local)
            return store, "127.0.0.1" if is_local else me.address, store.port
        address = door.address_of(chief, me.machine), invitation.port
        socket.create_connection(address, _CONNECTING_SECONDS).close()  # TCPStore would try again and again
        patience = timedelta(seconds=_CONNECTING_SECONDS)
        found = clock.within(_CONNECTING_SECONDS, lambda: dist.TCPStore(*address, timeout=patience))
        found.set_timeout(timedelta(seconds=max(self._timeout, 30)))
        return found, *address

    def _connect(self, invitation: Invitation, roll: Roll) -> bool:
        view, roster, world = invitation.view, self.roster, self._world
        try:
            store, host, port = self._open_store(invitation)
            place: dict[str, Any] = {"rank": view.members.index(roster.me), "world_size": len(view.members)}
            neighbours = sum(each.machine == roster.me.machine for each in view.members)
            place |= {"host": host, "port": port, "local_world_size": neighbours, "node_rank": None}
            world.reconnect(
                dataclasses.replace(world.cluster, **place), store, view.term, _CONNECTING_SECONDS
            )
            world.limit_silence(self.silence_limit)
            if invitation.port is None:
                roster.invite(view, port, roll)
            roster.note_connected()
            self._mesh.reseat()
        except (Failed, Finished):
            raise
        except (CollectiveError, OSError, dist.DistError) as error:
            logger.debug("Term %d did not form: %s", view.term, quote(error))
            self._disconnect(roll)
            return False
        self._former.update(self._seen.members, roster.history.members())
        roster.note_formed(view, roll)
        self._roll = None
        return True

    def close(self) -> None:
        self.roster.close()
