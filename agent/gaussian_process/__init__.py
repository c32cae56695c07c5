"""A Gaussian process over beam sets: its kernel, priors and posterior, and Bayesian optimisation with it."""
