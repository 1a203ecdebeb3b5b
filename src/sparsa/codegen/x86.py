"""64-bit x86 targets."""

from sparsa.codegen.target import Target

TRIPLE = "x86_64-unknown-linux-gnu"
_AVX2 = "x86-64-v3 haswell broadwell skylake alderlake raptorlake meteorlake sierraforest znver1 znver2 znver3"
_AVX512 = (
    "x86-64-v4 skylake-avx512 cascadelake cooperlake icelake-client icelake-server tigerlake "
    "sapphirerapids emeraldrapids graniterapids znver4 znver5"
)
# The features that `describe` reads, for processors other than the host.
PROCESSORS = {
    "x86-64-v2": frozenset[str](),
    **dict.fromkeys(_AVX2.split(), frozenset({"avx2"})),
    **dict.fromkeys(_AVX512.split(), frozenset({"avx2", "avx512vl"})),
}


def describe(triple: str, cpu: str, features: str, enabled: frozenset[str]) -> Target:
    wide = "avx512vl" in enabled
    return Target(
        triple,
        cpu,
        features,
        vector_bytes=64 if wide else 32 if "avx2" in enabled else 16,
        vector_registers=32 if wide else 16,
        masked_memory="avx2" in enabled,
        spin_hint="call void @llvm.x86.sse2.pause()",
        cache_bytes=1 << 20 if wide else 1 << 19,
    )
