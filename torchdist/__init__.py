"""Run an ordinary PyTorch training loop on many devices and hosts, with the same result.

The names listed here and in `torchdist.memory`, `torchdist.optim` and `torchdist.utils` are public.
"""

from torchdist import memory, optim, utils
from torchdist.checkpoint import Checkpointer
from torchdist.collectives import CancelScope, Group, OrderingToken, abort, reset
from torchdist.context import has_strategy, in_cross_replica_context
from torchdist.embedding import EmbeddingCollection, ShardedEmbedding, ShardedEmbeddingBag, hash_ids
from torchdist.errors import (
    CheckpointError,
    CollectiveAbortedError,
    CollectiveCancelledError,
    CollectiveError,
    CollectiveMismatchError,
    CollectiveTimeoutError,
    PeerLostError,
    TorchdistWarning,
)
from torchdist.strategies.base import Strategy
from torchdist.strategies.factory import current_strategy, get_strategy
from torchdist.strategies.flags import add_arguments, from_arguments
from torchdist.strategies.launching import launch
from torchdist.strategies.mirrored import MirroredStrategy, MultiWorkerMirroredStrategy
from torchdist.strategies.one_device import OneDeviceStrategy
from torchdist.strategies.parameter_server import Coordinator, ParameterServerStrategy
from torchdist.strategies.tpu import TPUStrategy
from torchdist.variables import Variable
from torchdist.version import VERSION
from torchdist.weights import load_weights

__version__ = VERSION

__all__ = [
    "CancelScope",
    "CheckpointError",
    "Checkpointer",
    "CollectiveAbortedError",
    "CollectiveCancelledError",
    "CollectiveError",
    "CollectiveMismatchError",
    "CollectiveTimeoutError",
    "Coordinator",
    "EmbeddingCollection",
    "Group",
    "MirroredStrategy",
    "MultiWorkerMirroredStrategy",
    "OneDeviceStrategy",
    "OrderingToken",
    "ParameterServerStrategy",
    "PeerLostError",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "Strategy",
    "TPUStrategy",
    "TorchdistWarning",
    "Variable",
    "abort",
    "add_arguments",
    "current_strategy",
    "from_arguments",
    "get_strategy",
    "has_strategy",
    "hash_ids",
    "in_cross_replica_context",
    "launch",
    "load_weights",
    "memory",
    "optim",
    "reset",
    "utils",
]
