"""Measures networks on held-out patients during a run, and decides which becomes best.pt."""
