"""Adaptation of a protocol to one case's site, prescription, fractionation and organs."""
