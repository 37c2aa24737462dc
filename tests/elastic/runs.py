"""Starts that loop's ranks and joiners as real processes, and checks what they end with."""

import json

import torch

from tests.elastic import loop
from tests.jobs import finish
from tests.strategies.test_same_answer import assert_same

SECRET = {"TORCHDIST_TOKEN": "a secret"}


def as_local_rank(rank):
    """A launcher's variables, which only choose a joiner's GPU."""
    return {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": rank + 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 1,
    }


class Run:
    """With no launcher, so that nothing ends the others when one dies."""

    def __init__(self, jobs, count, min_replicas=1, *, hosts=None, variables=SECRET, starts=True, **plan):
        self.jobs, self.folder, self.plan, self.processes = jobs, jobs.folder, plan, {}
        self._count, self._hosts, self._variables = count, hosts, dict(variables)
        plan["options"] = {"min_replicas": min_replicas, **plan.get("options", {})}
        if plan["options"].get("device", "cpu") != "cpu":
            self._variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(torch.cuda.device_count())))
        self.write_plan()
        if starts:
            self.start()

    def write_plan(self):
        (self.folder / "plan.json").write_text(json.dumps(self.plan))

    def _start(self, name, host, **variables):
        if host is not None:  # it enters the namespace itself, so that it can be forked
            variables["NAMESPACE"] = self._hosts[0].prefixes[host][-1]
        self.processes[name] = self.jobs.start(loop.__file__, self.folder, **self._variables | variables)
        return self.processes[name]

    def start(self):
        places = self._hosts[1] if self._hosts else [None] * self._count
        address = self._hosts[0].addresses[places[0]] if self._hosts else "127.0.0.1"
        shared = {"WORLD_SIZE": self._count, "MASTER_ADDR": address, "MASTER_PORT": self.jobs.port()}
        for rank, host in enumerate(places):
            self._start(str(rank), host, RANK=rank, **shared)

    def join(self, name, host=None, **variables):
        return self._start(name, host, NAME=name, TORCHDIST_JOIN=self.folder / "run", **variables)

    def release(self, word="go on"):
        """Ends the wait of every process whose action is that word."""
        (self.folder / word).touch()

    def __getitem__(self, name):
        return self.processes[str(name)]

    def output(self):
        return "\n".join(f"--- {name}\n{each.output()}" for name, each in self.processes.items())

    def calls(self, name, tolerance=1e-9):
        """The size and the step of each call of the loop, once its result is known to be the plain loop's."""
        found = torch.load(self.folder / f"{name}.pt", map_location="cpu")
        assert_same(found["result"], loop.plain(self.plan), tolerance)
        rows = found["result"]["log"]["rows"]
        assert all(
            sorted(rows[start : start + loop.ROWS]) == list(range(loop.ROWS))
            for start in range(0, len(rows), loop.ROWS)
        )
        return found["calls"]

    def survive(self, *names):
        """Those end well. Returns the first one's calls."""
        try:
            for name in names:
                finish(self[name])
        except BaseException:
            print(self.output())
            raise
        first, *_ = map(self.calls, names)
        return first
