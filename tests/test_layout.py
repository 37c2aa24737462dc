import ast
from pathlib import Path

import torchdist

PACKAGE = Path(torchdist.__file__).parent
# From the bottom up. A module may import from its own part and from lower layers.
LAYERS = [
    {"errors", "eager", "trees", "randomness", "shielding", "parameters", "gpu", "raw"},
    {"context", "callsite", "memory", "regions"},
    {"cluster", "values"},
    {"collectives"},
    {"sharding"},
    {"variables", "data", "embedding", "updater"},
    {"checkpoint", "optim"},
    {"utils"},
    {"strategies"},
    {"cli"},
]
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("torchdist."))


def test_imports_point_one_way():
    checked = 0
    for entry in PACKAGE.iterdir():
        if not entry.name.startswith("_") and entry.name != "py.typed":
            for path in entry.resolve().rglob("*.py") if entry.is_dir() else [entry]:
                for part in set(imported_parts(path)) - {entry.stem}:
                    assert HEIGHTS[part] < HEIGHTS[entry.stem], f"{path} imports {part}"
                    checked += 1
    assert checked > 50
