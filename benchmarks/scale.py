"""What checking calls costs the busiest process, with up to 1,024 simulated ranks, 8 to a host.

The trees, their sockets and the monitor are the real ones, in one thread. No tensor is moved.
"""

import contextlib
import json
import resource
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from benchmarks.harness import show
from torchdist import activity
from torchdist.checkpoint import manifest
from torchdist.collectives import tree
from torchdist.collectives.calls import Operation
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control import wire
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.line import is_large
from torchdist.collectives.control.monitor import KILLED, Monitor
from torchdist.collectives.control.monitor_link import MonitorLink
from torchdist.collectives.control.rank_link import RankLink
from torchdist.collectives.match_logs import MonitorLog
from torchdist.collectives.matching import CallRecord

SIZES, ON_A_HOST = (16, 64, 256, 1024), 8
RESNET_50_CHANNELS = [64] * 7 + [128] * 8 + [256] * 16 + [512] * 11 + [1024] * 7 + [2048] * 4


class _Recorder(Communicator):
    """Keeps the calls that one rank would make."""

    def __init__(self, size: int) -> None:
        super().__init__("recorded", size, 0)
        self.calls: list[Operation] = []

    def call(self, operation: Operation, async_op: bool = False, **options: Any) -> Any:
        self.calls.append(operation)


def _backward(comm: Communicator) -> None:
    report = json.dumps([{0: "d" * 161}, {0: [0.001]}, {}]).encode()
    comm.transfer("backward() on batch 7 of loader 0", lambda *_: None, report)


def _plain(comm: Communicator) -> None:
    comm.barrier("next(loader) on loader 0")
    _backward(comm)


def _resnet(comm: Communicator) -> None:
    _plain(comm)
    for number, channels in enumerate(RESNET_50_CHANNELS):
        comm.all_gather(torch.empty(1, 2 * channels + 1, device="meta"), f"batch norm {number}", note=6272)
        comm.all_reduce(
            torch.empty(2, channels, device="meta"), "sum", f"backward through batch norm {number}"
        )


def _tables(comm: Communicator) -> None:
    _plain(comm)
    for name, note in (("lookup", None), ("reply", None), ("backward through lookup", list(range(26)))):
        comm.exchange(torch.empty(0), list(range(comm.size)), note, name)


def _stream(comm: Communicator) -> None:
    comm.all_to_all([torch.empty(0, dtype=torch.uint8)] * comm.size, "next(loader) on loader 0")
    _backward(comm)


# Each with its all-to-alls, whose sizes take 8 bytes to and from each rank.
STEPS = {
    "plain step": (_plain, 0),
    "ResNet-50's step": (_resnet, 0),
    "table step": (_tables, 3),
    "stream": (_stream, 1),
}


class _Counting(wire.Connection):
    sent = 0

    def send_frame(self, frame: bytes) -> None:
        self.sent += len(frame)
        super().send_frame(frame)


class Forest:
    """Every rank's `TreeLog`, joined over loopback."""

    def __init__(self, hosts: list[int], monitor_log: Callable[[int], MonitorLog]) -> None:
        self.parents, size = tree.parents_of(hosts), len(hosts)
        self.ends: dict[int, tuple[_Counting, _Counting]] = {}  # by child: its own, and its parent's
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(1, size):
                own = socket.create_connection(listener.getsockname())
                self.ends[rank] = _Counting(own), _Counting(listener.accept()[0])
        self.logs = []
        for rank in range(size):
            children: Any = {
                self.ends[child][1]: ranks for child, ranks in tree.branches_of(rank, self.parents).items()
            }
            self.logs.append(
                tree.TreeLog(rank, size, monitor_log(rank), self.ends[rank][0] if rank else None, children)
            )

    def close(self) -> None:
        for log in self.logs:
            log.close()


def _match(forest: Forest, operation: Operation, seconds: list[float]) -> None:
    """A parent wakes once for each child, which is the worst case."""
    size, matched = len(forest.logs), 0

    def timed(rank: int, work: Callable[..., Any], *args: Any) -> Any:
        start = time.thread_time()
        result = work(*args)
        seconds[rank] += time.thread_time() - start
        return result

    for rank, log in enumerate(forest.logs):
        timed(
            rank,
            log.post,
            CallRecord(rank, 0, "", operation.signature, "train.py:9", operation.payload),
            True,
        )
    for rank in reversed(range(size)):
        for woken in (rank, forest.parents[rank]):
            matched += 0 if woken is None else len(timed(woken, forest.logs[woken].read))
    while matched < size:
        matched += sum(len(timed(rank, log.read)) for rank, log in enumerate(forest.logs) if log.is_voting)


