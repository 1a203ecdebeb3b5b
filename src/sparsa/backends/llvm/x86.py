"""64-bit x86 targets."""

from sparsa.backends.llvm.dots import DOT_FEATURES
from sparsa.backends.llvm.target import Target

# The features that `describe` reads, for processors other than the host.
_FEATURES = {
    "x86-64-v2": "sse2",
    "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3": "sse2 avx2",
    "alderlake raptorlake meteorlake sierraforest": "sse2 avx2 avxvnni",
    "x86-64-v4 skylake-avx512": "sse2 avx2 avx512vl avx512bw",
    "cascadelake cooperlake icelake-client icelake-server tigerlake znver4": "sse2 avx2 avx512vl avx512bw avx512vnni",
    "sapphirerapids emeraldrapids graniterapids znver5": "sse2 avx2 avx512vl avx512bw avx512vnni avxvnni",
}
PROCESSORS = {name: frozenset(features.split()) for names, features in _FEATURES.items() for name in names.split()}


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
        dot_features=tuple(sorted(enabled & DOT_FEATURES)),
    )
