"""Leaf sequencing, monitor units, and the dose of a sequence."""
