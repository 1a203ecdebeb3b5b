"""Lowers the steps that change or read a table in place. `cpu.py` and `cuda.py` register them with the backends."""
