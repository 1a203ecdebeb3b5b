"""64-bit Arm targets, with NEON vectors."""

from sparsa.backends.llvm.dots import DOT_FEATURES
from sparsa.backends.llvm.target import Target

# The features that `describe` reads, for processors other than the host.
_FEATURES = {
    "cortex-a72": "",
    "cortex-a76 neoverse-n1 apple-m1": "dotprod",
    "neoverse-n2 neoverse-v1 neoverse-v2 ampere1 apple-m2 apple-m3": "dotprod i8mm",
}
PROCESSORS = {name: frozenset(features.split()) for names, features in _FEATURES.items() for name in names.split()}


def describe(triple: str, cpu: str, features: str, enabled: frozenset[str]) -> Target:
    return Target(
        triple,
        cpu,
        features,
        vector_bytes=16,
        vector_registers=32,
        masked_memory=False,
        spin_hint="call void @llvm.aarch64.hint(i32 1)",
        cache_bytes=1 << 20,
        dot_features=tuple(sorted(enabled & DOT_FEATURES)),
    )
