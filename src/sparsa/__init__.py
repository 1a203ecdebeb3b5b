"""Sparsa, a sparse tensor compiler for deep learning."""
