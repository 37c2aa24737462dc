"""What `prepare` keeps, what it adds, and what it refuses."""

import contextlib
import copy
import gc
import inspect
import io
import itertools
import shutil
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchdist as td
from tests import pool
from tests.strategies import loops
from tests.strategies.plain import Plain
from tests.strategies.test_same_answer import assert_same
from torchdist.eager import eager
from torchdist.strategies.common import weighting, weightless

TRANSPORTS = pytest.mark.parametrize("transport", ["shm", "gloo"])


def test_the_model_and_optimizer_stay_themselves():
    def work(strategy):
        model = loops.Language(tied=True, norm=True)
        keys, optimizer = list(model.state_dict()), loops.adamw(model)
        assert strategy.prepare(model, optimizer, precision="bf16", shard_update=True) == (model, optimizer)
        assert type(model) is loops.Language and type(model.norm) is nn.BatchNorm1d
        assert type(optimizer) is torch.optim.AdamW and model.head.weight is model.embedding.weight
        assert list(model.state_dict()) == keys == list(strategy.state_dict(model))
        assert list(inspect.signature(model.forward).parameters) == ["tokens"]
        assert strategy.prepare(model) is model

    pool.run(work)


def test_a_copy_is_a_plain_model():
    def work(strategy):
        model = strategy.prepare(loops.mlp(nn.BatchNorm1d(9)), precision="bf16")
        if strategy.is_chief:  # alone, so any communication would be a mismatch
            file, plain, x = io.BytesIO(), loops.mlp(nn.BatchNorm1d(9)), torch.randn(5, 6)
            plain.load_state_dict(model.state_dict())
            torch.save(model, file)
            plain(x).sum().backward()
            for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
                assert all(
                    vars(a).keys() == vars(b).keys()
                    for a, b in zip(twin.modules(), plain.modules(), strict=True)
                )
                twin(x).sum().backward()
                assert torch.equal(twin[0].weight.grad, plain[0].weight.grad)
            assert model[0].weight.grad is None and model[1].num_batches_tracked == 0
        strategy.barrier()

    pool.run(work)


@TRANSPORTS
def test_a_dropped_model_is_freed(transport):
    def work(strategy):
        for _ in range(2):
            model = loops.mlp(nn.BatchNorm1d(9))
            loops.train(strategy, strategy.prepare, loops.loader(42), model, shard_update=True)
            weight = weakref.ref(model[0].weight)
            del model
            if strategy.is_chief:  # ranks collect garbage at different times
                for _ in range(3):
                    gc.collect()
                assert weight() is None

    pool.run(work, transport=transport)


def compiled(strategy, when, backend):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = loops.mlp(nn.BatchNorm1d(9)).double()
    optimizer, inner = loops.sgd(model), model
    if when == "before":
        model = torch.compile(model, backend=backend)
    model, optimizer = strategy.prepare(model, optimizer, shard_update=True)
    if when == "after":
        model = torch.compile(model, backend=backend)

    def step(x, y):
        optimizer.zero_grad()
        strategy.backward(F.cross_entropy(model(x.double()), y))
        optimizer.step()

    step = torch.compile(step, backend=backend) if when == "whole step" else step
    for batch in loops.epochs(strategy, loops.loader(42)):
        step(*batch)
    return dict(inner.state_dict())


@pytest.mark.parametrize(
    ("when", "backend", "transport"),
    [
        ("before", "aot_eager", "gloo"),
        ("after", "aot_eager", "shm"),
        ("whole step", "aot_eager", "shm"),
        ("after", "inductor", "gloo"),
    ],
)
def test_torch_compile(when, backend, transport):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("inductor needs a C++ compiler")
    for result in pool.run(compiled, when, backend, replicas=3, transport=transport, timeout=250):
        assert_same(result, compiled(Plain(), "never", None), 1e-9)


