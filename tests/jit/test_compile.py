"""The cache of compiled code, on a small package that has our compiler and one kernel."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import banditsim
from banditsim.jit.calls import Fault, compiled_hook
from banditsim.jit.compile import kernel
from banditsim.jit.processors import Processor, portable_processors
from banditsim.jit.structs import Floats

COPIED = ["errors.py", "outputs.py", "version.py", "cli/compile.py"]
COPIED += [f"jit/{name}.py" for name in ("cache", "compile", "pipelines", "processors", "structs")]
CALLER = """import banditsim.callee as callee
from banditsim.jit.compile import kernel

@kernel()
def answer():
    return callee.constant()
"""
CALLEE = "from banditsim.jit.compile import inner\n\n@inner()\ndef constant():\n    return {}\n"
TERMINAL = "from contextlib import nullcontext\ncomplain = print\nprogress_bar = lambda label: nullcontext(float)\n"
CALL = "import logging; logging.basicConfig(level='INFO'); from banditsim.caller import answer; print(answer())"
COMPILE = "from banditsim.cli.compile import compile_all; compile_all()"
# Root may write anywhere, unless it gives up that right.
WITHOUT_PRIVILEGE = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []


@pytest.fixture
def package(tmp_path):
    """Its kernel calls into another file. The home folder of whoever runs it lies beside it."""
    folder = tmp_path / "image" / "banditsim"
    files = {name: (Path(banditsim.__file__).parent / name).read_text() for name in COPIED}
    files |= {"__init__.py": "", "caller.py": CALLER, "callee.py": CALLEE.format(1), "cli/terminal.py": TERMINAL}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    yield folder
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)


def _python(package, script, prefix=(), **variables):
    unset = ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"HOME": str(package.parent), **variables}
    command = [*prefix, sys.executable, "-B", "-c", script]
    return subprocess.run(command, cwd=package.parent, env=environment, capture_output=True, text=True)


def _call(package, prefix=(), **variables):
    """The kernel's answer, and whether it had to be compiled."""
    done = _python(package, CALL, prefix, **variables)
    assert done.returncode == 0, done.stderr
    return int(done.stdout), "Compiling" in done.stderr


def _make_read_only(folder):
    if WITHOUT_PRIVILEGE and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to be kept from writing")
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    assert subprocess.run([*WITHOUT_PRIVILEGE, "touch", folder / "probe"], capture_output=True).returncode != 0


def test_compiled_code_is_cached_but_never_stale(package):
    assert _call(package) == (1, True)
    assert _call(package) == (1, False)
    (package / "callee.py").write_text(CALLEE.format(2))
    assert _call(package) == (2, True)


def test_a_damaged_cache_is_rebuilt(package):
    _call(package)
    for path in package.glob("__pycache__/*.nbc"):
        path.write_bytes(path.read_bytes()[:400])
    assert _call(package) == (1, True)
    assert _call(package) == (1, False)


def test_with_nowhere_to_write_calls_run_and_compile_says_why_it_cannot(package):
    _make_read_only(package.parent)
    assert _call(package, WITHOUT_PRIVILEGE) == (1, True)
    assert "Name another folder in NUMBA_CACHE_DIR" in _python(package, COMPILE, WITHOUT_PRIVILEGE).stderr


def test_a_read_only_package_keeps_its_code_in_the_home_folder(package):
    _make_read_only(package)
    assert "kept in" in _python(package, COMPILE, WITHOUT_PRIVILEGE).stdout
    assert _call(package, WITHOUT_PRIVILEGE) == (1, False)
    assert not list(package.rglob("*.nbc"))


@pytest.mark.parametrize("variables", [{}, {"NUMBA_CACHE_DIR": "cache"}], ids=["in the package", "in a named folder"])
def test_compiled_code_serves_a_read_only_copy_with_other_file_times_on_another_processor(package, variables):
    assert "All 1 parts are compiled" in _python(package, COMPILE, **variables).stdout
    moved = package.parent.rename(package.parent.with_name("container"))
    for path in moved.rglob("*"):
        os.utime(path, (0, 0))
    _make_read_only(moved)
    assert _call(moved / "banditsim", WITHOUT_PRIVILEGE, NUMBA_CPU_NAME="generic", **variables) == (1, False)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other architectures have one portable processor")
def test_code_is_not_loaded_by_a_processor_that_lacks_its_instructions(package):
    level_4, level_3, baseline = portable_processors()
    haswell = Processor(baseline.triple, "haswell", f"{level_3.features},-avx512f")
    assert [haswell.can_run(level) for level in (level_4, level_3, baseline)] == [False, True, True]
    _python(package, COMPILE)
    name = "from banditsim.jit import cache; from banditsim.caller import answer; "
    name += "print(answer._cache._file_name((), cache.portable_processors()[-1]))"
    (package / "__pycache__" / _python(package, name).stdout.strip()).unlink()
    assert _call(package, NUMBA_CPU_NAME="generic") == (1, True)


def test_a_kernel_is_compiled_once_for_the_types_that_it_names():
    @kernel()
    def scaled(values: Floats, factor: float) -> float:
        return values[0] * factor

    read_only = np.frombuffer(np.full(4, 3.0).tobytes())
    assert [scaled(read_only, 2), scaled(read_only, 2), scaled(np.ones(1), 0.5)] == [6.0, 6.0, 0.5]
    assert len(scaled.signatures) == 1
    with pytest.warns(UserWarning, match="Unprepared types: scaled"):
        assert scaled(read_only[::2], 1.0) == 3.0


def test_a_part_that_compile_could_not_prepare_is_refused():
    with pytest.raises(TypeError, match="needs an exact type"):
        kernel()(lambda values: None)
    with pytest.raises(TypeError, match="needs @hook"):
        compiled_hook(lambda fault: None, Fault())


def test_a_disabled_compiler_gets_a_message():
    command = [sys.executable, "-m", "banditsim", "run", "cosine"]
    done = subprocess.run(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith("Error: banditsim needs numba's compiler")) == (2, True)
