import contextlib
import gc
import re
import signal

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.gpu import standin
from tests.gpu.marks import gpus
from tests.memory import device, traces
from tests.memory.device import MIB
from tests.memory.traces import Buffer, empty, fits, rescue
from torchdist import memory
from torchdist.cli import main
from torchdist.memory import moving

pytestmark = gpus(1)

UNIT = 64  # MiB, for a GiB at 1/16 scale


def seven_buffers(gpu, **options):
    gpu(15 * UNIT, **options)
    empty(14 * UNIT * MIB)
    buffers = [Buffer(2 * UNIT * MIB, number) for number in range(7)]
    del buffers[2], buffers[0]
    assert not fits(4 * UNIT * MIB)
    return buffers


def moved(buffers, addresses):
    return sum(each.tensor.data_ptr() != address for each, address in zip(buffers, addresses, strict=True))


def test_seven_buffers(gpu, caplog):
    buffers = seven_buffers(gpu)
    for each in buffers:
        each.fill()
    addresses, state = [each.tensor.data_ptr() for each in buffers], memory.report()
    assert (state.allocated, state.largest_free) == (10 * UNIT * MIB, 2 * UNIT * MIB)
    assert state.fragmentation == pytest.approx(0.6) and "60%" in str(state)
    assert rescue(4 * UNIT * MIB).is_cuda
    assert all(each.is_intact() for each in buffers) and moved(buffers, addresses) == 1
    (line,) = caplog.messages
    assert "256.00 MiB" in line and "moved 128.00 MiB" in line


@pytest.mark.parametrize("expandable", [False, True])
def test_alternate_blocks(gpu, expandable):
    gpu(400, expandable=expandable)
    buffers = [Buffer(8 * MIB, number, whole=True) for number in range(50 if expandable else 40)][::2]
    assert not fits(170 * MIB)
    rescue(170 * MIB)
    assert all(each.is_intact() for each in buffers)


def test_blocks_go_back_without_being_rounded_up(gpu):
    gpu(300)
    empty(300 * MIB)
    buffers = [Buffer(7 * MIB, number, whole=True) for number in range(42)]
    del buffers[5::12]
    assert not fits(30 * MIB)
    rescue(30 * MIB)
    assert memory.defragment().released_bytes >= 30 * MIB and all(each.is_intact() for each in buffers)


def test_holes_of_another_stream(gpu):
    gpu(200)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        empty(200 * MIB)
        kept = Buffer(20 * MIB, 0, whole=True)
    assert not fits(150 * MIB)
    made = rescue(150 * MIB)
    owners = {each["address"]: each["stream"] for each in torch.cuda.memory_snapshot()}
    assert kept.is_intact() and owners[kept.tensor.data_ptr()] == stream.cuda_stream and made.is_cuda


def test_an_idle_pool(gpu):
    gpu(200)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        empty(150 * MIB)
    torch.cuda.empty_cache()
    assert not fits(150 * MIB)
    rescue(150 * MIB)
    with torch.cuda.use_mem_pool(pool):
        inside = empty(20 * MIB)
    assert pool.use_count() == 1 and [each["address"] for each in pool.snapshot()] == [inside.data_ptr()]


