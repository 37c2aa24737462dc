"""The loop that the elastic tests disturb, and the plain one that it must match.

As a script it takes a folder, which has `plan.json`. Its name comes from NAME, or else from RANK.
"""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import torchdist as td
from torchdist.checkpoint import handover, shards
from torchdist.collectives.membership.roster import Roster
from torchdist.collectives.world import World
from torchdist.strategies.common import elastic

ROWS, BATCH = 45, 8  # six batches, the last ragged, and three updates an epoch


class Rows(data.Dataset):
    def __init__(self, at, seed=0):
        draw = torch.Generator().manual_seed(seed)
        self.x, self.y = torch.randn(ROWS, 6, generator=draw), torch.randint(3, (ROWS,), generator=draw)
        self.at = at

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.at("loader")
        return self.x[index], self.y[index], index


class Stream(data.IterableDataset):
    """Each pass starts one row later than the last, which only its state tells."""

    def __init__(self, rows):
        self.rows, self.passes, self.place = rows, 0, 0

    def state_dict(self):
        return {"passes": self.passes, "place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)

    def __iter__(self):
        while self.place < ROWS:
            self.place += 1
            yield self.rows[(self.place + self.passes) % ROWS]
        self.passes, self.place = self.passes + 1, 0


class DrawingSampler:
    """Draws each batch as it goes, from the global generator, and shuffles its own list between passes."""

    def __init__(self):
        self.order = list(range(ROWS))

    def __len__(self):
        return -(-ROWS // BATCH)

    def __iter__(self):
        self.order = self.order[1:] + self.order[:1]
        left = list(self.order)
        while left:
            yield [left.pop(int(torch.randint(len(left), ()))) for _ in range(min(BATCH, len(left)))]


LOADERS = {
    "shuffled": lambda rows: data.DataLoader(rows, BATCH, shuffle=True),
    "own generator": lambda rows: data.DataLoader(
        rows, BATCH, True, generator=torch.Generator().manual_seed(1)
    ),
    "drawing sampler": lambda rows: data.DataLoader(rows, batch_sampler=DrawingSampler()),
    "workers": lambda rows: data.DataLoader(
        rows, BATCH, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "stream": lambda rows: data.DataLoader(Stream(rows), BATCH),
}


class Model(nn.Module):
    def __init__(self, at, table=None, width=9):
        super().__init__()
        self.at, self.table = at, table
        self.first, self.norm, self.last = (
            nn.Linear(6, width, bias=False),
            nn.BatchNorm1d(width),
            nn.Linear(width, 3),
        )

    def forward(self, x, ids):
        hidden = self.norm(self.first(x if self.table is None else x + self.table(ids % 7)))
        self.at("forward" if self.training else "evaluation")
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.at("backward"))
        return self.last(hidden.tanh())


class Plain:
    """The calls of a strategy, a loader and a checkpointer, as one process without torchdist means them."""

    steps = 0
    backward = staticmethod(torch.Tensor.backward)
    gather = reduce = broadcast = distribute = staticmethod(lambda value: value)
    no_sync = contextlib.nullcontext

    def step(self):
        self.steps += 1


class Training:
    def __init__(self, strategy, plan, at=lambda point: None):
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        self.strategy, self.plan, self.at, is_plain = strategy, plan, at, isinstance(strategy, Plain)
        kind, table = nn.Embedding if is_plain else td.ShardedEmbedding, None
        if "table" in plan:
            table = kind.from_pretrained(torch.randn(7, 6), freeze=False, **{} if is_plain else plan["table"])
        self.model = Model(at, table, plan.get("width", 9))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.02)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.97)
        if not is_plain:
            choices = dict(plan.get("prepare", {}))
            if "shard_weights" in choices:
                choices["shard_units"] = [nn.Linear]
            strategy.prepare(self.model, self.optimizer, **choices)
        self.scale = strategy.broadcast(1.5 if is_plain or strategy.is_chief else 0.0)
        self.loader = strategy.distribute(
            LOADERS[plan.get("loader", "shuffled")](Rows(at, plan.get("data", 0)))
        )
        self.held_out = strategy.distribute(data.DataLoader(Rows(lambda _: None, 1), 23))
        self.log = {"rows": [], "scores": []}
        self.seen = td.Variable(0) if plan.get("variable") and not is_plain else None

    def objects(self):
        names = "model", "optimizer", "scheduler", "loader", "log", *["seen"] * (self.seen is not None)
        return {name: getattr(self, name) for name in names}

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            for x, y, ids in self.held_out:
                self.log["scores"].append(float(self.strategy.reduce(F.cross_entropy(self.model(x, ids), y))))

    def train(self, checkpointer):
        strategy, epochs = self.strategy, self.plan.get("epochs", 4)
        for _ in range(epochs) if isinstance(strategy, Plain) else self.loader.epochs(epochs):
            self.model.train()
            for x, y, ids in self.loader:
                updates = checkpointer.steps % 2
                with contextlib.nullcontext() if updates else strategy.no_sync():
                    strategy.backward(F.cross_entropy(self.model(x, ids), y) * self.scale)
                self.log["rows"] += strategy.gather(ids).tolist()
                if self.seen is not None:
                    self.seen.assign_add(self.loader.local_rows)
                    assert self.seen.read() == len(self.log["rows"]), self.seen.read()
                self.at("before update")
                if updates:
                    self.optimizer.step()
                    self.at("update")
                    self.optimizer.zero_grad()
                    self.scheduler.step()
                    if self.plan.get("reduces late"):
                        strategy.barrier() if hasattr(strategy, "barrier") else None
                checkpointer.step()
                self.at("after step")
            self.evaluate()
        return "trained"

    def result(self):
        full = getattr(self.strategy, "state_dict", lambda held: held.state_dict())
        moments = {str(key): dict(each) for key, each in full(self.optimizer)["state"].items()}
        return {"model": dict(full(self.model)), "moments": moments, "log": self.log}


