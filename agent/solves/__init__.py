"""The solves of a batch of tasks: the solvers, the table of scores, and the halving that spends iterations."""
