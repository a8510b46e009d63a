"""The processor that Numba compiles for, and the tile shape that suits its registers."""

from numba.core.registry import cpu_target

# Asking Numba rather than the machine lets NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose the path.
_FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))

AVX512 = "+avx512bw" in _FEATURES
VNNI = AVX512 and "+avx512vnni" in _FEATURES
AVX2 = "+avx2" in _FEATURES
NAME = "AVX-512 VNNI" if VNNI else "AVX-512" if AVX512 else "AVX2" if AVX2 else "portable"

LANES = 16 if AVX512 else 8 if AVX2 else 4  # 32-bit numbers in a vector
PANEL = 2 * LANES  # columns of a tile
TILE_ROWS = 8 if AVX512 else 4
GROUP = 64  # weights that share a scale; 64 * 127 * 32767 fits in int32
