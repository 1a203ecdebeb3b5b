"""Graph: the IR of whole programs, and the passes that cut it into kernels."""
