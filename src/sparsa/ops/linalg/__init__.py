"""Linear solvers, as traced array code."""
