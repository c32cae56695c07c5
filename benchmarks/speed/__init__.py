"""The suites of `beamzero bench`."""
