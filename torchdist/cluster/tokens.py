"""The secret that `torchdist run` and `td.launch` make for a job, unless the user has set one."""

import os
import secrets
from collections.abc import Mapping

VARIABLE = "TORCHDIST_TOKEN"
_MARK = "made-by-launcher-"


def make() -> str:
    return _MARK + secrets.token_hex()


def is_launchers(token: str) -> bool:
    """Such a token never leaves the host."""
    return token.startswith(_MARK)


def launchers(environ: Mapping[str, str]) -> str:
    """The one that this process was given, or nothing."""
    return token if is_launchers(token := environ.get(VARIABLE, "")) else ""


def given() -> str:
    """This process's, whoever made it."""
    return os.environ.get(VARIABLE, "").strip()


def users() -> str:
    """This process's, if the user has set it."""
    return "" if is_launchers(given()) else given()
