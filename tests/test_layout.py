"""The walls between modules."""

import ast
import functools
import graphlib
from pathlib import Path

import pytest

import torchdist

PACKAGE = Path(torchdist.__file__).parent
# From the bottom up. A module may import from its own part and from lower layers.
LAYERS = [
    {"status"},
    {
        "errors",
        "activity",
        "arguments",
        "eager",
        "trees",
        "randomness",
        "shielding",
        "parameters",
        "raw",
        "patches",
        "clock",
        "exiting",
        "environment",
        "version",
    },
    {"context", "callsite", "memory", "regions"},
    {"cluster", "values", "gpu"},
    {"collectives"},
    {"sharding"},
    {"variables", "data", "embedding", "updater"},
    {"checkpoint", "optim"},
    {"utils", "weights"},
    {"strategies"},
    {"cli"},
]
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer}
STRATEGIES = {"one_device", "mirrored", "parameter_server", "tpu"}


@functools.cache
def modules():
    """Each one's syntax tree, by its name within the package. A package's is that of its __init__."""
    found = {}
    for entry in PACKAGE.iterdir():
        for path in entry.resolve().rglob("*.py") if entry.is_dir() else [entry] * (entry.suffix == ".py"):
            parts = path.relative_to(entry.resolve().parent).with_suffix("").parts
            found[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text())
    return {name: tree for name, tree in found.items() if not name.startswith("__")}


def imported_names(tree):
    """Also those inside functions, and those that are only for type checking."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (name.removeprefix("torchdist.") for name in names if name.startswith("torchdist."))


@functools.cache
def imports():
    return {
        module: {name if name in modules() else name.rpartition(".")[0] for name in imported_names(tree)}
        for module, tree in modules().items()
    }


def edges():
    pairs = [
        (module.split("."), other.split(".")) for module, others in imports().items() for other in others
    ]
    assert len(pairs) > 500
    return pairs


def test_imports_point_one_way():
    assert [(a, b) for a, b in edges() if a[0] != b[0] and HEIGHTS[b[0]] >= HEIGHTS[a[0]]] == []


def test_no_import_cycle():
    graphlib.TopologicalSorter(imports()).prepare()


def test_memory_needs_only_the_errors():
    assert {b[0] for a, b in edges() if a[0] == "memory"} == {"memory", "errors"}


def test_checkpoints_know_no_table():
    assert not {b[0] for a, b in edges() if a[0] == "checkpoint"} & {"embedding", "optim"}


def test_only_the_factory_imports_a_strategy():
    crossing = [(a, b) for a, b in edges() if b[0] == "strategies" and b[1] in STRATEGIES and a[:2] != b[:2]]
    assert {".".join(a) for a, _ in crossing} == {"strategies.factory"}


def test_no_strategy_overrides_a_method_but_the_one_that_builds():
    kinds = [
        kind for kind in vars(torchdist).values() if isinstance(kind, type) and kind is not torchdist.Strategy
    ]
    overridden = {
        name
        for kind in kinds
        if issubclass(kind, torchdist.Strategy)
        for name, member in vars(kind).items()
        if callable(member) and hasattr(torchdist.Strategy, name)
    }
    assert overridden == {"_build"}


def sets_a_variable(node):
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "os.environ"
    setters = ("os.environ.update", "os.environ.setdefault", "os.putenv")
    return isinstance(node, ast.Attribute) and ast.unparse(node) in setters


def test_one_module_sets_environment_variables():
    """Any other way to add one can crash a native thread."""
    assert {name for name, tree in modules().items() if any(map(sets_a_variable, ast.walk(tree)))} == {
        "environment"
    }


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree):
    """Those that it defines, and those that it reads."""
    defined, read = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) in ("self", "cls")
            (defined if is_own else read).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torchdist"):
            read.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in (
            "getattr",
            "hasattr",
            "setattr",
        ):
            read.update(each.value for each in node.args[1:2] if isinstance(each, ast.Constant))
    return set(filter(is_private, defined)), set(filter(is_private, read))


def trespasses(trees):
    names = {module: private_names(tree) for module, tree in trees.items()}
    ours = set().union(*(defined for defined, _ in names.values())) - TORCHS
    return {(module, name) for module, (defined, read) in names.items() for name in (read - defined) & ours}


# Private names of torch that one of our modules happens to use too.
TORCHS = {
    "_buffers",
    "_devices",
    "_load_from_state_dict",
    "_modules",
    "_parameters",
    "_timeout",
    "_spec",
    "_version",
    "_world",
}


def test_no_module_reads_anothers_private_name():
    assert trespasses(modules()) == set()


@pytest.mark.parametrize("reader", ["a._x", "getattr(a, '_x')", "from torchdist.owner import _x", "a._x = 1"])
def test_a_trespass_is_found(reader):
    assert trespasses({"owner": ast.parse("self._x = 0"), "reader": ast.parse(reader)}) == {("reader", "_x")}


def test_each_module_and_class_says_what_it_is_for():
    silent = [
        f"{module} {getattr(node, 'name', '')}"
        for module, tree in modules().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert silent == []
