"""The suites of `beamzero bench`, and the scripts that compute the figures in the docs."""
