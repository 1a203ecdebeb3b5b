"""Nest to Loop: walking levels, evaluating expressions and writing results."""
