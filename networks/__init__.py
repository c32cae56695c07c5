"""Input features, the policy-value network with its heads, and checkpoints."""
