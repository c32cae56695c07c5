"""Beam selection as a game: states, legal actions, transitions and the payoff. It knows no network and no solver."""
