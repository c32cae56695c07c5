"""Grids, structures and operations on masks."""
