"""Volumetric modulated arcs: their leaves, monitor units and dose, and the optimiser of these."""
