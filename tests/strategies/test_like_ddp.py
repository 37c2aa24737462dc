"""What the DistributedDataParallel class gives, we give without it: its hooks, and overlap when compiled."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, gpus
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import TOLERANCE, assert_same, oracle
from torchdist.collectives.transports.backend import Backend

OVER_BACKENDS = [
    pytest.param({"device": "cpu", "transport": "gloo"}, id="gloo"),
    pytest.param(NCCL, id="nccl", marks=gpus(2)),
]
SETUPS = [pytest.param({"device": "cpu", "transport": "shm"}, id="shm"), *OVER_BACKENDS]

HOOKS = {
    "bf16": lambda group: (group, default_hooks.bf16_compress_hook),
    "PowerSGD": lambda group: (
        powerSGD_hook.PowerSGDState(group, matrix_approximation_rank=2, start_powerSGD_iter=2),
        powerSGD_hook.powerSGD_hook,
    ),
}


def weights_after(model, forward, backward, device, rank):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        optimizer.zero_grad()
        backward(loops.classify(forward, [each.to(device) for each in loops.rows(4, 2 * step + rank)]))
        optimizer.step()
    return torch.cat([each.detach().cpu().view(-1) for each in model.parameters()])


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_gives_what_it_gives_under_ddp(setup, name):
    def work(strategy):
        torch.manual_seed(0)
        # Over gloo, DDP itself runs PowerSGD safely only on one bucket.
        width = 600 if strategy.device.type == "cuda" or name == "bf16" else 60
        start = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 3))
        ours, exact, theirs = (copy.deepcopy(start).to(strategy.device) for _ in range(3))
        strategy.prepare(ours, comm_hook=HOOKS[name](None))
        group = dist.new_group(backend="nccl" if strategy.device.type == "cuda" else "gloo")
        ddp = DistributedDataParallel(theirs, process_group=group)
        state, hook = HOOKS[name](group)  # renamed below, since DDP refuses the bf16 hook on CPUs by name
        ddp.register_comm_hook(state, lambda state, bucket: hook(state, bucket))
        runs = [(ours, ours, strategy.backward), (theirs, ddp, torch.Tensor.backward)]
        runs.append((strategy.prepare(exact), exact, strategy.backward))
        results = [weights_after(*run, strategy.device, strategy.rank) for run in runs]
        dist.destroy_process_group(group)
        return results

    for ours, ddps, exact in pool.run(work, **setup):
        assert_same(ours, ddps, 1e-6)
        assert (ours - exact).abs().max() > 1e-5


def averaging(strategy, name):
    """The loop, with a hook that changes nothing on each of its models."""

    def train(strategy, prepare):
        hook = default_hooks.allreduce_hook
        return loops.LOOPS[name](strategy, lambda *args, **options: prepare(*args, comm_hook=hook, **options))

    return loops.run_loop(strategy, train, False)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    "name",
    [
        "large_layers", "gan", "whole_model_unused_on_some", "unused_parameters", "unfrozen_later", "no_sync",
        "accumulation", "bare_backward", "reentrant_checkpointing", "sparse_and_tied",
        "token_mean_with_batch_norm",
    ],
)  # fmt: skip
def test_hooks_keep_the_same_answer(setup, name):
    assert_same(pool.run(averaging, name, **setup), [oracle(name)] * 2, TOLERANCE)


@pytest.mark.parametrize("setup", OVER_BACKENDS)
def test_powersgd_on_several_buckets_with_a_layer_that_joins_late(setup):
    def work(strategy):
        model = nn.Sequential(nn.Linear(6, 600), *(nn.Linear(600, 600) for _ in range(3)), nn.Linear(600, 3))
        model[1].requires_grad_(False)
        state, hook = HOOKS["PowerSGD"](None)
        strategy.prepare(model, comm_hook=(state, hook))
        for _ in range(2):
            weights = weights_after(model, model, strategy.backward, strategy.device, strategy.rank)
            model.requires_grad_()
        return weights, state.iter, len(state.error_dict)

    chiefs, others = pool.run(work, **setup)
    assert_same(list(chiefs), list(others), 0)
    assert chiefs[0].isfinite().all() and chiefs[1:] == (13, 3)  # the step that adds a bucket counts twice


def test_a_lost_rank_ends_the_wait_for_a_hook(tasks):
    def work(strategy):
        def leaving(group, bucket):
            if strategy.rank:
                raise KeyError("in the hook")
            return default_hooks.allreduce_hook(group, bucket)

        model = strategy.prepare(nn.Linear(2, 2), comm_hook=leaving)
        strategy.backward(model.bias.sum())

    error = tasks(work, strategy="mirrored", servers=0, timeout=1000).error(0)
    assert isinstance(error, td.CollectiveError) and error.ranks == [1] and "in the hook" in str(error)


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        ("bf16", "one of DDP's hooks"),
        ((default_hooks.allreduce_hook, None), "in that order"),
        (powerSGD_hook.powerSGD_hook, "needs its state"),
    ],
)
def test_a_bad_hook_is_refused_on_one_device_too(hook, words):
    with pytest.raises(TypeError, match=words):
        td.get_strategy(device="cpu").prepare(nn.Linear(2, 2), comm_hook=hook)


def test_powersgd_is_refused_with_fp16():
    with pytest.raises(ValueError, match="Use precision='bf16'"):
        td.get_strategy(device="cpu").prepare(
            nn.Linear(2, 2), precision="fp16", comm_hook=HOOKS["PowerSGD"](None)
        )


def test_servers_refuse_a_hook():
    with pytest.raises(ValueError, match="parameter_server does not make"):
        strategy = td.get_strategy("parameter_server", device="cpu")
        strategy.prepare(nn.Linear(2, 2), comm_hook=default_hooks.allreduce_hook)


@pytest.mark.parametrize("setup", OVER_BACKENDS)
def test_a_compiled_models_first_bucket_leaves_before_backward_ends(setup):
    def work(strategy):
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.aot_autograd import make_boxed_func

        def noting(graph, _):
            return make_boxed_func(lambda *args: (graph(*args), events.append("graph"))[0])

        def sending(*args):
            events.append("bucket")
            plain(*args)

        torch._dynamo.reset()
        events, plain = [], Backend.start_all_reduce
        model = strategy.prepare(
            nn.Sequential(
                *(each for _ in range(3) for each in (nn.Linear(1024, 1024), nn.ReLU(inplace=True)))
            )
        )
        backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=noting)
        compiled, x = torch.compile(model, backend=backend, fullgraph=True), torch.ones(2, 1024)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Backend, "start_all_reduce", sending)
            for forward in (model, compiled):
                events.clear()
                model.zero_grad()
                strategy.backward(forward(x.to(strategy.device)).mean())
        torch.export.export(model, (x.to(strategy.device),), strict=True)  # which needs one whole graph
        strategy.close()
        assert DistributedDataParallel._get_active_ddp_module() is None
        return "graph" in events[events.index("bucket") :]

    assert pool.run(work, **setup) == [True, True]


def with_a_transform(model, x):
    return torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)


def with_a_changed_alias(model, x):
    hidden = model[0](x)
    alias = hidden[0]
    hidden.add_(model[1:](hidden.clone()))
    return model[1](alias)


@pytest.mark.slow
@pytest.mark.parametrize("forward", [with_a_transform, with_a_changed_alias])
def test_a_graph_that_torch_cannot_cut_still_compiles(forward):
    def work(strategy):
        model = strategy.prepare(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3))))
        x = torch.ones(2, 1024)
        torch.testing.assert_close(torch.compile(forward, backend="aot_eager")(model, x), forward(model, x))

    pool.run(work, device="cpu", transport="gloo")


def test_ddps_own_class_would_train_the_replicas_apart_in_silence():
    """Why we do not use it: it reduces only after its own `forward`, and loops also call a model's parts."""

    def work(strategy):
        def train(_, prepare):
            model = loops.mlp()
            wrapper = DistributedDataParallel(model)
            parts = [each.chunk(2)[strategy.rank] for each in loops.rows(8)]
            loops.classify(lambda x: model[2](model[0](x)), parts).backward()
            return [each.grad for each in wrapper.parameters()]

        return loops.run_loop(Plain(), train, False)[1][0]

    chiefs, others = pool.run(work, device="cpu")
    assert (chiefs - others).abs().max() > 1e-3
