"""Graphs as text: edge lists as programs and spreadsheets save them, and adjacency lists."""
