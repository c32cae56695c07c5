"""Objectives, batched solvers and the cached scorer."""
