"""One run of a soak: launched again and again, through faults, until it ends at the plain loop's weights."""

import collections
import contextlib
import functools
import json
import random
import re
import signal
import subprocess
import threading
import time

import torch

from tests.jobs import Hosts, Jobs, wait_for
from tests.soak import drawing, loop
from tests.strategies import combined
from torchdist.status import command as status

LAUNCHES = 4
# What some process must print if the fault ends the job. Each also goes with the victim's name.
CAUSES = {
    "exception": "the loop's own mistake",
    "out of memory": "out of memory|OutOfMemory|ResourceExhausted|can't allocate memory",
    "full disk": "No space left on device",
    "denied": "PermissionError|AccessDenied|not allowed|Permission",
    "kill a server": r"server \d|/job:ps",
    "signal": "signalled",
    "outage": "silent|not answer|network|heard|unreachable",
}
_lock, _refusals = threading.Lock(), {}  # the latter by bucket


@functools.cache
def _expected(is_float32):
    return loop.plain(is_float32)


def _interfere(method, path):
    refusals = _refusals.get(path.split("/")[1].partition("?")[0])
    return refusals.pop() if refusals and method in ("PUT", "POST") else None


class Launch:
    """One start of the job, with no launcher, so that each process has to notice a fault by itself."""

    def __init__(self, trial, drawn, stack):
        self._trial, self._drawn, self._stack, self._hosts = trial, drawn, stack, trial.hosts
        self._folder = trial.folder / str(len(list(trial.folder.iterdir())))
        self._folder.mkdir()
        self._jobs = stack.enter_context(contextlib.closing(Jobs(self._folder)))
        self._script = self._folder / f"{trial.folder.name}.py"
        self._script.write_text("from tests.soak import loop\n\nloop.main()\n")
        (self._folder / "plan.json").write_text(json.dumps({**drawn._asdict(), "directory": trial.directory}))
        self._workers, self._servers, self._gone = {}, [], set()
        size, address = drawn.ranks + drawn.servers, self._hosts.addresses[0] if self._hosts else "127.0.0.1"
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": self._jobs.port()}
        for rank in range(size):
            process = self._start(str(rank), rank, RANK=rank, **shared)
            if rank < drawn.ranks:
                self._workers[str(rank)] = process
            else:
                self._servers.append(process)

    def _start(self, name, rank, **variables):
        if self._hosts:
            variables["NAMESPACE"] = self._hosts.prefixes[self._host_of(rank)][-1]
        if self._drawn.options["timeout"] < 60:
            variables["TORCHDIST_SILENCE_LIMIT"] = drawing.SILENCE_LIMIT
        if self._trial.setting.device == "cuda":  # its own, also for a joiner
            variables["TORCHDIST_DEVICE"] = f"cuda:{len(self._workers) % torch.cuda.device_count()}"
        return self._jobs.start(self._script, NAME=name, **self._trial.variables, **variables)

    def _host_of(self, rank):
        return min(rank * 3 // self._drawn.ranks, 2)

    def output(self):
        processes = [*self._workers.items(), *(("server", each) for each in self._servers)]
        return "\n".join(
            [str(self._drawn), *(f"--- {name}: {each.poll()}\n{each.output()}" for name, each in processes)]
        )

    def _go(self, fault):
        (self._folder / f"go {fault['number']}").touch()

    def _inject(self, fault):
        """What lasts is undone when the launch is over."""
        kind, victim, trial = fault["kind"], self._workers[fault["victim"]], self._trial
        with contextlib.ExitStack() as briefly:
            stack = briefly if kind in drawing.HARMLESS else self._stack
            if kind in ("pause", "freeze"):
                victim.send_signal(signal.SIGSTOP)
                stack.callback(victim.send_signal, signal.SIGCONT)
            elif kind == "signal":
                victim.send_signal(signal.SIGTERM)
            elif "outage" in kind:
                stack.enter_context(self._hosts.outage(1))
            elif kind == "full disk":
                stack.enter_context(trial.full_disk())
            elif kind in ("failed requests", "denied"):
                refusals = [("500 Error", "InternalError")] * 2, [("403 Forbidden", "AccessDenied")] * 10_000
                _refusals[trial.bucket] = refusals[kind == "denied"]
                self._stack.callback(_refusals.pop, trial.bucket, None)
            elif kind == "kill a server":
                self._servers[-1].kill()
            elif kind == "stall":
                self._check_status()
            elif kind == "join":
                self._join()
            self._go(fault)
            time.sleep(fault["chance"] / 2 * (kind in ("pause", "short outage")))
        self._gone |= {victim} if kind in ("kill", "freeze", "signal") else set()

    def _join(self):
        name = f"joiner {len(self._workers)}"
        self._workers[name] = joiner = self._start(name, 0, TORCHDIST_JOIN=self._trial.directory)
        wait_for(lambda: "ready" in joiner.output() or joiner.poll() is not None, self.output)
        time.sleep(0.5)

    def _check_status(self):
        def shows_it():
            jobs = [job for job in status.jobs() if self._script.name in job["script"]]
            return any("loop.py" in (rank["where"] or "") for job in jobs for rank in job["ranks"])

        wait_for(shows_it, self.output)

    def _is_over(self, processes):
        return all(each.poll() is not None for each in processes)

    def run(self):
        """The faults that it met, and its results if it got to the end."""
        met = []
        for fault in self._drawn.faults:
            victim, mark = self._workers[fault["victim"]], f"at fault {fault['number']}, as rank "
            wait_for(lambda: mark in victim.output() or victim.poll() is not None, self.output)  # noqa: B023
            if mark not in victim.output():
                break
            self._inject(fault)
            met.append(fault)
        frozen = [self._workers[each["victim"]] for each in met if each["kind"] == "freeze"]
        wait_for(
            lambda: self._is_over(each for each in self._workers.values() if each not in frozen), self.output
        )
        for each in frozen:
            each.send_signal(signal.SIGCONT)
            wait_for(functools.partial(self._is_over, [each]), self.output)
        results = [torch.load(path) for path in self._folder.glob("*.pt")]
        self._judge(met, bool(results))
        return met, results

    def _judge(self, met, has_ended):
        staying = {name: each for name, each in self._workers.items() if each not in self._gone}
        last = met[-1] if met else {"kind": "nothing"}
        if has_ended:
            for each in staying.values():  # one without a majority must stop, and say so
                is_cut_off = last["kind"] in ("outage", "freeze") and "network split" in each.output()
                assert each.returncode == 0 or (is_cut_off and each.returncode == 1), self.output()
            return
        assert last["kind"] not in (*drawing.HARMLESS, "nothing"), self.output()
        victim = self._workers[last["victim"]]
        for name, process in staying.items():
            if "joiner" in name:
                continue
            assert process.returncode == (75 if last["kind"] == "signal" else 1) or (
                process.returncode == 75 and "min_replicas" in self._drawn.options
            ), self.output()
            if last["kind"] != "signal" and process.returncode == 1:
                cause = CAUSES.get(last["kind"], rf"pid {victim.pid}\b")
                assert re.search(cause, process.output()), f"{name} does not name the cause\n{self.output()}"


class Trial:
    """`server` is an S3 server, if there is one. Several hosts and a small disk need root."""

    def __init__(self, folder, seed, device="cpu", is_root=False, server=None):
        self.folder, self._draw, self._server = folder, random.Random(seed), server
        self.setting = drawing.draw_setting(self._draw, device, is_root, server is not None)
        self.directory, self.hosts, self.bucket = str(folder / "run"), None, None
        self.variables = {"TORCHDIST_TOKEN": f"secret {seed}", "PYTHON_PRELOAD": "tests.soak.warm"}
        if device == "cuda":
            self.variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(torch.cuda.device_count())))

    @contextlib.contextmanager
    def full_disk(self):
        filler = self.folder / "run" / "filler"
        with contextlib.suppress(OSError):
            filler.write_bytes(bytes(8 << 20))
        yield
        filler.unlink()

    def _set_up(self, stack):
        (self.folder / "run").mkdir()
        if self.setting.has_hosts:
            self.hosts = stack.enter_context(contextlib.closing(Hosts()))
            self.hosts.open()
        if self.setting.storage == "small disk":
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "soak", self.directory], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", self.directory], check=True)
        elif self.setting.storage == "bucket":
            self.directory, self._server.interfere = self._server.bucket(), _interfere
            self.bucket = self.directory.split("/")[2]
            self.variables |= self._server.variables

    def run(self):
        """Returns how many faults of each kind it met, and whether the job went on through them."""
        counts = collections.Counter()
        with contextlib.ExitStack() as stack:
            self._set_up(stack)
            for number in range(1, LAUNCHES + 1):
                with contextlib.ExitStack() as undoing:
                    drawn = drawing.draw_launch(self._draw, self.setting, number == LAUNCHES)
                    launch = Launch(self, drawn, undoing)
                    met, results = launch.run()
                counts.update((each["kind"], bool(results) or each is not met[-1]) for each in met)
                if results:
                    break
        assert results, launch.output()
        with _lock:
            expected, rows = _expected(bool({"bf16", "fp16"} & {*drawn.features}))
        for change, found in results:
            assert found == rows, launch.output()
            combined.check(drawn.features, change, expected)
        return counts