def in_low_precision(strategy, precision):
    torch.manual_seed(0)
    model, seen = loops.mlp(nn.BatchNorm1d(9)), set()
    model[3].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    model, optimizer = strategy.prepare(model, loops.sgd(model), precision=precision)
    gradients = []
    for step, (x, y) in enumerate(strategy.distribute(loops.loader(96, 24))):
        output = model(x)
        assert output.dtype == torch.float32
        with strategy.no_sync() if step == 1 else contextlib.nullcontext():
            strategy.backward(F.cross_entropy(output, y) / 4)
        if step != 1:
            gradients.append(model[3].weight.grad.clone())
    optimizer.step()
    return seen, gradients, model[0].weight.detach()


@TRANSPORTS
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"), [("bf16", torch.bfloat16, 1e-2), ("fp16", torch.float16, 1e-3)]
)
def test_low_precision_gives_unscaled_gradients(precision, dtype, tolerance, transport):
    _, *expected = in_low_precision(Plain(), None)
    alone = in_low_precision(td.get_strategy(device="cpu"), precision)
    for seen, *found in [alone, *pool.run(in_low_precision, precision, transport=transport)]:
        assert seen == {dtype}
        assert_same(found, expected, tolerance)


@pytest.mark.parametrize("shard_update", [False, True])
def test_all_replicas_skip_an_overflow_together(shard_update):
    def work(strategy):
        model = nn.Linear(2, 2)
        model, optimizer = strategy.prepare(
            model, loops.adamw(model), precision="fp16", shard_update=shard_update
        )
        moved = []
        for step in range(4):
            before = model.weight.detach().clone()
            optimizer.zero_grad()
            strategy.backward(
                model(torch.ones(1, 2)).sum() * (1e3 if (step, strategy.rank) == (1, 1) else 1e-8)
            )
            assert step == 1 or model.bias.grad[0] == pytest.approx(1e-8, rel=1e-2)  # below fp16's range
            nn.utils.clip_grad_value_(model.parameters(), 1.0)
            optimizer.step()
            moved.append(not torch.equal(model.weight, before))
        return moved, int(strategy.global_step.read()), float(strategy._step.scaler.scale)

    assert pool.run(work) == [([True, False, True, True], 3, 2.0**15)] * 2


def test_local_batch_norm_on_request_and_torchs_sync_batch_norm():
    def work(strategy):
        x = torch.tensor([[0.0], [2.0]]) + 10 * strategy.rank
        local = strategy.prepare(nn.BatchNorm1d(1, momentum=1.0), sync_batchnorm=False)
        torchs = strategy.prepare(nn.SyncBatchNorm(1, momentum=1.0))
        local(x), torchs(x)
        return [
            float(mean)
            for mean in (local.running_mean, strategy.state_dict(local)["running_mean"], torchs.running_mean)
        ]

    assert pool.run(work) == [[1, 1, 6], [11, 1, 6]]


@TRANSPORTS
def test_each_replica_holds_its_share_of_the_optimizers_state(transport):
    def work(strategy):
        model = loops.mlp()
        optimizer = loops.adamw(model)
        loops.train(
            strategy, strategy.prepare, model=model, make_optimizer=lambda _: optimizer, shard_update=True
        )
        for call in (optimizer.state_dict, lambda: copy.deepcopy(optimizer)):
            with pytest.raises(RuntimeError, match=r"strategy.state_dict\(optimizer\)"):
                call()
        spans = strategy._parts.replicator.updater(optimizer).spans(optimizer)
        held = sum(state["exp_avg"].untyped_storage().nbytes() // 4 for state in optimizer.state.values())
        return held, {name: spans[parameter] for name, parameter in model.named_parameters()}

    held, spans = zip(*pool.run(work, replicas=3, transport=transport), strict=True)
    assert held == (31, 31, 31)
    assert list(itertools.chain(*(each["2.weight"] for each in spans))) == list(range(27))


def test_state_that_only_the_chief_loaded_reaches_everyone():
    def work(strategy):
        model = loops.mlp()
        optimizer = loops.adamw(model)
        if strategy.is_chief:
            model(torch.ones(1, 6)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        before = copy.deepcopy(optimizer.state_dict()["state"])
        strategy.prepare(model, optimizer, shard_update=True)
        return before, strategy.state_dict(optimizer)["state"]

    (chiefs, first), (_, second) = pool.run(work)
    assert_same([first, second], [chiefs, chiefs], 0)


def test_over_gloo_buckets_leave_during_backward():
    def work(strategy):
        model = strategy.prepare(nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600)))
        under_way = []
        for _ in range(3):
            hidden = model[0](torch.ones(1, 4))
            hidden.register_hook(lambda _: under_way.append(strategy._parts.gradients.buckets.has_launched))
            strategy.backward(model[1](hidden).sum())
        return under_way

    assert pool.run(work, transport="gloo") == [[False, True, True]] * 2


