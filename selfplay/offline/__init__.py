"""Learning from a game log, with no new solves."""
