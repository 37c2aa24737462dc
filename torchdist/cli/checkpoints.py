"""`torchdist inspect` and `torchdist export`: look into a directory of checkpoints."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from torchdist.checkpoint import choosing
from torchdist.checkpoint.folder import Entry, Folder
from torchdist.checkpoint.storage import storage_at
from torchdist.checkpoint.training import default_timeout
from torchdist.cli import command
from torchdist.errors import CheckpointError
from torchdist.weights import load_weights


def add_to(commands: Any) -> None:
    command.add(commands, "inspect", _inspect).add_argument("directory")
    export = command.add(commands, "export", _export)
    export.add_argument("directory")
    export.add_argument("file")
    export.add_argument("--name", help="a named checkpoint, such as best (default: the newest)")
    export.add_argument("--step", type=command.whole(0, 10**9 - 1), help="the checkpoint of that step")
    export.add_argument("--item", default="model", help="the Checkpointer's keyword for it (default: model)")


def _examine(folder: Folder, entry: Entry) -> dict[str, Any]:
    facts: dict[str, Any] = {"directory": str(entry), "steps": entry.steps, "name": entry.name, "fault": None}
    try:
        checkpoint = folder.open(entry)
        manifest = checkpoint.manifest
        facts |= {key: manifest[key] for key in ("version", "time", "world_size")}
        facts["bytes"] = sum(file["bytes"] for file in manifest["files"].values())
        facts["items"] = [name for name in manifest["items"] if name[0] != "."]
        checkpoint.verify(thorough=True)
    except (CheckpointError, OSError) as fault:
        facts["fault"] = str(fault)
    return facts | {"whole": facts["fault"] is None}


def _inspect(args: argparse.Namespace) -> int:
    """Verify and list the checkpoints in a directory, newest first. Exits with 1 if any is damaged."""
    folder = Folder(storage_at(args.directory, default_timeout()))
    examined = {entry: _examine(folder, entry) for entry in folder.entries()}
    remaining = folder.entries()  # a running job may have rotated some away meanwhile
    if not (found := [facts for entry, facts in examined.items() if facts["whole"] or entry in remaining]):
        raise FileNotFoundError(choosing.absence(folder, [], None, None))
    if args.json:
        print(json.dumps({"directory": str(folder), "checkpoints": found}))
    width = max(len(facts["directory"]) for facts in found)
    for facts in () if args.json else found:
        verdict = f"DAMAGED: {facts['fault']}"
        if facts["whole"]:
            verdict = (
                f"ok  {facts['time']}  {facts['bytes'] / 1e6:,.1f} MB  world_size {facts['world_size']}  "
                f"{', '.join(facts['items'])}"
            )
        print(f"{facts['directory']:{width}}  {verdict}")
    return int(not all(facts["whole"] for facts in found))


def _export(args: argparse.Namespace) -> int:
    """Write the newest checkpoint's model as one plain safetensors file."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if "://" in args.file:
        raise ValueError("The file must be a local path. Upload it afterwards.")
    weights, target = load_weights(args.directory, args.name, item=args.item, step=args.step), Path(args.file)
    tensors, seen = {}, set()
    for key, value in weights.items():
        if isinstance(value, Tensor):  # the format has no tied weights, so each name gets a copy
            tensors[key] = value.clone() if id(value) in seen else value.to_dense()
            seen.add(id(value))
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        save_file(tensors, draft, metadata={"format": "pt"})
        draft.replace(target)
    except SafetensorError as error:
        raise OSError(f"{target} cannot be written ({error}).") from None
    finally:
        draft.unlink(missing_ok=True)
    left_out = [key for key in weights if key not in tensors]
    facts = {"file": str(target), "tensors": len(tensors), "bytes": target.stat().st_size}
    command.show(facts | ({"left_out": left_out} if left_out else {}), args.json)
    return 0
