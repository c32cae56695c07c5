"""The player that planning and training share: the network evaluator, the tree search and the Gaussian process."""
