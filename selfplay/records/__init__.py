"""The files in a run's directory: state, checkpoints, TensorBoard events and the game log."""
