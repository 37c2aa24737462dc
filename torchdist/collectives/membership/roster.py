"""How the survivors agree on the next group.

Each waits for the most senior member that still answers. That one waits for all the others, checks that they
are a quorum, and invites them. A process trains in one group at a time, and a group needs all its members, so
groups that share a member cannot both go on.
"""

import hmac
import random
import secrets
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchdist import clock
from torchdist.collectives.control.job import this_process
from torchdist.collectives.control.wire import Message
from torchdist.collectives.membership import door
from torchdist.collectives.membership.roll import Roll
from torchdist.collectives.membership.views import History, Member, View
from torchdist.errors import PeerLostError

_BUSY, _WAITING, _CONNECTING, _CONNECTED = "busy", "waiting", "connecting", "connected"
_KNOCK_LASTS_SECONDS = 1.0
_QUESTIONS_A_SECOND = 1000  # that the senior is asked by all the others together
_SENIORS_ASKED = 16  # at once, when the first is silent and its whole host may be


class Excluded(PeerLostError):
    """The job has gone on without this process."""


class Outvoted(PeerLostError):
    """This process cannot reach enough of the others to be sure that they are not going on without it."""


class Failed(PeerLostError):
    """Another member has ended the job."""


class Finished(Exception):
    """Another member has seen every rank reach the end of the run."""


class Invitation(NamedTuple):
    """The next group, and the port of its store. The inviter's own has no port yet."""

    view: View
    port: int | None


