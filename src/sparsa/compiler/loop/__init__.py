"""Loop: the IR of typed scalars, vectors, loads, stores and control flow, with its builder and passes."""
