"""Training algorithms: what is played, what is sampled from it, and what is minimised."""
