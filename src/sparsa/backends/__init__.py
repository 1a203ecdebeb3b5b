"""What differs between processors: `cpu/` and `cuda/`, with `llvm/` under both."""
