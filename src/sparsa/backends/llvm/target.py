"""What schedules and code generation need to know about a processor."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    masked_memory: bool  # whether masked loads and stores are single instructions
    spin_hint: str  # the LLVM instruction for the body of a busy wait
    cache_bytes: int  # what a core can count on keeping near it: its share of the L2
    dot_features: tuple[str, ...] = ()  # those of its features that `dots.py` can use
    line_bytes: int = 64
    nearest_cache_bytes: int = 32 << 10
    shared_cache_bytes: int = 32 << 20

    @property
    def needs_alignment(self) -> bool:
        """Whether an element must lie at a multiple of its size."""
        return self.triple.startswith("nvptx")

    @property
    def has_only_signed_dots(self) -> bool:
        """Whether a dot product of bytes is one instruction only if both operands are signed."""
        return "dotprod" in self.dot_features and "i8mm" not in self.dot_features

    @property
    def has_mixed_dots(self) -> bool:
        """Whether it has instructions for a dot product of unsigned with signed bytes, if not a single one."""
        return bool(self.dot_features) and not self.has_only_signed_dots

    @property
    def has_byte_dots(self) -> bool:
        """Whether a dot product of bytes is one instruction."""
        return not {"avx512vnni", "avxvnni", "dotprod"}.isdisjoint(self.dot_features)

    @property
    def permutes_pairs(self) -> bool:
        """Whether one instruction gives each lane any element of two vectors."""
        return "avx512bw" in self.dot_features

    def lanes(self, element_bytes: int) -> int:
        return max(1, self.vector_bytes // element_bytes)
