"""What would take each forked task seconds to import."""

import gc

import torch._dynamo  # noqa: F401

import tests.tasks  # noqa: F401
import torchdist.embedding.kernels.compiled  # noqa: F401

gc.freeze()  # or each fork's first collection would copy all its pages
