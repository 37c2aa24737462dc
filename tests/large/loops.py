"""Loops that matter when weights are sharded or split. They join those of `tests.strategies.loops`."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import torchdist as td
from tests.strategies import loops
from tests.strategies.loops import adamw, classify, epochs, loader, mlp, sgd, train
from tests.strategies.plain import Plain

LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


def run_loop(strategy, name, **keywords):
    return loops.run_loop(strategy, LOOPS.get(name, name), False, keywords=keywords)


@functools.cache
def oracle(name):
    return run_loop(Plain(), name)


class Block(nn.Module):
    def __init__(self, width=6, hidden=10):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Tower(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 6), nn.Linear(6, 3)
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def encode(self, x):
        x = F.linear(x, self.stem.weight, self.stem.bias)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.encode(x))


class Branching(Block):
    """Only some ranks have rows for `rare`, and none for `never`."""

    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        chosen = (x[:, 0] > 0.7).nonzero()[:, 0]
        return super().forward(x.index_add(0, chosen, self.rare(x[chosen])) if len(chosen) else x)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, 2, bias=False)
        self.b = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@loop
def branches_inside_units(strategy, prepare):
    model = Tower(Branching)
    model, optimizer = prepare(model, adamw(model))
    missing = []
    for batch in epochs(strategy, loader()):
        optimizer.zero_grad()
        strategy.backward(classify(model, batch))
        missing.append([name for name, each in model.named_parameters() if each.grad is None])
        optimizer.step()
    return missing


@loop
def branches_in_one_unit(strategy, prepare):
    def loss(model, batch):
        def route(x):
            return model.head(model.blocks[int(x[0] > 0)](x))

        return classify(lambda x: torch.stack(list(map(route, x))), batch)

    class Routed(Tower):
        forward = loss

    train(strategy, prepare, model=Routed(), loss=Routed.__call__, make_optimizer=adamw, shard_units=[])


@loop
def units_by_class(strategy, prepare):
    train(strategy, prepare, model=Tower(), shard_units=[Block, nn.LayerNorm])


@loop
def another_method(strategy, prepare):
    train(strategy, prepare, model=Tower(), loss=lambda model, batch: classify(model.encode, batch))


@loop
def low_rank_adapters(strategy, prepare):
    model = Tower().requires_grad_(False)
    for block in model.blocks[1:]:
        block.up = LowRank(block.up)
    trained = [each for each in model.parameters() if each.requires_grad]
    train(strategy, prepare, model=model, make_optimizer=lambda _: torch.optim.AdamW(trained, 0.02))


@loop
def tied_across_blocks(strategy, prepare):
    model = Tower()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.blocks[1].norm.bias = model.stem.bias
    train(strategy, prepare, model=model, make_optimizer=adamw)


@loop
def a_block_run_twice(strategy, prepare):
    model = Tower()
    model.blocks.append(model.blocks[0])
    train(strategy, prepare, model=model)


@loop
def optimizer_made_afterwards(strategy, prepare):
    model = prepare(Tower())
    optimizer = adamw(model)
    for batch in epochs(strategy, loader()):
        model.zero_grad()
        strategy.backward(classify(model, batch))
        optimizer.step()
    return strategy.state_dict(optimizer)


@loop
def parameters_listed_beforehand(strategy, prepare):
    model = Tower()
    listed, optimizer = list(model.parameters()), torch.optim.Adagrad(model.parameters(), 0.1)
    prepare(model)
    for step, batch in enumerate(epochs(strategy, loader())):
        optimizer.zero_grad()
        strategy.backward(classify(model, batch))
        (strategy.clip_grad_norm_ if step % 2 else nn.utils.clip_grad_norm_)(listed, 0.2)
        optimizer.step()
    return strategy.state_dict(optimizer)


@loop
def averaged_and_reloaded(strategy, prepare):
    model, average = Tower(), prepare(Tower().requires_grad_(False))
    model, optimizer = prepare(model, adamw(model))
    for step, batch in enumerate(epochs(strategy, loader())):
        optimizer.zero_grad()
        strategy.backward(classify(model, batch))
        optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
            outputs = strategy.gather(average(batch[0]))
        if step == 4:
            saved = copy.deepcopy([strategy.state_dict(model), strategy.state_dict(optimizer)])
        if step == 9:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
    return outputs


@loop
def inside_run(strategy, prepare):
    model = Tower()
    model, optimizer = prepare(model, sgd(model))

    def step(batch):
        optimizer.zero_grad()
        strategy.backward(classify(model, batch))
        optimizer.step()

    for batch in epochs(strategy, loader()):
        getattr(strategy, "run", lambda function, batch: function(batch))(step, batch)


@loop
def with_a_table(strategy, prepare):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, weight = mlp(), torch.randn(7, 6, generator=torch.Generator().manual_seed(1))
            self.table = nn.Embedding(7, 6) if isinstance(strategy, Plain) else td.ShardedEmbedding(7, 6)
            self.table.load_state_dict({"weight": weight})

        def forward(self, x):
            return self.dense(x + self.table((x[:, 0].abs() * 10).long() % 7))

    train(
        strategy,
        prepare,
        model=Model(),
        make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
    )


class Unruly(Block):
    """It edits its weights and its caller's list, and stores a loss that it computes after its output."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(6))

    def forward(self, x, features):
        self.up.weight.data.clamp_(-0.3, 0.3)
        self.down.weight.data = self.down.weight.data * 0.99
        with torch.no_grad():
            self.up.bias.mul_(0.9)
        features.append(output := super().forward(x))
        self.penalty = (x * self.scale).square().mean()
        return output


