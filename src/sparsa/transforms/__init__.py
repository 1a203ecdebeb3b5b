"""Functions of functions: `jit`, `grad` and `scan`."""