def test_small_blocks(gpu):
    gpu(40)
    buffers = [Buffer(MIB // 4, number, whole=True) for number in range(160)][::2]
    for size in (MIB, 12 * MIB):
        assert not fits(size)
        rescue(size)
    assert all(each.is_intact() for each in buffers)


def test_garbage_is_collected_first(gpu, caplog):
    gpu(100)
    cycle = [empty(80 * MIB)]
    cycle.append(cycle)
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        del cycle
        assert not fits(80 * MIB)
        rescue(80 * MIB)
    assert "garbage" in caplog.text and "moved" not in caplog.text


@pytest.mark.parametrize("expandable", [False, True])
def test_seeded_traces(expandable):
    failed = 0
    for seed in range(12):
        with device.sized(traces.SIZE, expandable):
            live, request = traces.history(seed)
            if not fits(request):
                failed += 1
                rescue(request)
                assert all(each.is_intact() for each in live), seed
            del live
    assert failed >= 3


def test_a_graph_and_its_views_and_versions_survive(gpu, computer):
    def run(disturb):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(600, 600), nn.ReLU(), nn.BatchNorm1d(600), nn.Linear(600, 600)).to(
            computer
        )
        optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(600, 600, device=computer)
        for _ in range(2):
            loss = model(x).sin().square().mean()
            view = model[0].weight[3:5]
            versions = [each._version for each in model.parameters()]
            disturb()
            assert versions == [each._version for each in model.parameters()]
            assert view.data_ptr() == model[0].weight[3].data_ptr()
            loss.backward()
            optimizer.step()
        return [each.tolist() for each in model.state_dict().values()]

    def disturb():
        done = memory.defragment()
        assert not done.unmoved or not standin.is_active()  # a real GPU has libraries' workspaces
        results.append(done)

    gpu(400)
    expected, results = run(lambda: None), []
    torch.cuda.empty_cache()
    empty(300 * MIB)
    assert run(disturb) == expected
    assert results[0].moved_bytes > 5 * 600 * 600 * 4 and results[0].released_bytes > 250 * MIB


def test_looking_for_tensors_repeats_no_checkpointed_layer(gpu, computer):
    calls, x = [], torch.ones(9, device=computer, requires_grad=True)
    loss = checkpoint(lambda x: calls.append(1) or x.sin().cos(), x, use_reentrant=False).sum()
    memory.defragment()
    assert len(calls) == 1
    loss.backward()
    assert len(calls) == 2


HOLDERS = {
    "pinned": lambda tensor: memory.pin(tensor[:1]) is None,
    "DLPack": lambda tensor: tensor.__dlpack__(),
    "outside Python": lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor[1:])),
    "__cuda_array_interface__": lambda tensor: tensor.__cuda_array_interface__,
}


@pytest.mark.parametrize("reason", HOLDERS)
def test_what_is_held_elsewhere_stays_and_is_reported(gpu, reason):
    buffers = seven_buffers(gpu)
    addresses, holders = (
        [each.tensor.data_ptr() for each in buffers],
        [HOLDERS[reason](each.tensor) for each in buffers],
    )
    with pytest.raises(
        memory.ResourceExhaustedError, match=r"(?s)256.00 MiB.*Live: 640.00 MiB.*Could not move.*Tried"
    ) as caught:
        rescue(4 * UNIT * MIB)
    assert isinstance(caught.value, torch.OutOfMemoryError) and not moved(buffers, addresses) and holders
    assert reason in str(caught.value) or reason == "outside Python"
    assert sum(memory.defragment().unmoved.values()) >= 10 * UNIT * MIB


def test_unusual_tensors_are_no_obstacle(gpu):
    with torch.no_grad():
        others = [
            nn.Linear(2, 2).weight[0],
            torch.eye(2).to_sparse(),
            torch.ones(1, device="meta"),
            nn.LazyLinear(1),
        ]
    with torch.inference_mode():
        others.append(nn.Linear(2, 2))
    buffers = seven_buffers(gpu)
    gc.freeze()
    rescue(4 * UNIT * MIB)
    assert all(each.is_intact() for each in buffers)


def test_the_others_move_around_a_pinned_one(gpu):
    buffers = seven_buffers(gpu)
    address = memory.pin(buffers[0].tensor).data_ptr()
    rescue(4 * UNIT * MIB)
    assert buffers[0].tensor.data_ptr() == address and all(each.is_intact() for each in buffers)


def test_real_exhaustion_moves_nothing(gpu):
    buffers = seven_buffers(gpu)
    addresses = [each.tensor.data_ptr() for each in buffers]
    with pytest.raises(memory.ResourceExhaustedError, match=r"Free now: 320.00 MiB"):
        rescue(6 * UNIT * MIB)
    assert not moved(buffers, addresses)


def tight(gpu):
    """Only the host has room for what must move."""
    gpu(200)
    empty(200 * MIB)
    buffers = [Buffer(size * MIB, size, whole=True) for size in (20, 30, 20, 31, 20, 32, 20)][1::2]
    return buffers


