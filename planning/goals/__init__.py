"""Dose metrics against the goals, and the tuning of weights and fluence that meets them."""
