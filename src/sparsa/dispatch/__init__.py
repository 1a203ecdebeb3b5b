"""Finds or compiles the program for a call, and runs it: on the CPU, on a GPU, or inside PyTorch's autograd."""
