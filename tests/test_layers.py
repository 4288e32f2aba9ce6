"""Imports point down the list of layers, never up or across."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import banditsim

LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"planning", "service"},
    {"studies"},
    {"settings"},
    {"online", "offline"},
    {"worlds"},
    {"agents"},
    {"models"},
    {"policies"},
    {"report", "data"},
    {"migration"},
    {"stats"},
    {"jit"},
    {"storage"},
    {"interval", "outputs", "limits", "tuning"},
    {"errors", "version"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
PACKAGE = Path(banditsim.__file__).parent


def _imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    upward = set()
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for name in _imported(path):
            root, other, *_ = [*name.split("."), ""]
            if root == "banditsim" and other != own and DEPTH[other] <= DEPTH[own]:
                upward.add((path.relative_to(PACKAGE).as_posix(), other))
    assert not upward


def _module(path):
    return ".".join(("banditsim", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(".__init__")


def test_there_is_no_circle_of_imports():
    """Those inside functions and those for type checking count too."""
    paths = {_module(path): path for path in PACKAGE.rglob("*.py")}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in _imported(path)}
        & paths.keys() - {module}
        for module, path in paths.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == paths.keys()


def test_the_help_loads_nothing_heavy():
    code = "import sys, banditsim.cli.app; print(*{'numpy', 'numba', 'pandas', 'scipy', 'river'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""


def test_every_public_name_loads():
    assert all(getattr(banditsim, name) for name in banditsim.__all__)
