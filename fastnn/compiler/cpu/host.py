"""The processor that Numba compiles for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` set it."""

from typing import NamedTuple

from numba.core.registry import cpu_target


class VectorUnit(NamedTuple):
    name: str
    size: int  # bytes in a register
    registers: int
    masks: bool  # whether a masked load or store costs no more than a plain one


def vector_unit(triple: str, features: str) -> VectorUnit:
    """The widest vector unit of an LLVM target."""
    enabled = set(features.split(","))
    if "+avx512f" in enabled:
        return VectorUnit("AVX-512", 64, 32, masks=True)
    if "+avx2" in enabled:
        return VectorUnit("AVX2", 32, 16, masks=False)
    if triple.startswith(("aarch64", "arm64")):
        return VectorUnit("NEON", 16, 32, masks=False)
    return VectorUnit("baseline", 16, 16, masks=False)


CODEGEN = cpu_target.target_context.codegen()
TRIPLE, MODEL, FEATURES = CODEGEN.magic_tuple()
UNIT = vector_unit(TRIPLE, FEATURES)
X86 = TRIPLE.startswith("x86_64")
ARM = UNIT.name == "NEON"
CACHE_LINE = 64
_ENABLED = set(FEATURES.split(","))
AMD = "+sse4a" in _ENABLED  # whose cores add and shuffle beside their two multiply-add units
BFLOAT16 = "+avx512bf16" in _ENABLED
# LLVM does not tell the size of the L1 data cache, but cores with these features have the larger.
L1_BYTES = (48 if _ENABLED & {"+avxvnni", "+avx512vp2intersect"} else 32) << 10
