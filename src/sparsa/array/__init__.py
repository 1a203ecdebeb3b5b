"""The tensor that users hold, its constructors, and exchange with NumPy, SciPy and PyTorch."""
