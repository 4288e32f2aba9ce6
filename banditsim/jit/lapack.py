"""The three LAPACK routines that the step kernel needs, called straight from scipy's build.

numba's `np.linalg` would do the same, at several seconds of compilation and an allocation on every call.
"""

import functools
import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Annotated, Any

import numpy as np
from numba.extending import get_cython_function_address
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from banditsim.jit.calls import address_of, call_with
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Matrix, Struct, struct

_Integers32 = Annotated[NDArray[np.int32], np.int32, 1]

# Fortran takes every argument by address. These are byte offsets into `Solver.arguments`.
_UPPER = 0
_NO = 4
_VECTORS = 8
_SIZE = 12
_WORK_SIZE = 16
_INTEGER_WORK_SIZE = 20
_INFO = 24


@struct
class Solver(Struct):
    """A symmetric matrix to work on in place. Only its lower triangle is read."""

    matrix: Matrix
    eigenvalues: Floats
    work: Floats
    integer_work: _Integers32
    arguments: _Integers32
    potrf: int
    trtri: int
    syevd: int


@functools.cache
def _routine(name: str) -> int:
    return get_cython_function_address("scipy.linalg.cython_lapack", name)


def new_solver(size: int) -> Solver:
    work = np.zeros(2 * size**2 + 70 * size + 1)
    integer_work = np.zeros(5 * size + 3, dtype=np.int32)
    return Solver(
        matrix=np.zeros((size, size)),
        eigenvalues=np.zeros(size),
        work=work,
        integer_work=integer_work,
        arguments=np.array([*b"UNV", size, len(work), len(integer_work), 0], dtype=np.int32),
        potrf=_routine("dpotrf"),
        trtri=_routine("dtrtri"),
        syevd=_routine("dsyevd"),
    )


@inner(forceinline=True)
def _succeeded(solver: Solver) -> bool:
    return solver.arguments[_INFO // 4] == 0


@inner()
def invert_root(solver: Solver) -> bool:
    """Replace L L' by the inverse of L, or say that it is not positive definite. Fortran sees the transpose."""
    at = address_of(solver.arguments)
    matrix = address_of(solver.matrix)
    call_with(solver.potrf, (at + _UPPER, at + _SIZE, matrix, at + _SIZE, at + _INFO))
    if _succeeded(solver):
        call_with(solver.trtri, (at + _UPPER, at + _NO, at + _SIZE, matrix, at + _SIZE, at + _INFO))
    return _succeeded(solver)


@inner()
def solve_eigenvalues(solver: Solver, with_vectors: bool) -> bool:
    """Eigenvalues in rising order and, on request, their vectors as the matrix's rows. False if that fails."""
    at = address_of(solver.arguments)
    job = at + (_VECTORS if with_vectors else _NO)
    problem = (job, at + _UPPER, at + _SIZE, address_of(solver.matrix), at + _SIZE, address_of(solver.eigenvalues))
    space = (address_of(solver.work), at + _WORK_SIZE, address_of(solver.integer_work), at + _INTEGER_WORK_SIZE)
    call_with(solver.syevd, problem + space + (at + _INFO,))
    return _succeeded(solver)


@functools.cache
def _libraries() -> ThreadpoolController:
    _routine("dsyevd")  # a library must be loaded to be found
    return ThreadpoolController().select(user_api="blas")


class _OneThread:
    """The limit is the whole process's, so the first thread to enter sets it and the last to leave lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._limit = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._limit.enter_context(_libraries().limit(limits=1))
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._limit.close()


_ONE_THREAD = _OneThread()


def one_thread() -> AbstractContextManager[Any]:
    """Threads only slow matrices this small, and would make their last bits depend on the number of cores."""
    return _ONE_THREAD
