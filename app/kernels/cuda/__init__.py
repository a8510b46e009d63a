"""The CUDA path: attention in Triton, and CUDA graphs for decode steps."""
