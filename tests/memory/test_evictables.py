import pytest
import torch
from torch import nn

from tests.gpu.marks import gpus
from tests.memory.device import MIB
from tests.memory.traces import Buffer, empty, fits, rescue
from torchdist import memory

pytestmark = gpus(1)

UNIT = 32 * MIB


def program(recover):
    """Weights of 2 units, and a step that holds 11 while it is loaded, on a device of 15."""
    weights, loads = Buffer(2 * UNIT, 0, whole=True), []
    step = memory.evictable(lambda: (empty(11 * UNIT), loads.append(1))[0], name="step")

    def train():
        with step as workspace:
            return len(workspace)

    def gather():
        return empty(4 * UNIT)

    for _ in range(20):
        recover(train)
    assert len(loads) == 1 and not fits(4 * UNIT)
    gathered = recover(gather)
    assert not step.loaded
    del gathered
    empty(13 * UNIT)
    pairs = [(empty(3 * UNIT), Buffer(2 * MIB, number, whole=True)) for number in range(4)]
    scattered = [small for _, small in pairs]
    del pairs
    assert not fits(11 * UNIT)
    assert recover(train) == 11 * UNIT and len(loads) == 2
    assert all(each.is_intact() for each in (weights, *scattered))


def in_auto_defrag(fn):
    with memory.auto_defrag():
        return fn()


@pytest.mark.parametrize("recover", [memory.run, in_auto_defrag])
def test_a_program_is_unloaded_for_a_gather_and_compacted_back_in(gpu, recover):
    gpu(15 * UNIT // MIB)
    program(recover)


def test_without_recovery_it_raises(gpu):
    gpu(15 * UNIT // MIB)
    with pytest.raises(torch.OutOfMemoryError):
        program(lambda fn: fn())


@pytest.mark.parametrize("recover", [memory.run, in_auto_defrag])
def test_the_least_recently_used_go_first_and_only_as_many_as_needed(gpu, recover):
    gpu(4 * UNIT // MIB)
    handles = [
        memory.evictable(lambda: nn.ParameterList([nn.Parameter(empty(UNIT), False)])) for _ in range(4)
    ]
    for number in (0, 2, 3, 1):
        with handles[number]:
            pass
    with handles[0]:
        assert not fits(UNIT)
        recover(lambda: empty(UNIT))
    assert [each.loaded for each in handles] == [True, True, False, True]


def test_the_error_says_what_could_not_be_unloaded(gpu):
    gpu(2 * UNIT // MIB)
    held, busy = (memory.evictable(lambda: empty(UNIT), name=name) for name in ("held", "busy"))
    with held as value:
        pass
    with (
        busy,
        pytest.raises(
            memory.ResourceExhaustedError, match=r"(?s)'held', which frees nothing.*not unloaded: busy"
        ),
    ):
        rescue(UNIT)
    assert len(value) == UNIT


def test_a_parked_model_and_optimizer_come_back_as_they_were(gpu, computer):
    def train(disturb):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2048, 2048), nn.BatchNorm1d(2048)).to(computer)
        optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(4, 2048, device=computer)
        handles = [memory.parked(model), memory.parked(optimizer)]
        for _ in range(2):
            with handles[0], handles[1]:
                model(x).square().mean().backward()
                optimizer.step()
            disturb(handles)
        with handles[0]:
            return model[0].weight[:8].tolist()

    def disturb(handles):
        assert not fits(190 * MIB)
        rescue(190 * MIB)
        assert not any(each.loaded for each in handles)

    gpu(200)
    assert train(disturb) == train(lambda handles: None)


def test_a_cuda_graph_holds_tensors_still_until_it_is_unloaded(gpu):
    gpu(400)
    empty(300 * MIB)
    weight, x = torch.randn(1024, 1024, device="cuda"), torch.randn(1024, device="cuda")
    handle = memory.cuda_graph(lambda x: weight * x, x)
    with handle as replay:
        assert not memory.defragment().moved_bytes and torch.equal(replay(2 * x), weight * (2 * x))
    del replay
    rescue(330 * MIB)
    assert not handle.loaded
    with handle as replay:
        assert torch.equal(replay(x), weight * x)


def test_a_cuda_graph_follows_weights_that_have_been_parked(gpu):
    gpu(400)
    model, x = (
        nn.ParameterList([torch.randn(1024, 1024)]).requires_grad_(False).cuda(),
        torch.randn(1024).cuda(),
    )
    weights, graph = memory.parked(model), memory.cuda_graph(lambda x: model[0] * x, x)
    with weights, graph as replay:
        expected, address = replay(x).clone(), model[0].data_ptr()
    weights._evict()
    squatters = [torch.zeros(1024, 1024, device="cuda") for _ in range(8)]
    with weights, graph as replay:
        assert address in [each.data_ptr() for each in squatters] and torch.equal(replay(x), expected)
