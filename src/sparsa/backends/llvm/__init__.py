"""Loop to LLVM to machine code, and what differs between targets."""
