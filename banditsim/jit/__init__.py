"""Small extensions to numba that the step kernels are built on: structs, vectors, calls and random numbers."""
