"""Seeded inputs on which every kind of kernel must agree with Numba's. It runs as a script for Triton's."""

import contextlib
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchdist as td
from tests.embedding import growing, test_same_answer
from tests.strategies.plain import Plain
from torchdist.embedding import kernels
from torchdist.embedding.kernels.forms import Cuts, Feature, Index, one_span


@contextlib.contextmanager
def using(module):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "for_tensor", lambda tensor: module)
        yield


def draw_features(draw, shards):
    features = []
    for _ in range(draw.randint(1, 5)):
        rows, kind, bags = draw.choice([0, 1, 9, 500]), draw.choice(list(Cuts)), draw.choice([0, 1, 7])
        even = {Cuts.NONE: 1, Cuts.EVEN: draw.choice([0, 3])}.get(kind)
        lengths = torch.tensor([draw.choice([0, 1, 4]) if even is None else even for _ in range(bags)]).long()
        ids = torch.tensor(
            [draw.randrange(rows) if rows else draw.randint(-4, 4) << 60 for _ in range(lengths.sum())]
        )
        edges = torch.tensor([0, *lengths.cumsum(0)])
        cuts = {Cuts.OFFSETS: draw.choice([edges, edges[:-1]]), Cuts.LENGTHS: lengths}.get(kind)
        target, dropped = draw.choice([-1, -1, shards - 1]), draw.choice([None, 0])
        features.append(Feature(ids.long(), kind, cuts, bags, rows, draw.choice([1, 5]), target, dropped))
    return features


def check_index(module, device):
    """Its keys include those that tempt an index to reserve them, and many that share a slot."""
    keys = torch.cat([torch.tensor([0, -1, 2**63 - 1, -(2**63)]), torch.arange(1, 509) << 40]).to(device)
    slots, asked = torch.zeros(1024, dtype=torch.int32, device=device), torch.cat([keys, keys[4:] + 1])
    module.insert([Index(slots, keys[:200])], [0])
    module.insert([Index(slots, keys)], [200])
    for finder, on in ((module, device), (kernels.for_tensor(keys.cpu()), "cpu")):
        found = torch.empty_like(asked, device=on)
        finder.find([Index(slots.to(on), keys.to(on))], asked.to(on), one_span(len(asked), 0), found)
        assert found.tolist() == [*range(512), *[-1] * 508]


def check_training(module, device):
    """Every rule, on fixed tables against Numba's kernels, and on growing ones against the dictionary."""
    for seed, name in enumerate(growing.OPTIMIZERS, 300):
        with td.get_strategy(device=device) as strategy, using(module):
            found = growing.train(strategy, seed, name)
        torch.testing.assert_close(found, growing.train(Plain(), seed, name), rtol=0, atol=1e-9)
    for seed, name in [(8, "td.Adam"), (1, "td.RowwiseAdagrad"), (5, "td.SGD nesterov")]:
        with td.get_strategy(device=device) as strategy, using(module):
            found = test_same_answer.train(strategy, seed, name)
        with td.get_strategy(device="cpu") as strategy:
            torch.testing.assert_close(found, test_same_answer.train(strategy, seed, name), rtol=0, atol=1e-9)


