"""What the subcommands share."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from torchdist.cluster.variables import is_whole


def add(
    commands: Any, name: str, perform: Callable[[argparse.Namespace], int], has_facts: bool = True
) -> argparse.ArgumentParser:
    """`perform` returns the exit code, and its docstring is the help."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=perform.__doc__, description=perform.__doc__
    )
    parser.set_defaults(perform=perform)
    if has_facts:
        parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def show(facts: dict[str, Any], as_json: bool) -> None:
    width = max(map(len, facts))
    lines = (f"{name:{width}}  {json.dumps(value)}" for name, value in facts.items())
    print(json.dumps(facts) if as_json else "\n".join(lines))


def whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not is_whole(text, low, high):
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}, not {text!r:.40}")
        return int(text)

    return parse
