"""Batched solvers of the fluence problem."""
