"""The processor that Numba compiles for, and the tile shape that suits its registers."""

from llvmlite import binding
from numba.core.registry import cpu_target

# Asking Numba rather than the machine lets NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose the path.
_TRIPLE, _PROCESSOR, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = frozenset(_FEATURE_LIST.split(","))
_DOT_PRODUCT = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %left = sext <16 x i8> %a to <16 x i32>
  %right = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""


def _has_sdot() -> bool:
    """Whether LLVM would use `sdot`. It knows from the processor's name, and lists no feature."""
    machine = binding.Target.from_triple(_TRIPLE).create_target_machine(_PROCESSOR, _FEATURE_LIST)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(_DOT_PRODUCT))


ARM = _TRIPLE.startswith(("aarch64", "arm64"))
SDOT = ARM and _has_sdot()
AVX2 = "+avx2" in _FEATURES
AVX512 = "+avx512bw" in _FEATURES
VNNI = ("+avx512vnni" if AVX512 else "+avxvnni") in _FEATURES
BYTE_PRODUCTS = VNNI or SDOT  # one instruction multiplies bytes and adds them in fours
# Without one, x86 multiplies bytes in pairs, and adds those up in 16 bits.
IN_PAIRS = AVX2 and not BYTE_PRODUCTS

_NAMES = {
    "AVX-512 VNNI": AVX512 and VNNI,
    "AVX-512": AVX512,
    "AVX-VNNI": VNNI,
    "AVX2": AVX2,
    "ARM sdot": SDOT,
    "portable": True,
}
NAME = next(name for name, present in _NAMES.items() if present)

LANES = 16 if AVX512 else 8 if AVX2 else 4  # 32-bit numbers in a vector
PANEL = 2 * LANES  # columns of a tile
TILE_ROWS = 8 if AVX512 or ARM else 4  # these have 32 vector registers, and the rest 16
# `vpdpbusd` needs ten sums in flight, and no spare register.
BYTE_TILE_ROWS = TILE_ROWS if IN_PAIRS else max(TILE_ROWS, 6)
PAIRS_PAY = AVX512 and not _PROCESSOR.startswith("znver")  # on a Zen 5 they cost prompts 8%
PAIR_TILE_ROWS = 6  # of a tile two panels wide: 24 sums, 4 vectors of weights and a row's bytes
LOW_BIT_TILE_ROWS = 6 if AVX512 or ARM else 4
GROUP = 64  # weights that share a scale; 64 * 127 * 32767 fits in int32
CACHE_LINE = 64
