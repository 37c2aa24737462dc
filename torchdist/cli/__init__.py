"""The `torchdist` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from torchdist.cli import check, env
from torchdist.errors import CollectiveError

_COMMANDS = {"env": env.facts, "check": check.facts}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchdist", description="Look into a distributed job's set-up.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, function in _COMMANDS.items():
        command = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
        command.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(arguments)
    try:
        facts = _COMMANDS[args.command]()
    except (ValueError, CollectiveError) as error:
        print(f"torchdist {args.command}: {error}", file=sys.stderr)
        return 1
    if facts and args.json:
        print(json.dumps(facts))
    elif facts:
        print(
            "\n".join(f"{name:{max(map(len, facts))}}  {json.dumps(value)}" for name, value in facts.items())
        )
    return 0
