"""Asynchronous updates a second over loopback TCP, beside torch.distributed.rpc and bare sockets."""

import contextlib
import gc
import itertools
import os
import socket
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchdist as td
from benchmarks.harness import megabytes, show
from benchmarks.workloads import mlp
from torchdist.raw import memory_of
from torchdist.strategies.launching import processes

MODELS = {"512-768-768-10": (512, 768, 768, 10), "1024-2700-2700-10": (1024, 2700, 2700, 10)}
ROWS, RATE, ROUNDS, SECONDS = 64, 1e-4, 11, 2.0
WARM_UP_SECONDS = 0.7

Widths = tuple[int, ...]
_forks = get_context("forkserver")
_forks.set_forkserver_preload(["benchmarks.parameter_server", "torch._dynamo", "torch.distributed.optim"])


def _model(widths: Widths) -> nn.Module:
    torch.manual_seed(0)
    return mlp(*widths)


def _loss(forward: Callable[[Tensor], Tensor], widths: Widths) -> Tensor:
    return F.cross_entropy(forward(torch.randn(ROWS, widths[0])), torch.randint(10, (ROWS,)))


def _rate(step: Callable[[], object], meeting: Any) -> float:
    warm = time.perf_counter() + WARM_UP_SECONDS
    for _ in range(3):
        step()
    while time.perf_counter() < warm:
        step()
    meeting.wait()
    start = time.perf_counter()
    for count in itertools.count(1):  # noqa: B007
        step()
        if (elapsed := time.perf_counter() - start) > SECONDS:
            break
    meeting.wait()
    return count / elapsed


def _check_trained(weights: Iterable[Tensor], widths: Widths) -> None:
    if any(map(torch.equal, weights, _model(widths).parameters())):
        raise RuntimeError("Some weights on the server were never updated.")


def _ours(rank: int, workers: int, widths: Widths, meeting: Any, rpc: str = "zmq") -> float:
    with td.get_strategy(
        "parameter_server", num_ps=1, consistency="async", device="cpu", rpc=rpc
    ) as strategy:
        model = _model(widths)
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), RATE))

        def step() -> None:
            optimizer.zero_grad()
            strategy.backward(_loss(model, widths))
            optimizer.step()

        rate = _rate(step, meeting)
        _check_trained(model.parameters(), widths)
        return rate


def _ours_over_rpc(rank: int, workers: int, widths: Widths, meeting: Any) -> float:
    return _ours(rank, workers, widths, meeting, "torch")


_served: list[nn.Module] = []


def _parameter_references() -> list[Any]:
    return [torch.distributed.rpc.RRef(parameter) for parameter in _served[0].parameters()]


def _all_parameters() -> list[Tensor]:
    """As views: a Parameter would arrive as a new leaf, whose gradient never comes back."""
    return [parameter.view_as(parameter) for parameter in _served[0].parameters()]


def _peer(rank: int, workers: int, widths: Widths, meeting: Any) -> float:
    """One call fetches all weights, the worker computes, and the gradients flow back to the server."""
    from torch.distributed import autograd, optim, rpc

    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    _served.append(model := _model(widths))
    options = rpc.TensorPipeRpcBackendOptions(
        _transports=["uv"], _channels=["basic"]
    )  # TCP, as between hosts
    rpc.init_rpc(
        "ps" if rank == workers else f"worker{rank}",
        rank=rank,
        world_size=workers + 1,
        rpc_backend_options=options,
    )
    rate = 0.0
    if rank < workers:
        optimizer = optim.DistributedOptimizer(
            torch.optim.SGD, rpc.rpc_sync("ps", _parameter_references), lr=RATE
        )
        names = [name for name, _ in model.named_parameters()]

        def step() -> None:
            with autograd.context() as context:
                weights = dict(zip(names, rpc.rpc_sync("ps", _all_parameters), strict=True))
                autograd.backward(
                    context, [_loss(lambda x: torch.func.functional_call(model, weights, x), widths)]
                )
                optimizer.step(context)

        rate = _rate(step, meeting)
        _check_trained(rpc.rpc_sync("ps", _all_parameters), widths)
    rpc.shutdown()
    return rate


def _receive(connection: socket.socket, tensor: Tensor) -> bool:
    return connection.recv_into(memory_of(tensor), 0, socket.MSG_WAITALL) == tensor.nbytes


