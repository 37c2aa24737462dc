"""What a steady step costs a GPU: waits of the host, launches and NCCL calls. They are counted, not timed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchdist as td
from tests import pool
from tests.gpu import standin
from tests.gpu.marks import NCCL, gpus, stand_in_only
from tests.strategies import loops

pytestmark = [gpus(2), stand_in_only]

WARM, MEASURED = 12, 4  # DDP waits on timing events in its first ten steps


def batches():
    return loops.loader(16 * (WARM + MEASURED), 16)


def layers(norm=nn.Identity):
    return nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(6, 6), norm(6))), nn.Linear(6, 3))


def cost(source, step):
    stream = iter(source)
    for _ in range(WARM):
        step(*next(stream))
    before = {what: standin.count(what) for what in ("launches", "collectives")}
    with standin.host_waits() as waits:
        for _ in range(MEASURED):
            step(*next(stream))
    counts = {what: (standin.count(what) - start) / MEASURED for what, start in before.items()}
    return {**counts, "waits": {line: count / MEASURED for line, count in waits.items()}}


def ours(
    strategy,
    source=batches,
    norm=nn.Identity,
    count=None,
    after=None,
    run=False,
    kind=None,
    measure=cost,
    **options,
):
    model = layers(norm)
    model, optimizer = strategy.prepare(model, (kind or loops.adamw)(model), **options)
    loader = strategy.distribute(source())
    total, saver = (
        td.Variable(0.0),
        td.Checkpointer("unused", model=model, optimizer=optimizer, loader=loader),
    )
    extras = {
        None: lambda loss: None,
        "clipping": lambda loss: strategy.clip_grad_norm_(model.parameters(), 1.0),
        "reduce": strategy.reduce,
        "gather": lambda loss: strategy.gather(loss.detach()),
        "variables": lambda loss: (total.assign_add(1), total.assign_add(loss), strategy.global_step.read()),
    }

    def step(x, y):
        optimizer.zero_grad()
        strategy.backward(loss := F.cross_entropy(model(x), y), count=count and count(y))
        extras.get(after, extras[None])(loss)
        optimizer.step()
        if after == "checkpointer":
            saver.step()

    return measure(loader, (lambda *batch: strategy.run(step, *batch)) if run else step)


def stock(strategy):
    group = torch.distributed.new_group(backend="nccl")
    model = DistributedDataParallel(layers().to(strategy.device), process_group=group)
    optimizer = loops.adamw(model)

    def step(*batch):
        x, y = (each.to(strategy.device, non_blocking=True) for each in batch)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    return cost(batches(), step)


def on_gpu(y):
    return (y >= 0).sum()


FEATURES = {
    "the README's loop": {},
    "a stream": {"source": lambda: list(batches())},
    "count on the GPU": {"count": on_gpu},
    "count on the host": {"count": len},
    "batch norm": {"norm": nn.BatchNorm1d},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16", "after": "variables"},
    "fp16 with SGD": {"precision": "fp16", "kind": loops.sgd},
    "shard_update": {"shard_update": True},
    "run": {"run": True},
    **{after: {"after": after} for after in ("clipping", "reduce", "gather", "variables", "checkpointer")},
    "all at once": {
        "count": on_gpu,
        "norm": nn.BatchNorm1d,
        "precision": "fp16",
        "shard_update": True,
        "run": True,
        "after": "clipping",
    },
}


@pytest.mark.parametrize("name", FEATURES)
def test_the_host_never_waits(name):
    assert [
        each["waits"] for each in pool.run(lambda strategy: ours(strategy, **FEATURES[name]), **NCCL)
    ] == [{}] * 2


def test_it_launches_no_more_than_ddp(tasks):
    def work(strategy):
        return stock(strategy), ours(strategy), ours(strategy, count=len), ours(strategy, count=on_gpu)

    for ddp, plain, host_count, gpu_count in tasks(work, strategy="mirrored", servers=0, **NCCL).results():
        assert (
            host_count["launches"] <= ddp["launches"] and host_count["collectives"] == ddp["collectives"] == 1
        )
        # The cross entropy's own count is on the GPU too.
        assert plain["launches"] <= ddp["launches"] and plain["collectives"] == 2
        assert gpu_count["launches"] <= ddp["launches"] + 10 and gpu_count["collectives"] == 2


@pytest.mark.parametrize("consistency", ["sync", "async"])
def test_under_servers_it_waits_once_and_for_fp16_twice(tasks, consistency):
    def work(strategy):
        found = ours(strategy, norm=nn.BatchNorm1d, count=on_gpu), ours(strategy, precision="fp16")
        return [sum(each["waits"].values()) for each in found]

    for plain, fp16 in tasks(work, device="cuda", servers=2, consistency=consistency).results():
        assert plain == 1 and fp16 <= 2


def test_communicators_do_not_grow_with_models_or_late_parameters():
    def work(strategy):
        before = standin.count("communicators")
        for _ in range(3):
            for expert in (model := strategy.prepare(nn.ModuleList(nn.Linear(4, 4) for _ in range(5)))):
                model.zero_grad()
                strategy.backward(expert(torch.ones(2, 4, device=strategy.device)).mean())
        return standin.count("communicators") - before

    assert pool.run(work, **NCCL) == [2, 2]


def test_a_rank_touches_only_its_own_gpu(tasks):
    def work(strategy):
        ours(strategy, **FEATURES["all at once"])
        return standin.count("contexts")

    assert tasks(work, strategy="mirrored", servers=0, **NCCL).results() == [0b01, 0b10]


@gpus(3)
@pytest.mark.parametrize("rows", [6, 7])
def test_gathering_and_scattering_are_nccls_own(rows):
    def work(strategy):
        group, mine = strategy.group, torch.ones(rows, 2, device=strategy.device)
        group.all_reduce(mine)
        with standin.nccl_calls() as calls:
            group.all_gather(group.reduce_scatter(mine))
        return [call.partition("(")[0] for _, call in calls]

    assert pool.run(work, replicas=3, **NCCL) == [["ReduceScatter", "AllGather"]] * 3


def table_step(strategy, copies, rows, prefetches=False, clips=False):
    kinds = {"ids": td.ShardedEmbedding, "bags": td.ShardedEmbeddingBag}
    tables = td.EmbeddingCollection(
        {
            f"{name} {mode} {copy}": kind(rows, 4 + copy, mode=mode, padding_idx=0)
            for copy in range(copies)
            for name, kind in kinds.items()
            for mode in ("distributed", "localized:0")
        }
    )
    tables, optimizer = strategy.prepare(tables, td.optim.Adam(tables.parameters()))
    offsets = torch.arange(0, 12, 3, device=strategy.device)

    def step(ids):
        features = {name: ids if "ids" in name else (ids, offsets) for name in tables}
        optimizer.zero_grad()
        found = tables(tables.prefetch(features) if prefetches else features)
        strategy.backward(sum(vectors.sum() for vectors in found.values()), reduction="sum")
        if clips:
            strategy.clip_grad_norm_(tables.parameters(), 1.0)
        optimizer.step()

    return cost(torch.randint(999, (WARM + MEASURED, 1, 12), device=strategy.device), step)


@pytest.mark.parametrize(
    ("options", "waits"),
    [({"rows": 999}, 1), ({"rows": 999, "clips": True}, 1), ({"rows": None}, 2)],
    ids=str,
)
def test_a_table_steps_waits_and_nccl_calls_do_not_grow_with_the_tables(options, waits):
    for few, many in pool.run(lambda strategy: [table_step(strategy, n, **options) for n in (1, 3)], **NCCL):
        assert sum(few["waits"].values()) == sum(many["waits"].values()) == waits, many["waits"]
        assert few["collectives"] == many["collectives"]
