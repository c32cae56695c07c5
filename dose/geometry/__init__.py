"""Beam frames, candidates, constraints and collisions."""
