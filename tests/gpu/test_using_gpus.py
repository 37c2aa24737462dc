"""Choosing GPUs, moving to and from them, and living beside CUDA's other features."""

import copy
import os
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import torchdist as td
from tests import pool
from tests.gpu import device, standin
from tests.gpu.marks import NCCL, TWO_RANKS, gpus, real_only, stand_in_only
from tests.jobs import finish
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same
from torchdist.collectives.calls import Operation
from torchdist.collectives.transports.nccl import Nccl

pytestmark = gpus(1)


@pytest.mark.parametrize("options", [{"strategy": "mirrored", "servers": 0}, {}], ids=["mirrored", "servers"])
def test_two_ranks_on_one_gpu_are_refused(tasks, options):
    job = tasks(lambda strategy: None, device="cuda:0", **options)
    for rank in range(2):
        words = str(job.error(rank))
        assert "ranks 0, 1 are on the same one" in words and ("transport='gloo'" in words) == bool(options)


def test_so_are_two_members_of_a_group():
    def work(strategy):
        with pytest.raises(ValueError, match="NCCL needs a GPU for each rank"):
            td.Group("crowded", 2, strategy.rank).all_reduce(torch.ones(1, device="cuda:0"))

    pool.run(work, device="cpu")


@pytest.mark.parametrize(
    ("visible", "words"), [("0", "2 ranks but 1 GPUs"), ("", "shows 0 GPUs. Check CUDA_VISIBLE")]
)
def test_too_few_gpus_are_refused_before_any_peer_is_awaited(jobs, visible, words):
    variables = {
        "WORLD_SIZE": 2,
        "LOCAL_WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": jobs.port(),
        "TORCHELASTIC_USE_AGENT_STORE": True,  # another launcher might show each rank a GPU of its own
    }
    script = jobs.script("td.get_strategy(device='cuda')")
    assert words in finish(
        jobs.start(script, RANK=1, LOCAL_RANK=1, CUDA_VISIBLE_DEVICES=visible, **variables), 1
    )


def test_a_group_of_one_rank_runs_nccl_itself():
    """A real job of one rank needs no transfers, so on a lone GPU only this reaches NCCL."""

    def work(_, transports):
        mine = torch.arange(6.0, device="cuda:0")
        nccl, total = Nccl(dist.HashStore(), 0, 1, mine.device, transports.watchdog), torch.empty_like(mine)
        try:
            nccl.all_reduce(mine, total, "sum")
            nccl.all_gather([total.view(torch.uint8)])
            share = nccl.reduce_scatter(total, [6], "sum")
            nccl.all_to_all(share.view(torch.uint8), total.zero_().view(torch.uint8), [[24]])
            transports.watchdog.wait_until(lambda: not nccl.is_behind())
        finally:
            nccl.close()
        return total.tolist()

    assert td.get_strategy(device="cuda:0")._mesh.step.call(Operation("a test", b"", work)) == list(range(6))


@pytest.mark.parametrize("setup", TWO_RANKS)
def test_broadcast_keeps_each_tensors_kind_of_device(setup):
    def work(strategy):
        mine = {"host": torch.ones(2), "gpu": [torch.ones(2, device=strategy.device)], "number": 3}
        found = strategy.broadcast(mine if strategy.is_chief else None)
        return found["host"].is_cpu and found["gpu"][0].device == strategy.device

    assert pool.run(work, **setup) == [True, True]
    assert (
        pool.run(lambda strategy: strategy.broadcast(torch.ones(1).cuda()).is_cuda, device="cpu")
        == [True] * 2
    )


@pytest.mark.parametrize("setup", TWO_RANKS)
@pytest.mark.parametrize("shard_update", [False, True])
def test_empty_tensors(setup, shard_update):
    def train(strategy, prepare):
        model = loops.mlp()
        model.nothing, model.one = nn.Parameter(torch.empty(0, 3)), nn.Parameter(torch.ones(1))
        model.register_buffer("none", torch.empty(0))
        gathered = []

        def loss(model, batch):
            gathered.append(strategy.gather((batch[0][batch[0][:, 0] > 1], batch[0][:, :0])))
            return loops.classify(model, batch) * model.one.sum() + model.nothing.sum()

        loops.train(strategy, prepare, model=model, loss=loss)
        return gathered

    for result in pool.run(loops.run_loop, train, shard_update, **setup):
        assert_same(result, loops.run_loop(Plain(), train, False), TOLERANCE)


