"""Reads arguments and environment variables as users type them."""

import numbers
import os
from collections.abc import Mapping
from typing import Any


def is_integer(value: object) -> bool:
    """NumPy's integers count, and True and False do not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def variable(name: str, environ: Mapping[str, str] = os.environ) -> str:
    """Its text, without the spaces or quotes that an env file leaves on it. Empty if it is not set."""
    text = environ.get(name, "").strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] in "\"'" else text


def keyword(value: Any) -> Any:
    """A choice's name as the code spells it, so that "Parameter-Server" is "parameter_server"."""
    return "_".join(value.lower().replace("-", " ").split()) if isinstance(value, str) else value
