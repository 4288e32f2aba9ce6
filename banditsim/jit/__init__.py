"""Small extensions to numba that the step kernels are built on: compiling, structs, vectors, calls and draws."""