def step_costs(size: int) -> Iterator[tuple[str, float, int, int]]:
    hosts = [rank // ON_A_HOST for rank in range(size)]
    with contextlib.closing(Forest(hosts, lambda _: MonitorLog(size, print))) as forest:
        for name, (step, all_to_alls) in STEPS.items():
            step(recorder := _Recorder(size))
            busiest = []
            for _ in range(1 if len(recorder.calls) > 10 else 21):
                for ends in forest.ends.values():
                    ends[0].sent = ends[1].sent = 0
                seconds = [0.0] * size
                for operation in recorder.calls:
                    _match(forest, operation, seconds)
                busiest.append(seconds)
            traffic, sockets = [16 * size * all_to_alls] * size, [0] * size
            for child, ends in forest.ends.items():
                for rank in (child, forest.parents[child] or 0):
                    traffic[rank] += ends[0].sent + ends[1].sent
                    sockets[rank] += 1
            yield name, max(map(statistics.median, zip(*busiest, strict=True))), max(traffic), max(sockets)


def _process(rank: int) -> Process:
    return Process(rank, f"host {rank // ON_A_HOST}", rank, str(rank // ON_A_HOST), "10.0.0.1")


def _entry(rank: int, size: int) -> wire.Message:
    group = {"type": "enter", "member": 0, "generation": 0, "key": "step", "size": size, "family": "a"}
    return {**group, "rank": rank, "transport": "auto", "where": "train.py:3"}


class Crowd:
    """The monitor's link and every other rank's, each on its own thread, over loopback."""

    def __init__(self, size: int, timeout: float = 60) -> None:
        self.monitor, chief = Monitor(size), _process(0)
        self.heard: list[list[wire.Message]] = [[] for _ in range(size)]
        self.monitor.admit(chief, self.heard[0].append)
        self.links: list[Any] = [MonitorLink(self.monitor, chief.machine, "token", timeout)]
        address, self.most_sockets = ("127.0.0.1", self.links[0].listen(loopback=True)), 0
        self.links[0].start()
        for rank in range(1, size):
            connection = wire.Connection(socket.create_connection(address))
            facts = {"process": vars(_process(rank)), "world_size": size}
            connection.send({"type": "hello", "token": "token", **facts})
            self.links.append(link := RankLink(connection, rank, size, chief, "token", timeout))
            link.deliver_to(self.heard[rank].append, [])
            link.start()
            while not self.monitor.knows(rank):
                time.sleep(0.001)
            self.most_sockets = max(self.most_sockets, len(self.links[0].connections))

    def seconds_to_name(self, victim: int) -> float:
        """From its sockets closing until every other rank has heard. All share this process's one GIL."""
        others = [rank for rank in range(len(self.links)) if rank != victim]

        def await_news(kind: str) -> None:
            for rank in others:
                while not any(each["type"] == kind for each in self.heard[rank]):
                    time.sleep(0.002)

        self.monitor.handle(0, _entry(0, len(self.links)))
        for rank, link in enumerate(self.links[1:], 1):
            link.line.send(_entry(rank, len(self.links)))
        await_news("formed")
        start = time.perf_counter()
        self.links.pop(victim).stop()  # with no word of leaving, as when it is killed
        await_news("gone")
        return time.perf_counter() - start

    def close(self) -> None:
        with ThreadPoolExecutor(64) as pool:
            list(pool.map(lambda link: link.stop(), reversed(self.links)))


def _index(rank: int, size: int) -> dict[str, Any]:
    """Of a rank that has written its rows of 300 sharded tensors."""
    piece = {"file": manifest.file_name(rank), "rows": [rank, rank + 1, 1]}
    return {
        name: {"dtype": "float32", "shape": [size, 8], "pieces": [{"name": name, **piece}]}
        for name in (f"model.layers.{number}.weight" for number in range(300))
    }


def _receipt(rank: int, size: int) -> bytes:
    """In a large job, a host's first rank hands in the others' indexes too."""
    host = range(rank, rank + ON_A_HOST * (rank % ON_A_HOST == 0))
    tensors = manifest.combine(_index(each, size) for each in (host if is_large(size) else [rank]))
    files = {manifest.file_name(rank): {"bytes": 9600}}
    return json.dumps({"facts": {}, "items": {}, "tensors": tensors, "files": files}).encode()


def _monitor_costs(size: int) -> Iterator[tuple[str, float, int, int]]:
    monitor, traffic, receipts = Monitor(size), [0], [_receipt(rank, size) for rank in range(size)]

    def count(message: wire.Message) -> None:
        traffic[0] += len(wire.encode(message))

    def from_all(make: Callable[[int], wire.Message], ranks: range = range(size)) -> None:
        for rank in ranks:
            count(message := make(rank))
            monitor.handle(rank, message)

    def meet(payload: Callable[[int], bytes]) -> None:
        call = {"type": "join", "member": 0, "call": -1, "key": "", "signature": "set-up", "where": ""}
        from_all(lambda rank: {**call, "blob": payload(rank)})

    def ask_store(method: str, keys: Any, members: int = 0) -> wire.Message:
        address = bytes(154 + 8 * members if members else 0)  # as long as gloo's are
        return {
            "type": "store",
            "ticket": 0,
            "awaits": False,
            "method": method,
            "arguments": [keys],
            "blob": address,
        }

    def start() -> None:
        for rank in range(size):
            monitor.admit(_process(rank), count)
        from_all(lambda rank: _entry(rank, size))
        meet(lambda rank: b"[]" if rank % ON_A_HOST else json.dumps([rank, 9, 12345]).encode())
        for _ in range(3):
            meet(lambda _: b"")
        if is_large(size):  # gloo's addresses: the default group's, and those of the hosts' leaders
            from_all(lambda rank: ask_store("set", f"default/{rank}", size))
            keys = [f"leaders/{rank}" for rank in range(0, size, ON_A_HOST)]
            from_all(lambda rank: ask_store("set", f"leaders/{rank}", len(keys)), range(0, size, ON_A_HOST))
            for method in ("check", "multi_get"):
                from_all(lambda _, method=method: ask_store(method, keys), range(0, size, ON_A_HOST))

    def wait_twice() -> None:
        for call in (10, 20):
            note = [{"step": [call, call]}, "step", call, None, "barrier()", None]
            from_all(lambda _, note=note: {"type": "waiting", "member": 0, "wait": note}, range(1, size))
            monitor.tick()

    def beat() -> None:
        from_all(lambda _: {"type": "beat", "totals": activity.current.totals()})
        monitor.tick()

    def save() -> None:
        from_all(lambda rank: {"type": "post", "topic": "save", "blob": receipts[rank]})
        manifest.compose(list(map(json.loads, monitor.mailbox.collect("save", range(size), 1))))

    def lose() -> None:
        monitor.lose(size - 1, KILLED)
        leaving = {"type": "exit", "how": "raised PeerLostError", "finished": False, "completed": {"0": 7}}
        from_all(lambda _: leaving, range(size - 1))

    with contextlib.closing(Crowd(size)) as crowd:
        yield (
            "until all have heard of a killed rank (wall time)",
            crowd.seconds_to_name(size - 1),
            0,
            crowd.most_sockets,
        )
    for name, work in {
        "start-up": start,
        "heartbeats, every 2 s": beat,
        "two long waits for rank 0": wait_twice,
        "a save": save,
        "a lost rank, and all leaving": lose,
    }.items():
        traffic[0], began = 0, time.thread_time()
        work()
        yield name, time.thread_time() - began, traffic[0], crowd.most_sockets


def main() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8 * max(SIZES)), hard))
    cells: dict[str, list[str]] = {}
    for size in SIZES:
        for name, seconds, traffic, sockets in (*step_costs(size), *_monitor_costs(size)):
            cells.setdefault(name, [name]).append(
                f"{seconds * 1e3:.2f} ms, {traffic / 1e3:.1f} KB, {sockets}"
            )
    show("The busiest process: CPU time, bytes, sockets", ["ranks", *map(str, SIZES)], list(cells.values()))
