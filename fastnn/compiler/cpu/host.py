"""The processor that Numba compiles for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` set it."""

from typing import NamedTuple

from numba.core.registry import cpu_target


class VectorUnit(NamedTuple):
    name: str
    size: int  # bytes in a register
    registers: int
    masks: bool  # whether a masked load or store costs no more than a plain one
    features: str = ""  # all that a kernel may use
    model: str = "generic"  # whose timings order the instructions


_AVX2 = "+avx2,+fma,+bmi,+bmi2,+lzcnt,+popcnt"
_AVX512 = f"{_AVX2},+prfchw,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512cd"
# Widest first. Kernels depend on the unit alone, so one cache serves all processors that have it.
X86_UNITS = (
    VectorUnit("AVX-512", 64, 32, True, _AVX512, "x86-64-v4"),
    VectorUnit("AVX2", 32, 16, False, _AVX2, "x86-64-v3"),
    VectorUnit("baseline", 16, 16, False, "", "x86-64"),
)


def vector_unit(triple: str, features: str) -> VectorUnit:
    """The widest vector unit of an LLVM target."""
    if triple.startswith(("aarch64", "arm64")):
        return VectorUnit("NEON", 16, 32, False, "+neon")
    if not triple.startswith("x86_64"):
        return VectorUnit("baseline", 16, 16, False)
    enabled = set(features.split(","))
    wanted: tuple[set[str], ...] = (
        {"+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"},
        {"+avx2", "+fma", "+bmi2"},
        set(),
    )
    return next(unit for unit, needs in zip(X86_UNITS, wanted) if needs <= enabled)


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
