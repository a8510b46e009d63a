"""A pretend CUDA device, on which the real backends run with no GPU.

Its tensors say `cuda:0` and refuse what a GPU's refuse. It counts launches, transfers, captures,
compilations and bytes. A `Card` that computes keeps values on the CPU and interprets Triton's
kernels. One that does not keeps shapes alone, so any model fits, and compiles the kernels instead.

Copies with pinned memory end only when the host waits for them: until then a result reads as NaN,
and a change to what is being sent fails the test. A pass can be given a set time, during which the
host goes on, and `torch.cuda.utilization()` is their share of the time since its last call.

It cannot show kernels' speed, races, several streams, aliasing within a graph's pool, or bfloat16
in Triton.

Importing this changes torch for the whole process: `pytest -p tests.cuda.pretend`, or
`python -m tests.cuda.pretend [OPTIONS] MODULE ARGUMENTS`.
"""

from tests.cuda.pretend import kernels, runtime, tensors

tensors.install()
runtime.install()
kernels.install()
