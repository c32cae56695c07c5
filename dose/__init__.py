"""Beam frames, candidates, ray tracing, the pencil beam and supplied matrices."""
