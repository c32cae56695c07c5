"""Studies over many plans: sweeps, trade-offs and class solutions."""