@pytest.mark.parametrize(("pinned", "by_loader"), [(False, False), (True, False), (True, True)])
def test_batches_are_pinned_and_copied_on_a_stream_of_their_own(monkeypatch, pinned, by_loader):
    copies, plain = [], torch.Tensor.to

    def to(tensor, *args, **kwargs):
        is_beside = torch.cuda.current_stream() != torch.cuda.default_stream()
        copies.append(tensor.is_pinned() and kwargs["non_blocking"] and is_beside and tensor is not buffer)
        return plain(tensor, *args, **kwargs)

    buffer = torch.empty(4, pin_memory=pinned)
    loader = td.get_strategy(device="cuda:0").distribute(
        DataLoader(range(3), collate_fn=lambda numbers: buffer.fill_(numbers[0]), pin_memory=True)
        if by_loader
        else (buffer.fill_(number) for number in range(3))
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "to", to)
        batches = list(loader)
    assert copies == [True] * 3 and [batch.tolist() for batch in batches] == [[n] * 4 for n in range(3)]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_can_be_prepared():
    plain = loops.mlp()
    model = td.MirroredStrategy(device="cuda:0").prepare(torch.jit.script(loops.mlp()))
    model.load_state_dict(plain.state_dict())
    assert torch.equal(model.state_dict()["0.weight"].cpu(), plain[0].weight)


@pytest.mark.parametrize("how", [{}, {"fused": True}], ids=["default", "fused"])
def test_channels_last_resumes_in_fp16(tmp_path, how):
    strategy, x, weights = td.get_strategy(device="cuda:0"), torch.randn(2, 3, 5, 5).cuda(), []
    for steps in (2, 1):
        model = nn.Conv2d(3, 4, 3).cuda().to(memory_format=torch.channels_last)
        _, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters(), **how), precision="fp16")
        saver = td.Checkpointer(tmp_path, model=model, optimizer=optimizer)
        saver.restore()
        for step in range(steps):
            optimizer.zero_grad()
            strategy.backward(model(x).square().mean() / 100)
            optimizer.step()
            if (steps, step) == (2, 0):
                saver.save()
                saver.wait()
        weights.append(model.weight)
    assert torch.equal(*weights) and strategy.global_step.read() == 2


def test_a_copy_of_a_prepared_model_needs_no_torchdist():
    model = td.MirroredStrategy(device="cuda:0").prepare(loops.mlp())
    data = pickle.dumps(model)
    assert b"torchdist" not in data
    for twin in (pickle.loads(data), copy.deepcopy(model)):
        twin.load_state_dict(twin.state_dict())
        assert torch.equal(twin[0].weight, model[0].weight)


@gpus(2)
@pytest.mark.parametrize("holds_the_step", [False, True])
def test_our_threads_do_not_break_a_capture(holds_the_step):
    def work(strategy):
        model, x = strategy.prepare(nn.Linear(4, 2)), torch.ones(3, 4, device=strategy.device)
        for _ in range(3):
            strategy.backward(model(x).sum())
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            doubled = (strategy.reduce(x, "sum") if holds_the_step else x) * 2
            time.sleep(0.3)  # they look every 0.1 s
        strategy.state_dict(model)
        if not holds_the_step:  # the stand-in replays no transfers
            x.add_(1)
            graph.replay()
            assert doubled.unique().tolist() == [4]

    pool.run(work, **NCCL)


def staged(strategy, folder, stop):
    """With a table, a sharded optimizer and batch norm."""
    torch.manual_seed(0)
    kind = nn.Embedding if isinstance(strategy, Plain) else td.ShardedEmbedding
    table, dense = (
        kind.from_pretrained(torch.randn(3, 6).double(), freeze=False),
        loops.mlp(nn.BatchNorm1d(9)),
    )
    model = nn.ModuleList([table, dense.double()])
    model, optimizer = strategy.prepare(model, loops.adamw(model), shard_update=True)
    loader, saver = strategy.distribute(loops.loader(42, shuffle=True)), None
    if folder:
        saver = td.Checkpointer(folder, model=model, optimizer=optimizer, loader=loader, every=1)
        saver.restore()
    for x, y in (batch for _ in (loader.epochs(2) if saver else range(2)) for batch in loader):
        optimizer.zero_grad()
        strategy.backward(loops.classify(dense, (x + table(y), y)))
        optimizer.step()
        if saver and (saver.step() or saver.steps == stop):
            return saver.wait()
    return loops._plain_values([strategy.state_dict(model), strategy.state_dict(optimizer)])


