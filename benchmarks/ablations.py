"""Forms of the agent that lack one part, for `agent_gaps`. Without the posterior, it is the method `mcts`."""

from dataclasses import replace

from beamzero.dose.geometry.beams import BeamSet
from beamzero.planning.attempt import Attempt, Selector
from beamzero.planning.selectors.agents import configure_agent
from beamzero.planning.selectors.learned import create_evaluator, reset_network, run_search, start_agent


def run_without_tree(attempt: Attempt) -> BeamSet:
    """Run `search` on `attempt` with trees that end at their roots' children, and no further roots."""
    config = configure_agent(attempt, retained_count=0)
    config = replace(config, tree=replace(config.tree, simulations=config.tree.considered))
    return attempt.spend_budget(start_agent(attempt, create_evaluator(attempt), config))


def run_without_extrapolation(attempt: Attempt) -> BeamSet:
    """Run `search` on `attempt` with every solve finished, and so with fewer sets in a turn."""
    config = configure_agent(attempt, iterations=0, exchange_count=1, leaf_count=2)
    return attempt.spend_budget(start_agent(attempt, create_evaluator(attempt), config, max_start_count=4))


def run_without_self_play(attempt: Attempt) -> BeamSet:
    """Run `search` on `attempt` with random weights in its network."""
    reset_network(attempt)
    return run_search(attempt)


SELECTORS: dict[str, Selector] = {
    "no_tree": run_without_tree,
    "no_extrapolation": run_without_extrapolation,
    "no_self_play": run_without_self_play,
}
