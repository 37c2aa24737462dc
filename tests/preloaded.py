"""What would take each forked task seconds to import."""

import torch._dynamo  # noqa: F401

import tests.tasks  # noqa: F401
import torchdist.embedding.kernels.compiled  # noqa: F401