@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_a_weight_that_stays_on_the_device_guards_an_empty_mean(weight):
    """The GPU's path, where the host must not read the weight."""
    x, mask = torch.ones(3, requires_grad=True), torch.full((3,), 2 * weight)
    loss = (x * mask).sum() / mask.sum()
    with weightless.guarding(loss, torch.tensor(weight)):
        weighting.run_backward(loss, torch.tensor(weight, dtype=torch.float64), {})
    torch.testing.assert_close(x.grad, torch.full((3,), weight / 3))


def test_a_replica_with_no_items_may_give_a_constant():
    def work(strategy):
        model = strategy.prepare(nn.Linear(1, 1))
        loss = model(torch.ones(1)).sum() if strategy.rank else torch.tensor(0.0)
        strategy.backward(loss, count=strategy.rank)
        return model.bias.grad.item()

    assert pool.run(work) == [1, 1]


@TRANSPORTS
def test_autograd_options_are_passed_on(transport):
    def work(strategy):
        model = strategy.prepare(nn.Linear(1, 2))
        output = model(torch.ones(1))
        strategy.backward(output, gradient=torch.tensor([1.0, 2.0]), retain_graph=True)
        strategy.backward(output.sum(), inputs=[model.bias])
        with pytest.raises(RuntimeError, match="second time"):
            strategy.backward(output.sum(), inputs=[model.weight])
        return model.weight.grad.tolist(), model.bias.grad.tolist()

    assert pool.run(work, transport=transport) == [([[1], [2]], [2, 3])] * 2


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (
            lambda odd: nn.Linear(2, 2 + odd),
            r"parameter weight is float32\[2, 2\] on rank 0 but float32\[3, 2\] on rank 1",
        ),
        (lambda odd: nn.Linear(2, 2, bias=odd), "parameter bias is missing on rank 0"),
        (lambda odd: nn.Linear(2, 2).to(torch.float64 if odd else torch.float32), "weight .* float64"),
        (lambda odd: loops.Language(tied=odd), "head.weight .* tied to embedding.weight"),
        (lambda odd: nn.BatchNorm1d(2, track_running_stats=not odd), "buffer running_mean"),
    ],
)
def test_models_that_differ_are_named(build, words):
    def work(strategy):
        with pytest.raises(td.CollectiveMismatchError, match=words) as caught:
            strategy.prepare(build(strategy.rank == 1))
        assert caught.value.ranks == [1] and isinstance(caught.value, ValueError)

    pool.run(work, replicas=3)


@TRANSPORTS
def test_learning_rates_that_drift_apart_stop_training_before_the_next_update(transport):
    def work(strategy):
        model = nn.Linear(1, 1)
        model, optimizer = strategy.prepare(model, loops.sgd(model))
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        with pytest.raises(td.CollectiveMismatchError, match=r"learning rates .*strategy.reduce"):
            for step in range(4):
                strategy.backward(model(torch.ones(1)).sum())
                optimizer.step()
                scheduler.step(1 + step * (strategy.rank - 0.5))
        return model.weight.item()

    assert len(set(pool.run(work, transport=transport))) == 1


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (lambda m: (m, loops.sgd(loops.mlp())), {}, ValueError, "not the model's"),
        (
            lambda m: (m, torch.optim.LBFGS(m.parameters())),
            {"shard_update": True},
            ValueError,
            "cannot shard LBFGS",
        ),
        (
            lambda m: (m, torch.optim.Adafactor(m.parameters())),
            {"shard_update": True},
            ValueError,
            "shard_update=False",
        ),
        (lambda m: (loops.sgd(m), m), {}, TypeError, "a model first"),
        (lambda m: (m, loops.loader()), {}, TypeError, "strategy.distribute"),
        (lambda m: (m,), {"precision": "fp8"}, ValueError, "'bf16', 'fp16'"),
        (lambda m: (m.half(),), {"precision": "fp16"}, ValueError, "Remove .half"),
        (lambda m: (nn.Embedding(2, 2, max_norm=1.0),), {}, ValueError, "max_norm"),
        (lambda m: (nn.LazyLinear(2),), {}, ValueError, "no values yet"),
        (lambda m: (nn.parallel.DistributedDataParallel(m),), {}, ValueError, "plain model"),
    ],
)
def test_bad_arguments(arguments, options, error, words):
    def work(strategy):
        with pytest.raises(error, match=words):
            strategy.prepare(*arguments(loops.mlp()), **options)

    pool.run(work)


