"""Training loops that must end in the same weights under every strategy as in one process."""

import contextlib
import copy
import dataclasses
import functools
import random
from collections import namedtuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data
from torch.utils.checkpoint import checkpoint

LOOPS = {}
EPOCHS = 3
Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor
    names: list


def loop(function):
    LOOPS[function.__name__] = function
    return function


def run_loop(strategy, name, shard_update, dtype=torch.float64, keywords=None):
    """Everything that the loop trained, and whatever else it returned."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    # Replicas build their models from different seeds; the chief's is the oracle's.
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(strategy.rank)
    trained = []

    def prepare(model, *optimizers, **options):
        trained.extend([model, *optimizers])
        return strategy.prepare(
            model, *optimizers, **{"shard_update": shard_update, **(keywords or {}), **options}
        )

    try:
        extras = LOOPS.get(name, name)(strategy, prepare)
        states = [strategy.state_dict(each) for each in trained]
    finally:
        torch.set_default_dtype(default)
    return _plain_values([states, extras])


def _plain_values(value):
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().to_dense().clone()
    if isinstance(value, dict):
        return {key: _plain_values(item) for key, item in value.items()}
    return [_plain_values(item) for item in value] if isinstance(value, list | tuple) else value


def rows(count=41, seed=7):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 6, generator=generator), torch.randint(3, (count,), generator=generator)


def loader(count=41, batch_size=8, **options):
    """By default 8 does not divide by 3, and the last batch has a single row."""
    return data.DataLoader(data.TensorDataset(*rows(count)), batch_size, **options)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 9, bias=not middle), *middle, nn.Tanh(), nn.Linear(9, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def epochs(strategy, source):
    batches = strategy.distribute(source)
    for _ in range(EPOCHS):
        yield from batches


def train(strategy, prepare, source=None, model=None, loss=classify, make_optimizer=sgd, **options):
    model = mlp() if model is None else model
    model, optimizer = prepare(model, make_optimizer(model), **options)
    for batch in epochs(strategy, loader() if source is None else source):
        optimizer.zero_grad()
        strategy.backward(loss(model, batch))
        optimizer.step()


def variant(name, **makers):
    """The plain loop, with some of its parts replaced by what these functions make."""
    LOOPS[name] = lambda strategy, prepare: train(
        strategy, prepare, **{key: make() for key, make in makers.items()}
    )


# Loaders


class Stream(data.IterableDataset):
    def __iter__(self):
        x, y = rows()
        order = list(range(len(x)))
        random.shuffle(order)
        return ((x[index], y[index]) for index in order)


class Buckets(data.Sampler):
    def __iter__(self):
        order = np.random.permutation(41)
        return iter(np.split(order, [1, 3, 10, 23]))


class Backwards(data.Sampler):
    def __iter__(self):
        return iter(range(40, -1, -2))


def nested(index):
    x, y = rows()
    return {"inputs": {"halves": [x[index, :3], x[index, 3:]]}, "label": y[index], "name": f"row {index}"}


def nested_loss(model, batch):
    assert len(batch["name"]) == len(batch["label"])
    return F.cross_entropy(model(torch.cat(batch["inputs"]["halves"], 1)), batch["label"])


def cut_by_hand(make):
    x, y = rows()
    return [make(*pair) for pair in zip(x.split(8), y.split(8), strict=True)]


variant("ragged")
variant("even", source=lambda: loader(36, 12))
variant("two_rows_last", source=lambda: loader(42))
variant("drop_last", source=lambda: loader(drop_last=True, shuffle=True))
variant("shuffled", source=lambda: loader(shuffle=True))
variant(
    "shuffled_by_generator", source=lambda: loader(shuffle=True, generator=torch.Generator().manual_seed(3))
)
variant("custom_sampler", source=lambda: loader(sampler=Backwards()))
variant("weighted_sampler", source=lambda: loader(sampler=data.WeightedRandomSampler(range(1, 42), 30)))
variant("batch_sampler", source=lambda: loader(batch_size=1, batch_sampler=Buckets()))
variant("workers", source=lambda: loader(shuffle=True, num_workers=1))
variant("persistent_workers", source=lambda: loader(shuffle=True, num_workers=2, persistent_workers=True))
variant("iterable_dataset", source=lambda: data.DataLoader(Stream(), 8))
variant("nested", source=lambda: data.DataLoader([nested(i) for i in range(41)], 8), loss=lambda: nested_loss)
variant(
    "nested_in_a_list",
    source=lambda: list(data.DataLoader([nested(i) for i in range(41)], 8)),
    loss=lambda: nested_loss,
)
variant(
    "named_tuples",
    source=lambda: cut_by_hand(Pair),
    loss=lambda: lambda model, batch: classify(model, (batch.x, batch.y)),
)
variant(
    "dataclasses",
    source=lambda: cut_by_hand(lambda x, y: Record(x, y, ["a"] * len(x))),
    loss=lambda: lambda model, batch: classify(model, (batch.x, batch.y)),
)


@loop
def endless(strategy, prepare):
    def forever():
        while True:
            yield torch.randn(7, 6), torch.randint(3, (7,))

    model = mlp()
    model, optimizer = prepare(model, sgd(model))
    for _, batch in zip(range(12), strategy.distribute(forever()), strict=False):
        optimizer.zero_grad()
        strategy.backward(classify(model, batch))
        optimizer.step()


@loop
def peek_and_break(strategy, prepare):
    model = mlp()
    model, optimizer = prepare(model, sgd(model))
    batches = strategy.distribute(loader(shuffle=True))
    kept = next(iter(batches))
    for epoch in range(EPOCHS):
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            strategy.backward(classify(model, batch))
            optimizer.step()
            if (epoch, step) == (1, 2):
                break
    return strategy.gather(kept[0], batch=kept[0])


OF_LOADERS = [name for name in LOOPS if name != "ragged"]  # how the model is updated is nothing to these

# Text


def sentences():
    generator = torch.Generator().manual_seed(5)
    lengths = torch.randint(2, 9, (41,), generator=generator).tolist()
    return [torch.randint(1, 13, (length,), generator=generator) for length in lengths]


def pad(tokens):
    return nn.utils.rnn.pad_sequence(tokens, batch_first=True)


def text():
    return data.DataLoader(sentences(), 8, collate_fn=pad)


def sparse_targets():
    """Only some rows of each batch have any target, so the later replicas have none."""
    inputs = pad(sentences())
    targets = inputs.roll(1, 0).masked_fill(inputs == 0, 0)
    targets[torch.arange(41) % 8 >= 3] = 0
    return data.DataLoader(data.TensorDataset(inputs, targets), 8)


class Language(nn.Module):
    def __init__(self, tied=False, sparse=False, norm=False):
        super().__init__()
        self.embedding = nn.Embedding(13, 5, sparse=sparse)
        self.norm = nn.BatchNorm1d(5) if norm else nn.Identity()
        self.head = nn.Linear(5, 13)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        return self.head((hidden + self.norm(hidden.transpose(1, 2)).transpose(1, 2)).tanh())


def masked_mean(model, tokens):
    mask = (tokens > 0)[..., None]
    return F.cross_entropy((model(tokens) * mask).sum(1) / mask.sum(1), tokens[:, 0])


variant("padding_collate", source=text, model=Language, loss=lambda: masked_mean)
variant(
    "tied_weights",
    source=text,
    model=lambda: Language(tied=True),
    loss=lambda: masked_mean,
    make_optimizer=lambda: adamw,
)
variant(
    "sparse_gradients",
    source=text,
    model=lambda: Language(sparse=True),
    loss=lambda: masked_mean,
    make_optimizer=lambda: lambda model: torch.optim.Adagrad(model.parameters(), lr=0.1),
)
variant(
    "sparse_and_tied", source=text, model=lambda: Language(tied=True, sparse=True), loss=lambda: masked_mean
)


@loop
def sparse_adam_sometimes_unused(strategy, prepare):
    model = nn.ModuleDict({"dense": mlp(), "table": nn.Embedding(7, 3, sparse=True)})
    model, *optimizers = prepare(
        model, adamw(model["dense"]), torch.optim.SparseAdam(model["table"].parameters(), lr=0.05)
    )
    for x, y in epochs(strategy, loader()):
        logits, chosen = model["dense"](x), x[:, 0] > 0.8
        if chosen.any():
            logits = logits.index_add(0, chosen.nonzero()[:, 0], model["table"](y[chosen]))
        model.zero_grad()
        strategy.backward(F.cross_entropy(logits, y))
        for optimizer in optimizers:
            optimizer.step()


def token_mean(strategy, prepare, by_hand, norm=False):
    model = Language(norm=norm)
    model, optimizer = prepare(model, adamw(model))
    for tokens, targets in epochs(strategy, sparse_targets()):
        logits, mask = model(tokens).transpose(1, 2), targets > 0
        if by_hand:
            loss = (F.cross_entropy(logits, targets, reduction="none") * mask).sum() / mask.sum()
        else:
            loss = F.cross_entropy(logits, targets, ignore_index=0)
        optimizer.zero_grad()
        strategy.backward(loss, count=mask.sum())
        optimizer.step()


LOOPS["token_mean"] = functools.partial(token_mean, by_hand=False)
LOOPS["token_mean_by_hand"] = functools.partial(token_mean, by_hand=True)
LOOPS["token_mean_with_batch_norm"] = functools.partial(token_mean, by_hand=True, norm=True)


@loop
def window_of_tokens(strategy, prepare):
    model = Language()
    model, optimizer = prepare(model, adamw(model))
    batches = strategy.distribute(sparse_targets())
    for _ in range(EPOCHS):
        stream = iter(batches)
        while window := [batch for _, batch in zip(range(4), stream, strict=False)]:
            total = sum(strategy.reduce((targets > 0).sum(), "sum", batch=targets) for _, targets in window)
            for tokens, targets in window:
                loss = F.cross_entropy(
                    model(tokens).transpose(1, 2), targets, ignore_index=0, reduction="sum"
                )
                with contextlib.nullcontext() if tokens is window[-1][0] else strategy.no_sync():
                    strategy.backward(loss / total, reduction="sum", batch=tokens)
            optimizer.step()
            optimizer.zero_grad()


# Optimizers

for kind in ("Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD", "Rprop"):
    variant(
        kind.lower(),
        make_optimizer=lambda kind=kind: lambda model: getattr(torch.optim, kind)(model.parameters()),
    )
variant("fused_adamw", make_optimizer=lambda: lambda model: torch.optim.AdamW(model.parameters(), fused=True))


@loop
def groups_schedulers_and_clipping(strategy, prepare):
    model = mlp()
    groups = [
        {"params": model[0].parameters(), "weight_decay": 0.2},
        {"params": model[2].parameters(), "lr": 0.05},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, amsgrad=True)
    before = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    model, optimizer = prepare(model, optimizer)
    after = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.7)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2, factor=0.8)
    norms = []
    for batch in epochs(strategy, loader()):
        optimizer.zero_grad()
        strategy.backward(loss := classify(model, batch))
        norms.append(strategy.clip_grad_norm_(model.parameters(), 0.3))
        optimizer.step()
        before.step()
        after.step()
        plateau.step(strategy.reduce(loss.item()))
    return norms


def accumulate(strategy, prepare, quiet, set_to_none):
    """`quiet` says, by step, whether backward is inside no_sync."""
    model = mlp()
    model, optimizer = prepare(model, sgd(model))
    for step, batch in enumerate(epochs(strategy, loader())):
        with strategy.no_sync() if quiet(step) else contextlib.nullcontext():
            strategy.backward(classify(model, batch) / 3)
        if step % 3 == 2:
            if step % 2:
                strategy.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none)


for name, quiet in {
    "accumulation": lambda step: False,
    "no_sync": lambda step: step % 3 != 2,
    "no_sync_throughout": lambda step: True,
    "no_sync_last": lambda step: step % 3 == 2,
}.items():
    LOOPS[name] = functools.partial(accumulate, quiet=quiet, set_to_none=True)
    LOOPS[f"{name}_keeping_zeros"] = functools.partial(accumulate, quiet=quiet, set_to_none=False)


@loop
def torchs_own_clipping_and_scaler(strategy, prepare):
    model = mlp()
    model, optimizer = prepare(model, sgd(model))
    scaler = torch.amp.GradScaler(strategy.device.type)
    for batch in epochs(strategy, loader()):
        optimizer.zero_grad()
        strategy.backward(scaler.scale(classify(model, batch)))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        scaler.step(optimizer)
        scaler.update()


def with_closure(strategy, prepare, make_optimizer, **options):
    model = mlp()
    model, optimizer = prepare(model, make_optimizer(model), **options)
    losses = []
    for batch in strategy.distribute(loader(41, 20)):

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = classify(model, batch) + sum(p.square().sum() for p in model.parameters()) / 20
            strategy.backward(loss)
            return loss

        losses.append(optimizer.step(closure))
    return losses


LOOPS["closure"] = functools.partial(with_closure, make_optimizer=adamw)
LOOPS["lbfgs"] = functools.partial(
    with_closure,
    make_optimizer=lambda model: torch.optim.LBFGS(
        model.parameters(), max_iter=4, line_search_fn="strong_wolfe"
    ),
    shard_update=False,
)


def assigning(strategy, prepare, in_place):
    model = mlp()
    model, optimizer = prepare(model, sgd(model))
    for batch in epochs(strategy, loader()):
        found = torch.autograd.grad(classify(model, batch), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), found, strict=True):
            parameter.grad = (
                parameter.grad.copy_(gradient) if in_place and parameter.grad is not None else gradient
            )
        optimizer.step()


LOOPS["assigned_gradients"] = functools.partial(assigning, in_place=False)
LOOPS["gradients_written_in_place"] = functools.partial(assigning, in_place=True)


@loop
def bare_backward(strategy, prepare):
    model = mlp()
    model, optimizer = prepare(model, sgd(model))
    for step, batch in enumerate(epochs(strategy, loader(36, 6))):
        with strategy.no_sync() if step % 4 == 0 else contextlib.nullcontext():
            classify(model, batch).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


@loop
def reloaded_after_prepare(strategy, prepare):
    model = mlp(nn.BatchNorm1d(9))
    model, optimizer = prepare(model, adamw(model))
    average = copy.deepcopy(model)
    for step, batch in enumerate(epochs(strategy, loader(42))):
        optimizer.zero_grad()
        strategy.backward(classify(model, batch))
        optimizer.step()
        torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)(
            list(average.parameters()), list(model.parameters()), 0
        )
        if step == 4:
            saved = copy.deepcopy([strategy.state_dict(model), strategy.state_dict(optimizer)])
        if step == 9:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
    return average.state_dict()


# Models


class Convolutional(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Unflatten(1, (1, 2, 3)),
            nn.Conv2d(1, 4, 2, padding=1, bias=False),
            nn.BatchNorm2d(4, momentum=None),
            nn.ReLU(inplace=True),
            nn.Conv2d(4, 3, 2, bias=False),
            nn.BatchNorm2d(3, affine=False),
            nn.Flatten(),
            nn.Linear(18, 3),
        )


class NormWithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training
        ).sin()


variant("batch_norm", source=lambda: loader(42), model=lambda: mlp(nn.BatchNorm1d(9)))
variant("batch_norm_2d", model=Convolutional)
variant("batch_norm_subclass", source=lambda: loader(42), model=lambda: mlp(NormWithActivation(9)))
variant(
    "batch_norm_untracked",
    source=lambda: loader(42),
    model=lambda: mlp(nn.BatchNorm1d(9, track_running_stats=False)).eval(),
)
variant("channels_last", model=lambda: Convolutional().to(memory_format=torch.channels_last))
variant(
    "large_layers",
    model=lambda: nn.Sequential(nn.Linear(6, 401), nn.Tanh(), nn.Linear(401, 403), nn.Linear(403, 3)),
    make_optimizer=lambda: lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.9),
)
variant(
    "submodules_called_directly",
    loss=lambda: lambda model, batch: classify(lambda x: model[2](model[0](x).sin()), batch),
)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.rare, self.never = mlp(), nn.Linear(6, 3), nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def classify(self, x):
        logits, chosen = self.shared(x) * self.scale, x[:, 0] > 1
        return logits.index_add(0, chosen.nonzero()[:, 0], self.rare(x[chosen])) if chosen.any() else logits


variant(
    "unused_parameters",
    model=Experts,
    loss=lambda: lambda model, batch: classify(model.classify, batch),
    make_optimizer=lambda: adamw,
)


@loop
def unused_after_no_sync(strategy, prepare):
    model = Experts()
    model, optimizer = prepare(model, adamw(model))
    for x, y in epochs(strategy, loader()):
        with strategy.no_sync():
            strategy.backward(F.cross_entropy(model.rare(x), y))
        optimizer.zero_grad()
        strategy.backward(F.cross_entropy(model.shared(x), y))
        optimizer.step()


@loop
def whole_model_unused_on_some(strategy, prepare):
    first, second = mlp(), nn.Linear(6, 3)
    prepare(first)
    _, optimizer = prepare(second, adamw(nn.ModuleList([first, second])))
    for step, (x, y) in enumerate(epochs(strategy, loader())):
        logits, chosen = first(x), x[:, 0] > 1
        if chosen.any():
            logits = logits.index_add(0, chosen.nonzero()[:, 0], second(x[chosen]))
        strategy.backward(F.cross_entropy(logits, y))
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


@loop
def unfrozen_later(strategy, prepare):
    model = mlp()
    model[0].requires_grad_(False)
    model, optimizer = prepare(model, adamw(model[2]))
    for step, batch in enumerate(epochs(strategy, loader())):
        if step == 5:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.005})
        if step == 11:
            model[2].requires_grad_(False)
        optimizer.zero_grad()
        strategy.backward(classify(model, batch))
        optimizer.step()


def checkpointed(strategy, prepare, reentrant):
    block = nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh())
    model = nn.ModuleList([nn.Linear(6, 6), block, nn.Linear(6, 3)])
    model, optimizer = prepare(model, sgd(model))
    for step, (x, y) in enumerate(epochs(strategy, loader(43))):
        hidden = model[0](x).tanh()
        for _ in range(2):  # the block's gradients arrive twice
            hidden = checkpoint(block, hidden, use_reentrant=reentrant) if step >= 3 else block(hidden)
        optimizer.zero_grad()
        strategy.backward(F.cross_entropy(model[2](hidden), y))
        optimizer.step()


LOOPS["reentrant_checkpointing"] = functools.partial(checkpointed, reentrant=True)
LOOPS["checkpointing"] = functools.partial(checkpointed, reentrant=False)


@loop
def gan(strategy, prepare):
    generator = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 6))
    critic = mlp(nn.BatchNorm1d(9))
    generator, generator_optimizer = prepare(generator, sgd(generator))
    critic, critic_optimizer = prepare(critic, sgd(critic))
    for real, _ in epochs(strategy, loader(45)):
        fake = generator(real.flip(1).cos())
        critic_optimizer.zero_grad()
        strategy.backward(F.softplus(-critic(real)).mean())
        strategy.backward(F.softplus(critic(fake.detach())).mean())
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        strategy.backward(F.softplus(-critic(fake)).mean())
        generator_optimizer.step()


# Losses


@loop
def class_weights(strategy, prepare):
    model, weights = mlp(), torch.tensor([0.2, 1.0, 3.0], device=strategy.device)
    model, optimizer = prepare(model, sgd(model))
    for x, y in epochs(strategy, loader()):
        optimizer.zero_grad()
        strategy.backward(F.cross_entropy(model(x), y, weights), count=weights[y].sum().item())
        optimizer.step()


@loop
def contrastive(strategy, prepare):
    def loss(model, batch):
        left, right = strategy.gather((model(batch[0]), model(batch[0].flip(1))))
        return F.cross_entropy(left @ right.T, torch.arange(len(left), device=left.device)) + classify(
            model, batch
        )

    train(strategy, prepare, loss=loss)


def penalised(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return classify(model, batch) + (slope.square().sum(1) - 1).square().mean() / 50


variant("gradient_penalty", loss=lambda: penalised)
variant("gradient_penalty_with_batch_norm", model=Convolutional, loss=lambda: penalised)


# Loops


@loop
def looking_ahead(strategy, prepare):
    model = Convolutional()
    model, optimizer = prepare(model, sgd(model))
    batches = strategy.distribute(loader())
    for _ in range(EPOCHS):
        stream = iter(batches)
        coming = next(stream)
        while coming is not None:
            batch, coming = coming, next(stream, None)
            optimizer.zero_grad()
            strategy.backward(classify(model, batch), batch=batch[0])
            optimizer.step()


@loop
def zipped_loaders(strategy, prepare):
    model = mlp()
    model, optimizer = prepare(model, sgd(model))
    first = strategy.distribute(loader(shuffle=True))
    second = strategy.distribute(loader(30, 5, shuffle=True))
    for _ in range(EPOCHS):
        for pair in zip(first, second, strict=True):
            optimizer.zero_grad()
            for batch in pair:
                strategy.backward(classify(model, batch), batch=batch[1])
            optimizer.step()


@loop
def validation_in_mid_epoch(strategy, prepare):
    model = mlp(nn.BatchNorm1d(9))
    model, optimizer = prepare(model, sgd(model))
    validation, results = strategy.distribute(loader(11, 5, shuffle=True)), []
    for step, batch in enumerate(epochs(strategy, loader(42, shuffle=True))):
        if step % 4 == 1:
            with torch.no_grad():
                model.eval()
                for x, y in validation:
                    results += [strategy.gather(model(x)), strategy.reduce(classify(model, (x, y)))]
                model.train()
        optimizer.zero_grad()
        strategy.backward(classify(model, batch))
        optimizer.step()
    return results


@loop
def chief_evaluates_alone(strategy, prepare):
    model = mlp(nn.BatchNorm1d(9))
    model, optimizer = prepare(model, sgd(model))
    batches, results = strategy.distribute(loader(42, shuffle=True)), []
    for step, batch in enumerate(epochs(strategy, loader(42))):
        strategy.backward(classify(model, batch))
        if strategy.is_chief and step % 5 == 0:
            model.eval()
            results += [model(x.to(strategy.device)) for x, _ in loader()]
            with strategy.local():
                results += [model(x) for x, _ in batches]
            model.train()
        optimizer.step()
        optimizer.zero_grad()
    return strategy.gather(list(map(torch.Tensor.tolist, results)))


# Less usual ways to write the same loop

variant(
    "instance_norm",
    model=lambda: nn.Sequential(
        nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten(), mlp()
    ),
)


@loop
def converted_there_and_back(strategy, prepare):
    model = mlp()
    model, optimizer = prepare(model, sgd(model))
    for step, batch in enumerate(epochs(strategy, loader())):
        if step in (3, 8):
            (model if step == 3 else model[2]).float().double()
        strategy.backward(classify(model, batch))
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def preparing_only_the_model(prepare):
    return lambda model, optimizer, **options: (prepare(model), optimizer)


LOOPS["unprepared_optimizer"] = lambda strategy, prepare: LOOPS["no_sync_throughout"](
    strategy, preparing_only_the_model(prepare)
)
LOOPS["unprepared_lbfgs"] = lambda strategy, prepare: LOOPS["lbfgs"](
    strategy, preparing_only_the_model(prepare)
)
