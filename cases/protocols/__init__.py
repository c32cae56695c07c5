"""Protocols: their files, their goals, and how a case's structures are matched to them."""
