"""The agent without a network, as baselines."""

from dataclasses import replace

import numpy as np

from beamzero.agent.agent import Agent
from beamzero.agent.evaluator import ActionEvaluator
from beamzero.agent.gaussian_process.process import GaussianProcess
from beamzero.agent.solves.solvers import SINGLE_TASK
from beamzero.dose.geometry.beams import BeamSet
from beamzero.networks.process_head import encode_baseline_parameters
from beamzero.planning.attempt import Attempt
from beamzero.planning.selectors.agents import WITHOUT_POSTERIOR, configure_agent, solve_starts
from beamzero.planning.selectors.classical import select_start_sets

# Without a network's predictions, the posterior gains more from short turns and from accurate scores.
BAYESIAN_SETTINGS = {"exploration_weight": 2.0, "leaf_count": 2, "iterations": 12}
BUILD_FRACTION = 0.2  # of the budget, which `run_uniform_mcts` spends on adding beams


def run_bayesian(attempt: Attempt) -> BeamSet:
    """Spend the budget of `attempt` on the posterior alone."""
    return attempt.spend_budget(start_bayesian_agent(attempt))


def start_bayesian_agent(attempt: Attempt) -> Agent:
    """Return the agent with the baseline's Gaussian process, which has solved `select_start_sets` of `attempt`."""
    starts, table, is_coplanar = select_start_sets(attempt), attempt.create_table(), attempt.rules.candidates.coplanar
    process = GaussianProcess(table, encode_baseline_parameters()[None, int(is_coplanar)])
    config = configure_agent(attempt, **BAYESIAN_SETTINGS)
    agent = Agent(table, None, process, config, np.random.default_rng(0))  # without noise, no draw has an effect
    solve_starts(attempt, agent, starts, len(starts))
    return agent


def run_uniform_mcts(attempt: Attempt) -> BeamSet:
    """Spend the budget of `attempt` on the agent without the posterior, and with uniform priors."""
    table, rules = attempt.create_table(), attempt.rules
    config = configure_agent(attempt, **WITHOUT_POSTERIOR)
    config = replace(config, tree=replace(config.tree, gumbel_scale=1.0))
    agent = Agent(table, ActionEvaluator(table.game), None, config, attempt.rng)
    solve_starts(attempt, agent, [rules.random(attempt.rng)])
    if attempt.calls_left > rules.beams:
        agent.build_sets(SINGLE_TASK, max(1, int(BUILD_FRACTION * attempt.calls_left / rules.beams)))
    return attempt.spend_budget(agent)