class Policy(nn.Module):
    """It returns a view of a weight, and an object that holds one."""

    def __init__(self):
        super().__init__()
        self.mean, self.spread = nn.Linear(6, 3), nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.spread.expand(len(x), 3), torch.distributions.Normal(self.mean(x), self.spread)


@loop
def unruly_units(strategy, prepare):
    def loss(model, batch):
        x, features = batch[0], []
        for block in model.blocks:
            x = block(x, features)
        return F.cross_entropy(model.head(sum(features)), batch[1]) + sum(
            each.penalty for each in model.blocks
        )

    train(strategy, prepare, loader(17), Tower(Unruly), loss)


@loop
def weights_that_leave_their_unit(strategy, prepare):
    model, seen = Policy(), []
    model, optimizer = prepare(model, sgd(model))
    for x, _ in epochs(strategy, loader(17)):
        with torch.inference_mode():
            spread, normal = model(x)
            seen.append(strategy.gather(normal.log_prob(x[:, :3]) + spread))
        optimizer.zero_grad()
        strategy.backward(-model(x)[1].log_prob(x[:, :3]).mean())
        optimizer.step()
    return seen


@loop
def weights_edited_and_read_between_steps(strategy, prepare):
    model, seen = Tower(), []
    model, optimizer = prepare(model, sgd(model))
    weight = model.blocks[0].up.weight
    for batch in epochs(strategy, loader(17)):
        optimizer.zero_grad()
        strategy.backward(classify(model, batch))
        seen += [weight.grad.norm().item(), float(weight.detach().sum())]
        weight.grad[:4].zero_()
        model.head.weight.grad.data = model.head.weight.grad * 2
        optimizer.step()
        weight.data = weight.data * 0.9
        weight.data[2].zero_()
        model.stem.bias.data.copy_(torch.arange(6) / 9)
        with torch.no_grad():
            weight[7:] = weight[:7].mean(0, keepdim=True)
    return seen


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=13, **sizes, tie_word_embeddings=True, eos_token_id=None)
    return transformers.LlamaForCausalLM(config)


def llama(strategy, prepare, checkpointing):
    model = tiny_llama()
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    model, optimizer = prepare(model, sgd(model))
    for tokens in strategy.distribute(data.DataLoader(loops.sentences()[:17], 8, collate_fn=loops.pad)):
        logits, targets = model(tokens, use_cache=False).logits[:, :-1], tokens[:, 1:]
        optimizer.zero_grad()
        strategy.backward(
            F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=0), count=targets.count_nonzero()
        )
        optimizer.step()
    prompt = torch.tensor([[3, 1, 4]], device=strategy.device)
    return model.eval().generate(prompt, max_new_tokens=3, do_sample=False)


LLAMAS = {"llama": None, "llama_checkpointing": False, "llama_reentrant_checkpointing": True}
LOOPS |= {name: functools.partial(llama, checkpointing=kind) for name, kind in LLAMAS.items()}
