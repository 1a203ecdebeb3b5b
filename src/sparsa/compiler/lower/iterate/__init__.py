"""Loops over storage levels: cursors, counted loops and co-iteration."""