@pytest.mark.parametrize(("method", "error"), [("resize_", MemoryError), ("copy_", KeyboardInterrupt)])
def test_a_failure_at_any_point_loses_no_tensor(gpu, monkeypatch, method, error):
    plain = getattr(torch.UntypedStorage, method)
    for doomed in range(6):
        calls, buffers = iter(range(100)), tight(gpu)

        def failing(*args, calls=calls, doomed=doomed):
            if next(calls) == doomed:
                raise error
            return plain(*args)

        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(torch.UntypedStorage, method, failing)
            memory.defragment()
        assert all(each.is_intact() for each in buffers)
        del buffers


@pytest.mark.parametrize("small", [0.75, 0.68, 0.39, 1])
@pytest.mark.parametrize("large", [4, 8])
def test_a_compaction_that_cannot_help_leaves_every_tensor_whole(gpu, small, large):
    gpu(256)
    sizes = [small] * (75 * int(2 / small)) + [7] * large
    buffers = [Buffer(int(size * MIB), seed) for seed, size in enumerate(sizes)]
    with pytest.raises(memory.ResourceExhaustedError, match="no room for"):
        rescue(110 * MIB)
    assert all(each.is_intact() for each in buffers)


def test_small_tensors_that_get_no_segment_go_back_among_the_large(gpu, monkeypatch):
    gpu(100)
    empty(60 * MIB)
    large = Buffer(11 * MIB, 0)
    memory.pin(large.tensor)
    buffers = [Buffer(MIB // 4, seed) for seed in range(160)][::8]
    monkeypatch.setattr(moving.Mover, "_move_on_device", lambda *args: False)
    monkeypatch.setattr(moving.Mover, "_reserve", lambda *args: device.resize(MIB))
    assert memory.defragment().moved_bytes
    assert all(each.is_intact() for each in (large, *buffers))


def test_a_signal_waits_until_the_tensors_are_back(gpu, monkeypatch):
    buffers, seen, plain = tight(gpu), [], moving.put_back_staged
    before = signal.signal(
        signal.SIGUSR1,
        lambda *_: seen.append(all(each.tensor.untyped_storage().nbytes() for each in buffers)),
    )
    monkeypatch.setattr(moving, "put_back_staged", lambda: signal.raise_signal(signal.SIGUSR1) or plain())
    try:
        memory.defragment()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == [True, True]


def test_tensors_whose_room_is_taken_wait_on_the_host(gpu, monkeypatch):
    buffers, plain = tight(gpu), moving.Mover._reserve
    with (
        monkeypatch.context() as patch,
        pytest.raises(memory.ResourceExhaustedError, match="waiting in host memory"),
    ):
        patch.setattr(moving.Mover, "_reserve", lambda *args: device.resize(MIB) or plain(*args))
        memory.defragment()
    device.resize(400 * MIB)
    memory.defragment()
    assert all(each.is_intact() for each in buffers)


def test_a_repeated_operation_draws_the_same_numbers(gpu, computer):
    torch.manual_seed(0)
    expected = (
        torch.rand(4 * UNIT * MIB // 4, device=computer)[-3:].tolist(),
        torch.rand(3, device=computer).tolist(),
    )
    buffers = seven_buffers(gpu)
    torch.manual_seed(0)
    with memory.auto_defrag():
        made = torch.rand(4 * UNIT * MIB // 4, device=computer)
    last = made[-3:].tolist()
    del made, buffers
    assert (last, torch.rand(3, device=computer).tolist()) == expected


def test_an_operation_that_writes_to_an_input_is_not_repeated(gpu):
    buffers, grown = seven_buffers(gpu), empty(0)
    with pytest.raises(memory.ResourceExhaustedError, match=r"memory\.run"), memory.auto_defrag():
        grown.resize_(4 * UNIT * MIB)
    assert buffers


@pytest.mark.parametrize(("units", "verdict"), [(4, "Fragmentation"), (6, "Real exhaustion")])
def test_the_command_reads_a_real_snapshot(gpu, tmp_path, capsys, units, verdict):
    buffers = seven_buffers(gpu)
    torch.cuda.memory._record_memory_history(stacks="python")
    assert not fits(units * UNIT * MIB) and buffers
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot")
    torch.cuda.memory._record_memory_history(None)
    assert main(["memory", str(tmp_path / "snapshot")]) == 0
    assert re.search(rf"(?s)896.00 MiB +256.00 MiB  \.+:?#+:?\.+:?#+\n.*{verdict}", capsys.readouterr().out)