def check_long_sums(device, count, width):
    """A few ids are most of all, and a few bags hold most of them. Returns the trained weights."""
    draw = np.random.default_rng(0)
    ids = torch.from_numpy((draw.zipf(1.3, count) - 1) % 5000)
    offsets = torch.from_numpy(np.minimum(np.append(0, draw.zipf(1.5, count // 50) % 300).cumsum(), count))
    values, results = [torch.from_numpy(draw.normal(size=(5000, each))) for each in (width, 3)], []
    plain = {
        "ids": nn.Embedding.from_pretrained(values[0].clone(), freeze=False),
        "bags": nn.EmbeddingBag.from_pretrained(values[1].clone(), freeze=False),
    }
    ours = td.EmbeddingCollection(
        {
            "ids": td.ShardedEmbedding.from_pretrained(values[0], freeze=False),
            "bags": td.ShardedEmbeddingBag.from_pretrained(values[1], freeze=False),
        }
    )
    for tables, kind, place in ((nn.ModuleDict(plain), torch.optim.SGD, "cpu"), (ours, td.optim.SGD, device)):
        optimizer = kind(tables.to(place).parameters(), 0.01)
        features = {"ids": (ids.to(place),), "bags": (ids.to(place), offsets.to(place))}
        found = tables(features) if tables is ours else {name: plain[name](*features[name]) for name in plain}
        sum(each.sin().sum() for each in found.values()).backward()
        optimizer.step()
        results.append([each.detach().cpu() for each in (*found.values(), *tables.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=1e-9)
    return results[1]


class Launches(TorchDispatchMode):
    """Counts the operations that would be kernels on a GPU, and Triton's launches."""

    count = 0
    is_paused = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # Reading a scalar is no launch. tests/gpu/test_costs.py counts those that wait for a GPU.
        is_on_host = func.__name__.startswith(("lift", "promote_types", "_local_scalar_dense"))
        makes_no_values = func.is_view or "empty" in func.__name__ or is_on_host
        self.count += not (makes_no_values or self.is_paused)
        return func(*args, **(kwargs or {}))

    def counting(self, launch):
        def counted(*arguments, **constants):
            self.count, self.is_paused = self.count + 1, True
            launch(*arguments, **constants)
            self.is_paused = False

        return counted


def launches_in_a_step(module, copies):
    """Of fixed and growing tables of every kind, where each step brings new keys."""
    tables = td.EmbeddingCollection(
        {
            f"{name} {rows} {copy}": kind(rows, 4 + copy, **options)
            for copy in range(copies)
            for rows in (None, 99)
            for name, kind, options in [
                ("ids", td.ShardedEmbedding, {}),
                ("mean", td.ShardedEmbeddingBag, {"padding_idx": 0}),
                ("sum", td.ShardedEmbeddingBag, {"pooling": "sum"}),
            ]
        }
    )
    optimizer, launches = td.optim.RowwiseAdagrad(tables.parameters()), Launches()
    for step in range(2):
        ids = torch.arange(4) + 4 * step
        features = {name: ids if "ids" in name else (ids, torch.arange(4)) for name in tables}
        gradients, launches.count = [torch.ones(4, table.embedding_dim) for table in tables.values()], 0
        with using(module), pytest.MonkeyPatch.context() as patch, launches:
            patch.setattr(module, "launch", launches.counting(module.launch))
            optimizer.zero_grad()
            torch.autograd.backward(list(tables(features).values()), gradients)
            optimizer.step()
    return launches.count


def compile_for_gpus():
    """Whatever a few jobs launch is compiled for three generations, with the arguments' real types."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from torchdist.embedding.kernels import launching

    sources, compiled = {}, kernels.for_tensor(torch.empty(0))

    def note(program, count, *arguments, **constants):
        given = dict(zip(program.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        types = {
            name: "constexpr" if name in constants else mangle_type(given[name]) for name in program.arg_names
        }
        sources[program.__name__, str(types), str(constants)] = ASTSource(program, types, constants)

    class Both:
        """Numba's kernels give the results, since nothing is launched."""

        def __getattr__(self, name):
            def call(*arguments):
                getattr(launching, name)(*arguments)
                return getattr(compiled if name in ("find", "insert") else kernels.reference, name)(
                    *arguments
                )

            return call

    launching.launch = note
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.float16, torch.float32, torch.float32]
    makers = [
        *(each[0] for each in growing.OPTIMIZERS.values()),
        lambda p: td.optim.SGD(p, 0.1, momentum=0.9),
    ]
    with using(Both()):
        for number, (dtype, make) in enumerate(zip(dtypes, makers, strict=True)):
            table = td.ShardedEmbeddingBag(9 if number > 3 else None, 200 if number else 3, dtype=dtype)
            optimizer = make(table.parameters())
            table(torch.arange(6).view(2, 3)).sum().backward()
            optimizer.step()
    assert {key[0] for key in sources} == {"pool", "list_terms", "update", "find", "insert"}
    for number, source in enumerate(sources.values()):
        first_of_its_name = [key[0] for key in sources].index(source.fn.__name__) == number
        for architecture in (80, 90, 100) if first_of_its_name else [(80, 90, 100)[number % 3]]:
            assert triton.compile(source, target=GPUTarget("cuda", architecture, 32)).asm["cubin"]
    print("compiled", len(sources))


def interpret():
    from torchdist.embedding.kernels import launching

    launching.check(torch.device("cpu"))
    check_index(launching, "cpu")
    check_training(launching, "cpu")
    with using(launching):
        check_long_sums("cpu", 600, 40)
    counts = [launches_in_a_step(launching, copies) for copies in (1, 4)]
    print("launches", counts)
    assert counts[0] == counts[1]


if __name__ == "__main__":
    {"compile": compile_for_gpus, "interpret": interpret}[sys.argv[1]]()
