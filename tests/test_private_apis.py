"""Each name that the source takes from torch must be there, in each environment's version of it."""

import ast
import importlib
from pathlib import Path

import torch

import torchdist

ROOTS = {"torch": "torch", "dist": "torch.distributed", "nn": "torch.nn", "Tensor": "torch.Tensor"}


def dotted(node):
    if isinstance(node, ast.Name):
        return ROOTS.get(node.id)
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr}"
    return None


def exists(name):
    found, *rest = name.split(".")
    value = importlib.import_module(found)
    for part in rest:
        try:
            value = (
                getattr(value, part)
                if hasattr(value, part)
                else importlib.import_module(f"{value.__name__}.{part}")
            )
        except (ImportError, AttributeError):
            return False
    return True


def test_every_name_exists():
    package = Path(torchdist.__file__).parent
    paths = [
        path
        for folder in (package, package / "strategies", package / "memory")
        for path in folder.resolve().rglob("*.py")
    ]
    names = {
        name for path in paths for node in ast.walk(ast.parse(path.read_text())) if (name := dotted(node))
    }
    if not torch.backends.cuda.is_built():
        names = {
            name
            for name in names
            if not any(word in name for word in ("_cuda_", "NCCL", "_Standard_Deleter"))
        }
    assert len([name for name in names if "._" in name]) > 10
    assert sorted(name for name in names if not exists(name)) == []
