"""Where workers run: inline or on Ray."""
