"""`td.launch`: runs a function in several local processes."""

from torchdist.strategies.launching.parent import launch

__all__ = ["launch"]