@pytest.mark.parametrize("setup", TWO_RANKS)
def test_a_checkpoint_goes_from_gpus_to_cpus_and_back(tmp_path, setup):
    pool.run(staged, tmp_path, 4, **setup)
    pool.run(staged, tmp_path, 8, replicas=3, device="cpu")
    assert_same(pool.run(staged, tmp_path, None, **setup), [staged(Plain(), None, None)] * 2, TOLERANCE)


@gpus(2)
@stand_in_only
def test_replicas_repeat_a_step_that_ran_out_of_memory_anywhere():
    def trained(strategy, doomed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Linear(600, 3))
        model, optimizer = strategy.prepare(model, loops.sgd(model))

        def step(*batch):
            optimizer.zero_grad()
            strategy.backward(loops.classify(model, batch), count=torch.ones_like(batch[1]).sum())
            counts.append(standin.fail_at(-1))
            optimizer.step()

        counts = []
        for number, batch in enumerate(strategy.distribute(loops.loader(24))):
            standin.fail_at(doomed if number == 1 else -1)
            with standin.lagging(2):
                strategy.run(step, *batch)
        return loops._plain_values(strategy.state_dict(model)), counts[1]

    def work(strategy):
        expected, allocations = trained(strategy, -1)
        for doomed in range(0, count := strategy.reduce(allocations, "min"), 7):
            assert_same(trained(strategy, doomed if doomed % 2 == strategy.rank else -1)[0], expected, 0)
        return count

    assert min(pool.run(work, **NCCL)) > 30


@pytest.mark.parametrize("allocator", ["cudaMallocAsync", pytest.param("pluggable", marks=stand_in_only)])
def test_run_under_another_allocator(jobs, allocator):
    script = f"""
    from torchdist import memory
    if {allocator == "pluggable"}:
        names = os.environ["LD_PRELOAD"], "host_gpu_malloc", "host_gpu_free"
        torch.cuda.change_current_allocator(torch.cuda.CUDAPluggableAllocator(*names))
    strategy = td.get_strategy(device="cuda:0")
    model = strategy.prepare(torch.nn.Linear(4, 2))
    strategy.run(lambda: strategy.backward(model(torch.ones(3, 4, device="cuda")).sum()))
    with memory.auto_defrag():
        print(torch.cuda.get_allocator_backend(), model.bias.grad.tolist(), memory.defragment().moved_bytes)
    if {allocator != "pluggable"}:
        strategy.run(torch.empty, 1 << 48, device="cuda")
    """
    setting = {} if allocator == "pluggable" else {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    output = finish(jobs.start(jobs.script(script), CUDA_VISIBLE_DEVICES=visible, **setting), len(setting))
    assert f"{allocator} [3.0, 3.0] 0" in output and ("ResourceExhaustedError" in output) == bool(setting)


@gpus(2)
def test_a_call_behind_an_asynchronous_one_stays_on_the_callers_stream():
    def work(strategy):
        with torch.cuda.stream(torch.cuda.Stream()), device.lagging(20):
            mine = torch.ones(4, device=strategy.device)
            time.sleep(0.1 * strategy.rank)
            handle = strategy.group.all_reduce(mine, async_op=True)
            time.sleep(0.02)
            return (strategy.reduce(mine * 2, "sum") + 1).tolist(), handle.wait().tolist()

    assert pool.run(work, **NCCL) == [([5] * 4, [2] * 4)] * 2


@pytest.mark.parametrize("kind", [nn.RNN, pytest.param(nn.LSTM, marks=real_only)])
def test_an_rnn_keeps_its_small_gradients_under_bf16(kind):
    strategy, plain = td.get_strategy(device="cuda:0"), kind(4, 4)
    model, x = strategy.prepare(copy.deepcopy(plain), precision="bf16"), torch.randn(3, 2, 4).bfloat16()
    for each, rows in ((plain, x.float()), (model, x.cuda())):
        packed = nn.utils.rnn.pack_padded_sequence(rows, [3, 2])
        (each(packed)[0].data.sum() * 1e-10).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() < 2e-3 * theirs.grad.norm()  # cuDNN uses TF32
