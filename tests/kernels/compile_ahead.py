"""Compiles the attention kernel with no GPU. It needs a process without Triton's interpreter."""

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenmill.kernels.cuda.attention import attention_kernel, constants
from tokenmill.kernels.interface import Attention

SHARED_BYTES = 99 << 10  # the least that a block gets on any card from Ampere on
MISTRAL, T5 = (
    Attention(32, 8, 128, 0.1, window=4096),
    Attention(8, 8, 64, 1, bias=torch.ones(8, 257)),
)

for capability in (80, 90):
    for attention, rows, dtype in ((MISTRAL, 1, "bf16"), (MISTRAL, 512, "fp16"), (T5, 1, "fp32")):
        fixed = constants(attention, rows, 4 if dtype == "fp32" else 2)
        types = dict.fromkeys(("queries", "cache", "out"), f"*{dtype}")
        types |= {"table": "*i32", "spans": "*i32", "bias": "*fp32", "scale": "fp32"}
        types |= dict.fromkeys(fixed, "constexpr")
        signature = {name: types.get(name, "i32") for name in attention_kernel.arg_names}
        source = triton.compiler.ASTSource(attention_kernel, signature, fixed)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_BYTES, compiled.metadata.shared
