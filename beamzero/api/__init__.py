"""The functions behind the public names of `beamzero`, which the commands call too."""
