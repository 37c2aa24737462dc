"""The loop that a soak disturbs. It takes any features, and meets its plan's faults at their steps."""

import ctypes
import json
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import torchdist as td
from tests.elastic.loop import Plain as PlainCheckpointer
from tests.gpu import standin
from tests.strategies import combined, loops
from tests.strategies.plain import Plain

ROWS, BATCH, EPOCHS = 46, 16, 18
POINTS = ("forward", "backward", "before update", "after update", "after step")


class Training:
    def __init__(self, strategy, features, at=lambda point: None):
        torch.set_default_dtype(torch.float32 if {"bf16", "fp16"} & {*features} else torch.float64)
        self.strategy, self.at, self.runs = strategy, at, "run" in features
        self.model, self.forward, self.optimizer = combined.prepared(strategy, features, rule="Adagrad")
        x, y = loops.rows(ROWS)
        rows, order = TensorDataset(x, torch.arange(ROWS), y), torch.Generator().manual_seed(0)
        self.loader = strategy.distribute(DataLoader(rows, BATCH, shuffle=True, generator=order))
        self.log = {"rows": []}

    def objects(self):
        return {name: getattr(self, name) for name in ("model", "optimizer", "loader", "log")}

    def _step(self, x, ids, y):
        self.optimizer.zero_grad()
        self.at("forward")
        logits = self.forward(x, ids)
        logits.register_hook(lambda _: self.at("backward"))
        self.strategy.backward(F.cross_entropy(logits, y) / 4)
        self.strategy.clip_grad_norm_(self.model.parameters(), 0.2)
        self.at("before update")
        self.optimizer.step()

    def train(self, checkpointer):
        strategy = self.strategy
        for _ in range(EPOCHS) if isinstance(strategy, Plain) else self.loader.epochs(EPOCHS):
            for batch in self.loader:
                self.log["rows"] += strategy.gather(batch[1]).tolist()
                strategy.run(self._step, *batch) if self.runs else self._step(*batch)
                self.at("after update")
                checkpointer.step()
                self.at("after step")
        return combined.change_in(strategy.state_dict(self.model)), self.log["rows"]


def plain(is_float32):
    """The change in the weights, and the rows in the order of their use."""
    before = torch.get_default_dtype()
    try:
        with torch.random.fork_rng([]):
            return Training(Plain(), ["bf16"] * is_float32).train(PlainCheckpointer())
    finally:
        torch.set_default_dtype(before)


class Victim:
    """Says when it has reached each of its faults. It does those that a process can do to itself."""

    def __init__(self, folder, faults):
        self._folder, self._faults = folder, faults
        self.checkpointer = self.first_step = self._timer = None

    def at(self, point):
        if self._timer is not None and point == "after step":
            self._timer.join()
        fault, step = next(iter(self._faults), None), self.checkpointer.steps - self.first_step
        if fault and fault["point"] == point and step >= fault["step"]:
            self._faults.pop(0)
            print(f"at fault {fault['number']}, as rank {td.current_strategy().rank}", flush=True)
            while not (self._folder / f"go {fault['number']}").exists():
                time.sleep(0.01)
            self._act(fault["kind"], fault["chance"])

    def _act(self, kind, chance):
        if kind == "kill":  # a little later, so that it also lands inside calls and saves
            self._timer = threading.Timer(chance / 200, os.kill, (os.getpid(), signal.SIGKILL))
            self._timer.start()
        elif kind == "exception":
            raise KeyError("the loop's own mistake")
        elif kind == "out of memory" and td.current_strategy().device.type == "cuda":
            standin.fail_at(int(chance * 60))
        elif kind == "out of memory":
            torch.empty(1 << 60, dtype=torch.uint8)


def main():
    folder, name = Path.cwd(), os.environ.get("NAME", "alone")
    if "NAMESPACE" in os.environ:
        with open(f"/run/netns/{os.environ['NAMESPACE']}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    plan = json.loads((folder / "plan.json").read_text())
    victim = Victim(folder, [each for each in plan["faults"] if each["victim"] == name])
    training = Training(td.get_strategy(**plan["options"]), plan["features"], victim.at)
    checkpointer = victim.checkpointer = td.Checkpointer(plan["directory"], every=4, **training.objects())

    def train():
        victim.first_step = checkpointer.steps if victim.first_step is None else victim.first_step
        return training.train(checkpointer)

    print("ready", flush=True)
    torch.save(checkpointer.run(train), folder / f"{name}.pt")
