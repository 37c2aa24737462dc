"""Does once, in the fork server, what would take each of a soak's processes seconds."""

import contextlib

import torch

import torchdist as td
from tests.soak import loop  # noqa: F401

with contextlib.suppress(ImportError):
    import s3fs  # noqa: F401

if (
    not torch.backends.cuda.is_built()
):  # or it would start CUDA and autograd's threads, which no fork survives
    for dtype in (torch.float32, torch.float64):
        table = td.ShardedEmbedding(None, 2, dtype=dtype)
        table(torch.arange(2)).sum().backward()
        td.optim.Adagrad(table.parameters()).step()
    torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(2, 2)).sum().backward()
    torch.compiler.reset()