def _bare(rank: int, workers: int, widths: Widths, meeting: Any) -> float:
    """The ceiling: no framing, no checks, and weights that may change while they are sent."""
    model = _model(widths)
    weights = [parameter.detach() for parameter in model.parameters()]
    store = torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))

    def serve(connection: socket.socket) -> None:
        gradients = list(map(torch.empty_like, weights))
        while all(_receive(connection, gradient) for gradient in gradients):
            torch._foreach_add_(weights, gradients, alpha=-RATE)
            for weight in weights:
                connection.sendall(memory_of(weight))

    if rank == workers:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            store.set("port", str(listener.getsockname()[1]))
            threads = [threading.Thread(target=serve, args=(listener.accept()[0],)) for _ in range(workers)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        return 0.0
    with socket.create_connection(("127.0.0.1", int(store.get("port")))) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def step() -> None:
            model.zero_grad()
            _loss(model, widths).backward()
            for parameter in model.parameters():
                connection.sendall(memory_of(parameter.grad))
            for weight in weights:
                _receive(connection, weight)

        return _rate(step, meeting)


def _watch_server(rank: int, workers: int, widths: Widths, meeting: Any, updates: int) -> list[float]:
    """The server's resident memory before it holds anything, and after each tenth of the updates."""
    store = torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    if rank == workers:
        torch.optim.Adam([torch.zeros(1)])  # so that what it imports is not counted
        store.set("pid", str(os.getpid()))
    with td.get_strategy("parameter_server", num_ps=1, consistency="async", device="cpu") as strategy:
        found = [megabytes("VmRSS", server := store.get("pid").decode())]
        meeting.wait()
        model = _model(widths)
        model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters(), RATE, fused=True))
        strategy.backward(_loss(model, widths))
        for _ in range(10):
            for _ in range(updates // workers // 10):
                optimizer.step()
            found.append(megabytes("VmRSS", server))
        return found


def _task(
    results: Any, variables: dict[str, str], function: Callable[..., Any], rank: int, *args: Any
) -> None:
    os.environ.update(variables)
    torch.set_num_threads(1)
    gc.freeze()  # in a forked process, one full collection would copy every page, in some short rounds only
    warnings.simplefilter("ignore")  # the peer is deprecated, and says so
    with contextlib.suppress(SystemExit):
        results.put((rank, function(rank, *args)))


def _job(
    function: Callable[..., Any],
    workers: int,
    widths: Widths,
    *args: Any,
    observe: Callable[[list[Any], Any], None] | None = None,
) -> list[Any]:
    """The workers' results. One more process is the server. `observe` gets all of them, and the barrier."""
    store, results, meeting = (
        processes.host_store(),
        _forks.SimpleQueue(),
        _forks.Barrier(workers + (observe is not None), timeout=120),
    )
    tasks = [
        _forks.Process(
            target=_task,
            args=(
                results,
                processes.environment(rank, workers + 1, store.port),
                function,
                rank,
                workers,
                widths,
                meeting,
                *args,
            ),
        )
        for rank in range(workers + 1)
    ]
    for task in tasks:
        task.start()
    if observe is not None:
        observe(tasks, meeting)
    for task in tasks:
        task.join()
    if any(task.exitcode for task in tasks):
        raise RuntimeError(f"{function.__name__} failed.")
    found = dict(results.get() for _ in iter(results.empty, True))
    return [found[rank] for rank in range(workers)]


def throughput() -> None:
    contenders, cells = (_ours, _peer, _bare, _ours_over_rpc), []
    for name, widths in MODELS.items():
        rounds = [[sum(_job(each, 2, widths)) for each in contenders] for _ in range(ROUNDS)]
        ratios = sorted(each[0] / each[1] for each in rounds)
        ratio, spread = statistics.median(ratios), f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        rates = [f"{statistics.median(column):.1f}" for column in zip(*rounds, strict=True)]
        cells.append([name, *rates, f"{ratio:.2f}", spread, f"1.3 {'met' if ratio >= 1.3 else 'MISSED'}"])
    columns = [
        "MLP",
        "torchdist",
        "DistributedOptimizer",
        "bare sockets",
        "rpc='torch'",
        "ratio",
        "range",
        "target",
    ]
    show("Updates a second: 2 workers, 1 server, SGD", columns, cells)


def _cpu_seconds(tasks: list[Any]) -> Tensor:
    """So far: in the workers' own code, in the server's, in the kernel for any of them, and on all cores."""
    facts = [Path(f"/proc/{task.pid}/stat").read_text().rpartition(")")[2].split() for task in tasks]
    user, kernel = torch.tensor([[int(each[11]), int(each[12])] for each in facts]).T / os.sysconf(
        "SC_CLK_TCK"
    )
    offered = time.perf_counter() * len(os.sched_getaffinity(0))
    return torch.tensor([user[:-1].sum(), user[-1], kernel.sum(), offered], dtype=torch.float64)


def _cpu_time_of_an_update(function: Callable[..., Any], widths: Widths) -> Tensor:
    readings = []

    def observe(tasks: list[Any], meeting: Any) -> None:
        meeting.wait()
        readings.append(_cpu_seconds(tasks))
        time.sleep(0.9 * SECONDS)
        readings.append(_cpu_seconds(tasks))
        meeting.wait()

    rate = sum(_job(function, 2, widths, observe=observe))
    spent = readings[1] - readings[0]
    shares = torch.cat([spent[:3], spent[3:] - spent[:3].sum()]) / spent[3]
    return shares * len(os.sched_getaffinity(0)) / rate


def profile() -> None:
    cells = []
    for (name, widths), (way, function) in itertools.product(
        MODELS.items(), {"torchdist": _ours, "bare sockets": _bare}.items()
    ):
        rounds = torch.stack([_cpu_time_of_an_update(function, widths) for _ in range(3)])
        cells.append([name, way, *(f"{each * 1e3:.1f}" for each in rounds.median(0).values)])
    show("CPU time of an update, in ms", ["MLP", "", "workers", "server", "kernel", "the rest"], cells)


def scaling() -> None:
    counts = (1, 2, 4, 8)
    cells = [
        [name, *(f"{sum(_job(_ours, count, widths)):.1f}" for count in counts)]
        for name, widths in MODELS.items()
    ]
    show("Updates a second, by workers", ["MLP", *map(str, counts)], cells)


def memory() -> None:
    cells = []
    for widths, updates in (((64, 128, 10), 100_000), (MODELS["1024-2700-2700-10"], 200)):
        empty, *later = _job(_watch_server, 2, widths, updates)[0]
        share = 3 * sum(parameter.nbytes for parameter in _model(widths).parameters()) / 2**20
        rises = (f"{each - empty:.1f} MB" for each in (later[0], later[4], later[-1]))
        cells.append(["-".join(map(str, widths)), f"{updates:,}", f"{share:.1f} MB", *rises])
    show(
        "Rise in the server's memory: 2 workers, Adam",
        ["MLP", "updates", "its share", "a tenth in", "half way", "at the end"],
        cells,
    )


def main() -> None:
    throughput()
    profile()
    scaling()
    memory()
