"""Patterns and value arrays: checking, sorting, packing and converting them."""
