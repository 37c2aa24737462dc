"""Drives one member's calls from issue to result, for one generation of the job.

Whoever holds `_driving` does the work: the caller of a blocking call when it can, which costs no
thread switch, and otherwise a background thread. Other threads only set flags and ring `wakeup`.
"""

import itertools
import logging
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

from torchdist import activity, clock, gpu
from torchdist.collectives import buffers, waiting
from torchdist.collectives.calls import Call
from torchdist.collectives.control.job import Job
from torchdist.collectives.control.wire import Message
from torchdist.collectives.failures import Loss
from torchdist.collectives.match_logs import SharedMemoryLog
from torchdist.collectives.matching import CallRecord, Match
from torchdist.collectives.member import GroupMember
from torchdist.collectives.places import TELL_AFTER_SECONDS, Kinship
from torchdist.collectives.transports.selection import Transports
from torchdist.collectives.wiring import Wiring
from torchdist.errors import (
    CollectiveCancelledError,
    CollectiveError,
    CollectiveTimeoutError,
    from_record,
)

STALL_SECONDS = 60.0
_HELPER = "torchdist-calls"
_GLANCE_SECONDS = 0.05

logger = logging.getLogger("torchdist")


class CallDriver(GroupMember):
    """Posts one member's calls, and runs those that all have joined."""

    def __init__(
        self,
        job: Job,
        key: str,
        size: int,
        rank: int,
        transport: str,
        timeout: float,
        where: str,
        losses: list[Loss],
        kinship: Kinship | None = None,
    ) -> None:
        super().__init__(job, key, size, rank, timeout, losses, kinship)
        self.used = False
        self.steps = 0  # strategy.run steps begun
        self._wiring = Wiring(rank, size, self.send)
        # A user's own group gets no tree, since its members may be threads.
        self._wiring.begin(transport, job.store, self, may_plant=kinship is not None)
        self._numbers = itertools.count()
        self._calls: dict[int, Call] = {}
        self._unposted: deque[Call] = deque()
        self._to_withdraw: deque[Call] = deque()
        self._matched: deque[Call] = deque()
        self._next_alarm = 0.0
        self._driving = threading.Lock()
        self._driver: int | None = None
        self._chores = waiting.Wakeup()
        self._helper_alive = threading.Lock()
        self._caller = threading.get_ident()
        self._closed = False
        job.enrol(self)
        entry = {
            "generation": self.generation,
            "key": key,
            "size": size,
            "rank": rank,
            "transport": transport,
            "family": kinship and kinship.family,
        }
        self.send({"type": "enter", "where": where, **entry})

    @property
    def transports(self) -> Transports | None:
        return self._wiring.transports

    # For any thread

    def submit(self, call: Call, in_background: bool) -> None:
        call.number = next(self._numbers)
        self._caller, self.used = threading.get_ident(), True
        # Checked first, or it could match the join that a member left behind when it gave up.
        if error := self.failure or self.peers.fault(self.completed, call.step, call.issued):
            self.fail(error)
            call.finish(self.report(error))
            return
        if self.place is not None and not call.key:
            self.place.count(call)
        self._calls[call.number] = call
        self._unposted.append(call)
        if in_background:
            self._delegate()

    def wait(self, call: Call) -> None:
        is_training = call.blocks or activity.is_training_thread()
        before = activity.current.switch(activity.WAITING) if is_training else None
        try:
            if activity.is_profiled():
                with activity.named_range(call.doing or call.signature):
                    self._await(call)
            else:
                self._await(call)
        except BaseException as error:
            if not call.done:
                self.give_up("a call", error)
                self._delegate()
            raise
        finally:
            if before is not None:
                activity.current.switch(before)

    def _await(self, call: Call) -> None:
        if not call.done and not self._try_driving(call):
            self._delegate()
            with call.unfinished:
                pass

    def cancel(self, call: Call) -> bool:
        if not call.done and not call.cancelled:
            call.cancelled = True
            self._to_withdraw.append(call)
            self._delegate()
        # A signal handler may run on the driving thread, which must not wait for itself.
        while not call.done and call.match is None and self._driver != threading.get_ident():
            if call.unfinished.acquire(timeout=0.005):
                call.unfinished.release()
        return isinstance(call.result, CollectiveCancelledError) if call.done else call.match is None

    def receive(self, message: Message) -> None:
        kind = message["type"]
        if kind == "formed":
            self.peers.processes = message["processes"]
        if kind in ("formed", "invite", "match", "withdrawn"):
            self._wiring.receive(message)
        elif kind == "turn":
            self.job.turns[self.number] = message["turn"]
        elif kind == "failed":
            self.fail(from_record(message["error"]), announce=False)
        elif kind == "probe":
            self.send({**message, "type": "answer", **self._whereabouts(with_stack=not message["fatal"])})
        elif kind == "report":
            logger.warning("%s", message["text"])
        else:
            self.peers.receive(message)
        self.wake()

    def _whereabouts(self, with_stack: bool) -> Message:
        frames = sys._current_frames() if with_stack else {}
        frame = frames.get(self._caller) or frames.get(threading.main_thread().ident or 0)
        in_transfer = self.transports is not None and self.transports.was_behind()
        in_transfer |= (tree := self._wiring.tree) is not None and tree.is_voting
        return {
            "waiting": bool(self._calls),
            "awaited": activity.current.awaited,
            "is_busy": not self._calls and activity.current.phase != activity.WAITING,
            "held_up": self.running is not None or bool(self._unposted and self._wiring.log) or in_transfer,
            "completed": self.completed,
            "stack": "".join(traceback.format_stack(frame, limit=30)) if frame else "",
        }

    def await_gpu(self) -> None:
        """Until its transfers have completed, or were aborted and are among the group's losses."""
        start = time.monotonic()
        while self.transports is not None and self.transports.is_behind():
            time.sleep(waiting.nap_seconds(time.monotonic() - start))

    def close(self, error: CollectiveError) -> None:
        self.failure = self.failure or self.peers.abortion() or error
        self._closed = True
        self.end_turn()
        self.wake()
        self._chores.ring()
        if self._driver != threading.get_ident() and self._driving.acquire(timeout=5):
            try:
                self._finish_all()
                self._wiring.close()
                buffers.release()
            finally:
                self._driving.release()

    # Who drives

    def _delegate(self) -> None:
        self.wake()
        self._chores.ring()
        if self._helper_alive.acquire(blocking=False):
            threading.Thread(target=self._help, name=_HELPER, daemon=True).start()

    def _help(self) -> None:
        while True:
            while self._calls or (not self._closed and self._chores.wait(0.5)):
                with self._driving:
                    self._drive(None)
            self._helper_alive.release()
            if not self._calls or not self._helper_alive.acquire(blocking=False):
                return

    def _try_driving(self, call: Call) -> bool:
        if not self._driving.acquire(blocking=False):
            return False
        try:
            self._drive(call)
        finally:
            self._driving.release()
        if self._calls:
            self._delegate()
        return True

    # For the driver alone

    def _drive(self, goal: Call | None) -> None:
        def ready() -> bool:
            self._pump()
            if self._matched and (self._matched[0].token is None or self._matched[0].may_start()):
                self.running = self._matched.popleft()
                return True
            return not self._calls if goal is None else goal.done

        self._driver = threading.get_ident()
        try:
            while self._calls if goal is None else not goal.done:
                if error := self.failure or self.peers.abortion():
                    raise error
                if not ready():
                    self.wait_until(ready)
                if self.running is not None:
                    self._execute(self.running)
        except CollectiveError as error:
            self.fail(error)
            self._finish_all()
        except BaseException as error:
            self.give_up("a call", error)
            if victim := goal or self.running:
                victim.finish(error)
            self._finish_all()
        finally:
            self.running = self._driver = None

    def _execute(self, call: Call) -> None:
        transports = self._wiring.transports
        assert call.match is not None and transports is not None
        if call.token is not None:
            call.release_token()
        if call.stream is not None and threading.current_thread().name == _HELPER:
            gpu.act_for(call.stream)  # a blocking call too ends up here, behind an asynchronous one
        result = call.match.error or call.run(call.match.payloads, transports)
        self.completed += 1
        if self.unfinished is not None:  # the abort came between its last check and now
            self.note_unfinished(self.unfinished)
        self.running = None
        self._calls.pop(call.number).finish(result)

    def _finish_all(self) -> None:
        assert self.failure is not None
        self._take_back_joins()
        for pending in (self._unposted, self._to_withdraw, self._matched):
            pending.clear()
        while self._calls:
            self._calls.popitem()[1].finish(self.report(self.failure))

    def _take_back_joins(self) -> None:
        """So that a member which has yet to hear of the failure cannot match them in shared memory."""
        if not isinstance(log := self._wiring.log, SharedMemoryLog):
            return
        deadline = time.monotonic() + _GLANCE_SECONDS  # whoever holds the log's lock may be dead
        unposted = {call.number for call in self._unposted.copy()}
        for call in self._calls.copy().values():
            if call.match is None and call.number not in unposted:
                while not log.withdraw(call.key, call.number) and time.monotonic() < deadline:
                    waiting.yield_core()

    def _pump(self) -> None:
        """Tell the log what is new here, and take its verdicts. Never blocks."""
        log = self._wiring.log or self._wiring.advance()
        while self._unposted:
            call = self._unposted[0]
            if call.cancelled:
                self._withdrawn(call.number)
            elif call.is_presumed and log:
                call.match = Match(call.number, [], None)
                self._matched.append(call)
            elif not (
                log
                and log.post(
                    CallRecord(self.rank, call.number, call.key, call.signature, call.where, call.payload),
                    call.is_firm,
                )
            ):
                break
            self._unposted.popleft()
        while self._to_withdraw:
            call = self._to_withdraw[0]
            if call in self._unposted:
                self._unposted.remove(call)
                self._withdrawn(call.number)
            elif not call.done and call.match is None and log and not log.withdraw(call.key, call.number):
                break
            self._to_withdraw.popleft()
        for verdict in log.read() if log else ():
            if isinstance(verdict, int):
                self._withdrawn(verdict)
            else:
                self._calls[verdict.call].match = verdict
                self._matched.append(self._calls[verdict.call])

    def _withdrawn(self, number: int) -> None:
        call = self._calls.pop(number)
        if self.place is not None and call.ordinal:
            self.place.made = self.place.checked = self.place.made - 1
        call.finish(CollectiveCancelledError(f"{call.describe()} was cancelled.", [self.rank]))

    def wait_until(self, ready: Callable[[], bool]) -> None:
        start = pumped = time.monotonic()
        wiring = self._wiring
        while not ready():
            now = time.monotonic()
            # The monitor wakes this thread. Shared memory and ordering tokens must be polled.
            polling = self.running or self._matched or isinstance(wiring.log, SharedMemoryLog)
            tree = wiring.tree if wiring.tree is not None and wiring.tree.is_voting else None
            if (polling or tree) and now - start < wiring.spin_seconds:
                waiting.yield_core()
                continue
            if self.running is not None and now - pumped > _GLANCE_SECONDS:
                pumped = now
                self._pump()
            try:
                self._judge()
            except CollectiveError as error:
                # Bad news sent after a call was complete must not overtake it.
                if isinstance(error, CollectiveTimeoutError) or not ready():
                    raise
                return
            if tree is not None and tree.is_voting and not polling:
                self.tell_of_breakage(tree.breakage())
                tree.await_news(_GLANCE_SECONDS / 2)
            else:
                self.wakeup.wait(waiting.nap_seconds(now - start) if polling else _GLANCE_SECONDS)

    def take_turn(self) -> None:
        """Wait until the calls that the monitor has put before this one, on any group, have launched."""
        self.send({"type": "turn"})
        turns = self.job.turns
        self.wait_until(lambda: self.number in turns and turns[self.number] == min(turns.copy().values()))

    def end_turn(self) -> None:
        self.job.turns.pop(self.number, None)

    def check(self) -> None:
        self._pump()
        self._judge()

    def _judge(self) -> None:
        if self.failure is not None:
            raise self.failure
        now = clock.now()
        oldest = self.running or next(iter(self._calls.copy().values()), None)
        if oldest is None:
            return
        if error := self.peers.fault(self.completed, oldest.step, oldest.issued):
            raise error
        if now < self._next_alarm:
            return
        self._next_alarm = now + _GLANCE_SECONDS
        for call in self._calls.copy().values():
            if now - call.issued >= call.timeout:
                raise self.ask_monitor(self._complaint_about(call, call.timeout))
            if call.blocks and now - call.issued >= TELL_AFTER_SECONDS:
                self.tell_of_wait(call)
            if now - call.issued >= STALL_SECONDS and not call.reported:
                call.reported = True
                self.send({**self._complaint_about(call, STALL_SECONDS), "fatal": False})

    def _complaint_about(self, call: Call, seconds: float) -> Message:
        complaint = self.complaint(call.describe(), seconds)
        if (log := self._wiring.log) is None:
            return {**complaint, "call": self._wiring.call}
        missing = None if call.match else log.missing(call.key, call.number)
        return {**complaint, "key": call.key, "call": call.number, "missing": missing}
