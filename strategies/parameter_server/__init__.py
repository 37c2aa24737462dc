"""Weights and optimizers live on servers; workers send gradients and get weights back.

`server/` is what a server runs, `rpc/` carries the calls, and the rest is the workers' side.
"""

from torchdist.strategies.parameter_server.coordinator import Coordinator
from torchdist.strategies.parameter_server.strategy import ParameterServerStrategy

__all__ = ["Coordinator", "ParameterServerStrategy"]
