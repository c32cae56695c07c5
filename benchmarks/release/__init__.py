"""`beamzero bench suite=release`: speed against release 0.3.0, SciPy, one thread and the hardware limits."""
