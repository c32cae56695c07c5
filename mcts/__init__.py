"""Batched tree search for deterministic single-agent games: Gumbel and PUCT. Start at `simulate.run_search`."""
