"""Int8 kernels for CPUs, written in Python and compiled by Numba."""