def test_a_model_that_gains_a_layer_must_be_prepared_again():
    def work(strategy):
        model, x = strategy.prepare(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))), torch.ones(1)
        strategy.backward(model(x).sum())
        model[1] = nn.Linear(1, 1)
        with pytest.raises(RuntimeError, match=r"1\.weight was added or replaced after prepare"):
            strategy.backward(model(x).sum())
        strategy.prepare(model).zero_grad()
        strategy.backward(model(x).sum() * strategy.rank)
        return model[1].bias.grad.item()

    assert pool.run(work) == [0.5, 0.5]


@TRANSPORTS
def test_the_chief_alone_may_convert_the_model_there_and_back(transport):
    def work(strategy):
        model = strategy.prepare(nn.Linear(1, 1))
        for _ in range(3):
            strategy.backward(model(torch.ones(1)).sum() * strategy.rank)
            if strategy.is_chief:
                model.double().float()
        return model.bias.grad.item()

    assert pool.run(work, transport=transport) == [1.5, 1.5]


def test_fp16_unscales_the_parts_of_a_container_that_was_not_kept():
    strategy = td.get_strategy(device="cpu")
    first, second = nn.Linear(2, 2), nn.Linear(2, 1)
    strategy.prepare(nn.ModuleList([first, second]), precision="fp16")
    strategy.prepare(first, optimizer := torch.optim.SGD([*first.parameters(), *second.parameters()], 1.0))
    gc.collect()
    before = second.bias.item()
    strategy.backward(second(first(torch.ones(1, 2))).sum() / 16)
    optimizer.step()
    assert before - second.bias.item() == pytest.approx(1 / 16, rel=1e-3)


def test_the_compiler_leaves_communicating_functions_alone():
    functions = [eager(lambda x, *rest: x + len(rest)) for _ in range(6)]

    def caller(x):
        for count, function in enumerate(functions):
            x = function(x, *[0] * count)
        return x

    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        assert torch.compile(caller, backend="eager")(torch.zeros(())) == 15


def test_an_optimizer_made_after_prepare_skips_an_fp16_overflow():
    def work(strategy):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        _, _kept = strategy.prepare(model, torch.optim.SGD(model[0].parameters(), 0.1), precision="fp16")
        late, first, moves = torch.optim.SGD(model[1].parameters(), 0.1), model[1].bias.item(), []
        for _ in range(8):  # until the scale has shrunk enough
            model.zero_grad()
            strategy.backward(model(torch.ones(2, 2)).mean() * 8)
            late.step()
            moves.append(first - model[1].bias.item())
        return moves[0], next(filter(None, moves))

    assert [work(td.get_strategy(device="cpu")), *pool.run(work, device="cpu")] == [
        (0, pytest.approx(0.8))
    ] * 3


def test_a_parameter_that_is_listed_twice_is_clipped_as_torch_clips_it():
    def work(strategy):
        found = []
        for clip in (strategy.clip_grad_norm_, nn.utils.clip_grad_norm_):
            model = strategy.prepare(nn.Linear(2, 1))
            strategy.backward(model(torch.ones(2, 2)).mean())
            found.append([clip([model.weight, *model.parameters()], 0.5), model.weight.grad.clone()])
        torch.testing.assert_close(*found)

    pool.run(work, device="cpu")