def plain(plan):
    before, generator = torch.get_default_dtype(), torch.get_rng_state()
    try:
        training = Training(alone := Plain(), plan)
        training.train(alone)
        return training.result()
    finally:
        torch.set_default_dtype(before)
        torch.set_rng_state(generator)


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


class Saboteur:
    """Does each of the plan's `[name, steps, point, action]` once, when that process gets there."""

    def __init__(self, folder, name, plan):
        self.folder, self.pid, self.checkpointer, self.pause = folder, os.getpid(), None, plan.get("pause", 0)
        self.shows_steps, self.crawls_from = plan.get("shows_steps"), plan.get("crawls_from", 1 << 30)
        self.faults = [each[1:] for each in plan.get("faults", []) if each[0] in (name, "all")]
        for owner, method, point in (
            (Roster, "meet", "meeting"),
            (World, "reconnect", "connecting"),
            (World, "start_default_group", "default group"),
            (handover, "to_needy", "handing over"),
            (shards.Scattered, "read", "moving shards"),
            (handover, "to_all", "resuming"),
        ):
            setattr(owner, method, self._before(getattr(owner, method), point))

    def _before(self, function, point):
        return lambda *args, **options: (self.at(point), function(*args, **options))[1]

    def at(self, point):
        if self.checkpointer is None or os.getpid() != self.pid:
            return
        for fault in list(self.faults):
            if fault[1] == point and self.checkpointer.steps >= fault[0]:
                self.faults.remove(fault)
                if point != "after step":
                    self._await_the_save()
                self._act(fault[2])
        if point == "after step" and self.shows_steps:
            print(f"step {self.checkpointer.steps} on {td.current_strategy().world_size}", flush=True)
        if point == "forward":
            crawls = self.checkpointer.steps >= self.crawls_from and not (self.folder / "go on").exists()
            time.sleep(1 if crawls else self.pause)

    def _await_the_save(self):
        """So that a test knows which checkpoint is the newest."""
        if (archive := self.checkpointer._archive)._saving is not None:
            wait_for(lambda: list(self.folder.glob(f"run/*-step-{archive.saved_steps}/manifest.json")))

    def _act(self, action):
        print("acting:", action, flush=True)
        if action.startswith("SIG"):
            os.kill(self.pid, signal.Signals[action])
        elif action == "raise":
            raise KeyError("the loop's own mistake")
        elif action == "exhaust memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        elif action == "use the default group":
            dist.all_reduce(torch.ones(1))
        elif action == "await a joiner":
            if td.current_strategy().is_chief:
                (self.folder / "wanted").touch()
            roster = td.current_strategy()._setup.elasticity.membership.roster
            self.checkpointer._archive._saving and self.checkpointer._archive._saving.join()
            wait_for(lambda: not td.current_strategy().is_chief or roster.applicants())
        else:
            wait_for((self.folder / action).exists)


def main(folder):
    name = os.environ.get("NAME") or os.environ["RANK"] + "+" * ("TORCHDIST_JOIN" in os.environ)
    if "NAMESPACE" in os.environ:
        with open(f"/run/netns/{os.environ['NAMESPACE']}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    plan = json.loads((folder / "plan.json").read_text())
    is_awaited = any(each[-1] == "await a joiner" for each in plan.get("faults", []))
    plan |= plan.get(name, {})
    if "release" in plan:
        elastic.VERSION = plan["release"]
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) and "TORCHELASTIC_RUN_ID" in os.environ:
        plan["faults"] = []
    saboteur, calls = Saboteur(folder, name, plan), []
    strategy = td.get_strategy(**{"device": "cpu", "timeout": 60, **plan.get("options", {})})
    training = Training(strategy, plan, saboteur.at)
    checkpointer = td.Checkpointer(folder / "run", every=plan.get("every", 8), **training.objects())

    def train():
        calls.append([strategy.world_size, checkpointer.steps])
        dist.all_reduce(total := torch.ones(1))
        assert total == strategy.group.size == strategy.world_size and dist.get_rank() == strategy.rank
        print(f"rank {strategy.rank} of {strategy.world_size} from step {checkpointer.steps}", flush=True)
        return training.train(checkpointer), training.result()

    if "TORCHDIST_JOIN" in os.environ and is_awaited:  # so that it is admitted at a known step
        wait_for((folder / "wanted").exists)
        (folder / "wanted").unlink()
    if plan.get("restores"):
        checkpointer.restore()
    saboteur.checkpointer = checkpointer
    word, result = checkpointer.run(train)
    assert word == "trained"
    torch.save({"result": result, "calls": calls}, folder / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