class Roster:
    """One member's knowledge of the job, and its part in re-forming."""

    def __init__(self, born: float, address: str, loopback: bool, token: str) -> None:
        """A process that knows `token` may ask to join."""
        self._token, self.secret, name = token, "", secrets.token_hex(8)
        self._door = door.Door(loopback, lambda proof: self._admits(proof, name), self._answer)
        process = this_process(0)
        self.me = Member(born, name, process.host, process.pid, process.machine, address, self._door.port)
        self.history = History(View(0, ()))
        self.welcome: Message | None = None  # what a joiner needs to know, while the job takes any
        self.failure: str | None = None
        self.runs = 0  # that have ended well
        self._phase = _BUSY
        self._invitation: Invitation | None = None
        self._is_invited, self._lock = threading.Event(), threading.Lock()
        self._knocks: dict[Member, float] = {}

    def close(self) -> None:
        self._door.close()

    # Answering

    def _admits(self, proof: bytes, name: str) -> bool:
        return any(
            each and hmac.compare_digest(proof, door.proof(each, name)) for each in (self.secret, self._token)
        )

    def _news(self, known: Sequence[str] = ()) -> Message:
        """Views that the other side has are only named, or a large job would send N² of them."""
        return {
            "views": [view.key if view.members and view.key in known else view for view in self.history.views]
        }

    def _learn(self, news: Message, known: Sequence[View] = ()) -> None:
        by_key = {view.key: view for view in known if view.members}
        formed, *attempted = (
            by_key[each] if isinstance(each, str) else View.parse(each) for each in news["views"]
        )
        self.history = self.history.including(formed, attempted)

    def _answer(self, question: Message) -> Message:
        with self._lock:
            kind, asker = question["type"], Member(*question["from"]) if "from" in question else None
            if kind == "welcome":
                return {"welcome": self.welcome and {**self.welcome, "secret": self.secret}, **self._news()}
            if kind == "knock" and asker is not None:
                self._knocks[asker] = clock.now()
            elif kind == "fail" and asker in self.history.members():
                self.failure = self.failure or question["why"]
            elif kind == "tell":
                self._learn(question)
            elif kind == "invite" and self._phase == _WAITING:
                view = View.parse(question["view"])
                if view.term > self.history.term:
                    self._learn(question)
                    self._attempt(view)
                    self._invitation = Invitation(view, question["port"])
                    self._is_invited.set()
            facts = {"phase": self._phase, "runs": self.runs, "failure": self.failure}
            joining = self._invitation and self._invitation.view.key
            return {**facts, "joining": joining, **self._news(question.get("known", ()))}

    def _attempt(self, view: View) -> None:
        self.history, self._phase = self.history.including(self.history.formed, [view]), _CONNECTING

    # Asking

    def ask(
        self, members: Sequence[Member], kind: str, **facts: Any
    ) -> dict[Member, Message | door.Gone | None]:
        known = [view for view in self.history.views if view.members]
        question = {"type": kind, "from": self.me, "known": [view.key for view in known], **facts}
        answers = door.ask_all(members, self.me.machine, self.secret, question)
        with self._lock:
            for answer in answers.values() if known else ():
                if isinstance(answer, dict):
                    self._learn(answer, known)
        return answers

    def _call_roll(self, members: Sequence[Member], roll: Roll) -> list[Member]:
        """Those that are waiting for the next group."""
        waiting, answers = [], self.ask(members, "ask")
        self.check_is_wanted()
        for member, answer in answers.items():
            if answer is None:
                roll.note_silent(member)
            elif isinstance(answer, door.Gone):
                roll.note_gone(member)
            elif answer["failure"] is not None:
                raise Failed(answer["failure"])
            elif answer["runs"] > self.runs:
                raise Finished
            else:
                roll.note_answer(member, has_come=answer["phase"] != _BUSY)
                waiting += [member] * (answer["phase"] == _WAITING)
        return waiting

    @property
    def is_excluded(self) -> bool:
        return self.me not in self.history.members()

    def check_is_wanted(self) -> None:
        if self.is_excluded:
            raise Excluded(
                "The other ranks have declared this process lost, and gone on without it. It was frozen, "
                "stuck or cut off for too long, and has changed nothing since."
            )
        if self.failure is not None:
            raise Failed(self.failure)

    def applicants(self) -> list[Member]:
        """Processes that are ready to be admitted."""
        with self._lock:
            now = clock.now()
            self._knocks = {each: at for each, at in self._knocks.items() if now - at < _KNOCK_LASTS_SECONDS}
            return [each for each in self._knocks if each not in self.history.formed.members]

    @property
    def has_knocks(self) -> bool:
        return bool(self._knocks)

    # Re-forming

    def begin_waiting(self) -> None:
        with self._lock:
            self._phase, self._invitation = _WAITING, None
            self._is_invited.clear()

    def await_invitation(self, seconds: float) -> Invitation | None:
        self._is_invited.wait(seconds)
        return self._invitation

    def meet(self, roll: Roll) -> Invitation:
        """Wait until this process is invited, or it is its turn to invite."""
        self.begin_waiting()
        pause, longest = 0.002, max(0.05, len(self.history.formed.members) / _QUESTIONS_A_SECOND)
        while (invitation := self.await_invitation(pause * _jitter())) is None:
            pause = min(1.5 * pause, longest)
            self.check_is_wanted()
            others = [each for each in self.history.members() if each != self.me and each not in roll.absent]
            if seniors := [each for each in others if each < self.me]:
                self._call_roll(seniors[: _SENIORS_ASKED if seniors[0] in roll.quiet else 1], roll)
            else:
                self._propose(self._call_roll(others, roll), roll)
        return invitation

    def _propose(self, waiting: list[Member], roll: Roll) -> None:
        answers = self.ask(self.applicants(), "ask").items()
        joiners = [
            each for each, answer in answers if isinstance(answer, dict) and answer["phase"] == _WAITING
        ]
        with self._lock:
            present = {self.me, *waiting}
            if self._phase != _WAITING or set(self.history.members()) - present - roll.absent:
                return
            if not self.history.allows(present, roll.dead):
                size = len(self.history.formed.members)
                raise Outvoted(
                    f"This process reaches only {len(present)} of the job's {size} ranks. The others may be "
                    "going on beyond a network split, so it stops, and has changed nothing."
                )
            view = View(self.history.term + 1, (self.me, *sorted({*waiting, *joiners})))
            self._attempt(view)
            self._invitation = Invitation(view, None)

    def invite(self, view: View, port: int, roll: Roll) -> None:
        """Return once all have connected. Raises `PeerLostError` if any will not."""
        pending = list(view.members[1:])
        earlier = [each for each in self.history.views if each != view]
        answers = self.ask(pending, "invite", view=view, port=port, views=earlier)
        while pending:
            for member, answer in answers.items():
                if answer is None:
                    roll.note_silent(member)
                    answer = {
                        "joining": view.key if member not in roll.absent else None,
                        "phase": _CONNECTING,
                    }
                if isinstance(answer, door.Gone) or answer["joining"] != view.key:
                    raise PeerLostError(f"{member} was lost while the group was re-forming.")
                if answer["phase"] != _CONNECTING:
                    pending.remove(member)
            time.sleep(0.002)
            answers = self.ask(pending, "ask")

    def note_connected(self) -> None:
        self._phase = _CONNECTED

    def note_formed(self, view: View, roll: Roll | None = None) -> None:
        """Every member of that view has made a call in it."""
        with self._lock:
            self.history, self._phase = History(view), _BUSY
            self._knocks = {each: at for each, at in self._knocks.items() if each not in view.members}
        if roll is not None and view.members[0] == self.me:
            # Or one that comes to itself after the job has ended would think that all the others had died.
            self.ask(sorted(roll.stuck), "tell", views=[view])

    def fail(self, why: str) -> None:
        """Tell the others not to go on without this process."""
        if self.failure is None and not self.is_excluded:
            self.failure = why
            self.ask([each for each in self.history.members() if each != self.me], "fail", why=why)


def _jitter() -> float:
    """Keeps two inviters from colliding again and again. It leaves the user's generators alone."""
    return random.SystemRandom().uniform(0.5, 1.5)
