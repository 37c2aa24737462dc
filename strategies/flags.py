"""The settings of `get_strategy`, as a script's command-line flags."""

import argparse
import contextlib

from torchdist.strategies.base import Strategy
from torchdist.strategies.factory import STRATEGIES, get_strategy
from torchdist.strategies.settings import OPTIONS

# A secret on the command line would show in every process listing.
_FLAGS = {name: option.help for name, option in OPTIONS.items() if name != "token"}


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--strategy` and a flag for each option. A flag that the parser already has serves as it is."""
    group = parser.add_argument_group("torchdist")
    helps = {"strategy": f"{', '.join(STRATEGIES)} (default: from the launcher)", **_FLAGS}
    for name, text in helps.items():
        with contextlib.suppress(argparse.ArgumentError):
            group.add_argument(f"--{name.replace('_', '-')}", help=text)
    return parser


def from_arguments(args: argparse.Namespace) -> Strategy:
    """Return `get_strategy` with the flags that `add_arguments` added. Raises ValueError for a bad one.

    strategy = td.from_arguments(td.add_arguments(parser).parse_args())
    """
    return get_strategy(
        getattr(args, "strategy", None), **{name: getattr(args, name, None) for name in _FLAGS}
    )
