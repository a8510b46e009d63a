"""The CUDA path: cuBLAS and our Triton kernels, with steps replayed as CUDA graphs."""
