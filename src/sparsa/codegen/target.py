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
    cache_bytes: int  # what a core can count on keeping near it, about the size of its L2
    line_bytes: int = 64

    def lanes(self, element_bytes: int) -> int:
        return max(1, self.vector_bytes // element_bytes)
