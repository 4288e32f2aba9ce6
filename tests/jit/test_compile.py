import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import banditsim

CALLER = """import banditsim.callee as callee
from banditsim.jit.compile import kernel

@kernel()
def answer():
    return callee.constant()
"""
CALLEE = "from banditsim.jit.compile import inner\n\n@inner()\ndef constant():\n    return {}\n"
SCRIPT = "import logging; logging.basicConfig(level='INFO'); from banditsim.caller import answer; print(answer())"


@pytest.fixture
def package(tmp_path):
    """A package with our compile cache, and a kernel that calls into another file."""
    folder = tmp_path / "banditsim"
    shutil.copytree(Path(banditsim.__file__).with_name("jit"), folder / "jit", ignore=shutil.ignore_patterns("__*e__"))
    shutil.copy(Path(banditsim.__file__).with_name("errors.py"), folder)
    for name, text in {"__init__": "", "caller": CALLER, "callee": CALLEE.format(1)}.items():
        (folder / f"{name}.py").write_text(text)
    return folder


def _call(package, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    done = subprocess.run(
        [sys.executable, "-B", "-c", SCRIPT], cwd=package.parent, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return int(done.stdout), "Compiling" in done.stderr


def test_compiled_code_is_cached_but_never_stale(package):
    assert _call(package) == (1, True)
    assert _call(package) == (1, False)
    (package / "callee.py").write_text(CALLEE.format(2))
    assert _call(package) == (2, True)


def test_a_damaged_cache_is_rebuilt(package):
    _call(package)
    for path in package.glob("__pycache__/*.nb?"):
        path.write_bytes(path.read_bytes()[:40])
    assert _call(package) == (1, True)
    assert _call(package) == (1, False)


def test_it_runs_with_nowhere_to_keep_a_cache(package):
    (package / "__pycache__").touch()  # a file in the folder's place stops even root
    assert _call(package, HOME=os.devnull, XDG_CACHE_HOME=os.devnull) == (1, True)


def test_a_disabled_compiler_gets_a_message():
    command = [sys.executable, "-m", "banditsim", "run", "cosine"]
    done = subprocess.run(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith("Error: banditsim needs numba's compiler")) == (2, True)
