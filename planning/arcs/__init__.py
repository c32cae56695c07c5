"""Plans volumetric modulated arcs: chooses their geometry, and optimises them to the goals."""
