"""Numba's threads, which share OpenMP with torch's."""

import ctypes
from importlib import import_module

import numba
import torch


def use_threads(count: int) -> int:
    """Let the calling thread's kernels use so many threads. Returns how many they get."""
    count, of_torch = min(count, numba.config.NUMBA_NUM_THREADS), torch.get_num_threads()
    numba.set_num_threads(count)
    if torch.get_num_threads() != of_torch:  # as it starts, Numba gives OpenMP every core
        torch.set_num_threads(of_torch)
    if numba.threading_layer() == "omp":
        _adopt_openmp()
    return int(count)


def _adopt_openmp() -> None:
    """Make this process the owner of Numba's OpenMP layer, which kills a forked child otherwise.

    A fork leaves the pools of the parent's threads unusable. But each thread has a pool of its
    own, and every model runs on new threads.
    """
    omppool = import_module("numba.np.ufunc.omppool")
    ctypes.CFUNCTYPE(None, ctypes.c_int)(omppool.launch_threads)(0)  # 0 changes nothing else
