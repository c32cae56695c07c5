"""A patient: grid, density, structures and protocol; readers; the synthetic cohort."""
