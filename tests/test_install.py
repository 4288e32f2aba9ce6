"""What an installation needs: declared dependencies, and the system's OpenMP library."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import banditsim as bs

ROOT = Path(__file__).parent.parent


def _distribution(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def _imported_packages():
    for path in (ROOT / "banditsim").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]
            elif isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)


def test_the_declared_dependencies_are_those_that_are_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [requirement for extra in project["optional-dependencies"].values() for requirement in extra]
    declared = set(map(_distribution, project["dependencies"] + extras))
    owners = packages_distributions()
    packages = set(_imported_packages()) - sys.stdlib_module_names - {"banditsim"}
    assert {_distribution(owners[package][0]) for package in packages} == declared


@pytest.fixture
def no_openmp(tmp_path, monkeypatch):
    """LightGBM fails on import as it does when the system lacks that library."""
    (tmp_path / "lightgbm.py").write_text("raise OSError('libgomp.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)


def test_without_openmp_the_error_names_the_package_to_install(no_openmp, cli, tmp_path):
    assert cli("run", "regions", "--out", tmp_path / "run").code == 0
    for command in (("learn", tmp_path / "run/log.parquet"), ("run", "cosine", "--model", "flexible")):
        outcome = cli(*command)
        assert outcome.code == 2
        assert re.search("libgomp1 on Debian.*libomp on macOS", outcome.err)
    with pytest.raises(bs.InputError, match="libgomp1"):
        bs.Experiment(bs.UCB(model="flexible"), actions=2).decide({"age": 30})
