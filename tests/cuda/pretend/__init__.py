"""A pretend CUDA device, on which the real backends run with no GPU.

Its tensors say `cuda:0` and refuse what a GPU's refuse. It counts launches, transfers, captures,
compilations and bytes. A `Card` that computes keeps values on the CPU and interprets Triton's
kernels. One that does not keeps shapes alone, so any model fits, and compiles the kernels instead.

It cannot show speed, races, streams, aliasing within a graph's pool, or bfloat16 in Triton.

Importing this changes torch for the whole process: `pytest -p tests.cuda.pretend`, or
`python -m tests.cuda.pretend [--shapes] MODULE ARGUMENTS`.
"""

from tests.cuda.pretend import kernels, runtime, tensors

tensors.install()
runtime.install()
kernels.install()
