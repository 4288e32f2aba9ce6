"""The extensions to numba, each against numpy."""

import numba
import numpy as np
import pytest
from scipy import stats

from banditsim.jit import lapack
from banditsim.jit import vectors as v
from banditsim.jit.calls import Fault, Hook, call, compiled_hook, python_hook, run_hook
from banditsim.jit.compile import hook, inner
from banditsim.jit.draws import Draws
from banditsim.jit.rewind import Rewind
from banditsim.jit.structs import Floats, Matrix, Struct, struct


@struct
class Inner(Struct):
    derived = ("scratch",)

    total: float
    scratch: Floats


@struct
class Outer(Struct):
    count: int
    table: Matrix
    inner: Inner


def _outer():
    return Outer(table=np.arange(6.0).reshape(2, 3), inner=Inner(scratch=np.zeros(2)))


@hook
def _work(outer: Outer):
    outer.count += 1
    outer.table[1, 2] *= 2
    outer.inner.total += outer.table[1, 2] + len(outer.inner.scratch)


def test_compiled_code_and_python_share_a_struct_in_place():
    outer = _outer()
    numba.njit(_work)(outer)
    assert (outer.count, outer.table[1, 2], outer.inner.total) == (1, 10, 12)
    outer.inner.scratch = np.zeros(5)
    run_hook(compiled_hook(_work, outer))
    assert (outer.count, outer.inner.total) == (2, 37)


@pytest.mark.parametrize("array", [np.zeros(3), np.zeros((2, 2), np.float32), np.zeros((4, 4))[::2]])
def test_a_field_takes_only_the_array_that_it_declares(array):
    with pytest.raises(TypeError, match="contiguous 2-dimensional"):
        _outer().table = array


def test_state_has_all_that_is_not_derived():
    one, other = _outer(), _outer()
    _work(one)
    assert set(one.state()) == {"count", "table", "inner.total"}
    other.load_state(one.state())
    assert (other.count, other.table.tolist(), other.inner.total) == (1, one.table.tolist(), 12)
    with pytest.raises(ValueError, match="table has the wrong shape"):
        other.load_state(one.state() | {"table": np.zeros((9, 9))})


def test_rewind_reaches_what_a_hook_works_on():
    outer = _outer()
    work = compiled_hook(_work, outer)
    rewind = Rewind([work], skip=())
    run_hook(work)
    rewind()
    assert (outer.count, outer.table[1, 2], outer.inner.total) == (0, 5, 0)


def test_an_exception_in_a_python_hook_waits_for_python():
    fault = Fault()
    numba.njit(lambda hook: call(hook))(python_hook(lambda: 1 / 0, fault))
    with pytest.raises(ZeroDivisionError):
        fault.check()
    assert (fault.check(), Hook().address) == (None, 0)


def test_vectors_do_what_numpy_does():
    @inner()
    def work(left, right, out):
        one, other = v.load(left, 0), v.load(right, 0)
        v.store(out, (0, 0), v.multiply_add(one, other, v.splat(2.0)))
        v.store(out, (1, 0), v.with_first(v.smaller(one, other), 7.0))
        return v.total(v.subtract(one, other)), v.largest(v.larger(one, other))

    (left, right), out = np.random.default_rng(0).normal(size=(2, v.LANES)), np.zeros((2, v.LANES))
    folded = numba.njit(lambda *arrays: work(*arrays))(left, right, out)
    assert folded == pytest.approx(((left - right).sum(), max(left.max(), right.max())))
    assert out == pytest.approx(np.array([left * right + 2, [7, *np.minimum(left, right)[1:]]]))


def test_lapack_solves_and_reports_failure():
    invert = numba.njit(lambda solver: lapack.invert_root(solver))
    solver, rows = lapack.new_solver(4), np.random.default_rng(0).normal(size=(9, 4))
    solver.matrix[:] = rows.T @ rows
    assert invert(solver)
    assert np.tril(solver.matrix) == pytest.approx(np.linalg.inv(np.linalg.cholesky(rows.T @ rows)))
    solver.matrix[:] = rows.T @ rows
    assert numba.njit(lambda solver: lapack.solve_eigenvalues(solver, False))(solver)
    assert solver.eigenvalues == pytest.approx(np.linalg.eigvalsh(rows.T @ rows))
    solver.matrix[:] = -np.eye(4)
    assert not invert(solver)


def test_draws_depend_on_the_key_name_and_step_alone():
    whole = Draws([7], 0, 20_000)
    assert (Draws([7], 500, 600).normal("a", 2) == whole.normal("a", 2)[500:600]).all()
    assert stats.kstest(whole.normal("a")[:, 0], "norm").pvalue > 0.001
    assert abs(np.corrcoef(whole.uniform("a")[:, 0], whole.uniform("b")[:, 0])[0, 1]) < 0.03
