"""The selectors that use a checkpoint's network. Each takes an `Attempt` and returns a full beam set."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from beamzero.agent.agent import Agent
from beamzero.agent.config import AgentConfig
from beamzero.agent.hierarchical import build_level_evaluators
from beamzero.agent.network_evaluator import NetworkEvaluator, load_evaluator
from beamzero.agent.search_state import MethodNotApplicableError
from beamzero.agent.solves.solvers import SINGLE_TASK
from beamzero.dose.geometry.beams import BeamSet, unpad_sets
from beamzero.planning.attempt import Attempt
from beamzero.planning.selectors.agents import WITHOUT_POSTERIOR, configure_agent, solve_starts
from beamzero.planning.selectors.classical import select_standard_set

START_SOLVES, MAX_START_COUNT = 2, 16  # the budget for each of the pairwise head's sets that a search starts from
SURVIVOR_SOLVES, MAX_SURVIVOR_COUNT = 16, 4  # likewise for each of those whose solve finishes, besides the first


def create_evaluator(attempt: Attempt) -> NetworkEvaluator:
    """Return the evaluator of the checkpoint of `attempt`."""
    if attempt.checkpoint is None:
        raise MethodNotApplicableError("needs a checkpoint")
    return load_evaluator(attempt.checkpoint, attempt)


def run_policy(attempt: Attempt) -> BeamSet:
    """Return the network's choice for `attempt`, without a solve."""
    return create_evaluator(attempt).select_policy_set(attempt.rng)


def reset_network(attempt: Attempt) -> None:
    """Give `attempt` a network of its checkpoint's size, with random weights from its seed."""
    assert attempt.checkpoint
    network = attempt.checkpoint.create_network(attempt.checkpoint.network.config, attempt.config.seed)
    attempt.checkpoint = replace(attempt.checkpoint, network=network)


def run_untrained_policy(attempt: Attempt) -> BeamSet:
    """Return `run_policy`'s choice with random weights in the network of `attempt`."""
    reset_network(attempt)
    return run_policy(attempt)


def run_dual_policy(attempt: Attempt) -> BeamSet:
    """Solve the policy's set, and then the likeliest exchange of the best set: one solve per beam of `attempt`."""
    evaluator = create_evaluator(attempt)
    config = replace(configure_agent(attempt), iterations=0, root_count=1, offered_count=1, exchange_count=1)
    agent = Agent(attempt.create_table(), evaluator, None, config, attempt.rng)
    solve_starts(attempt, agent, [evaluator.select_policy_set(attempt.rng)])
    for _ in range(min(attempt.calls_left, attempt.rules.beams - 1)):
        agent.play_turn(np.ones(1), np.ones(1))
    attempt.record_solves()
    return attempt.best()


def run_search(attempt: Attempt) -> BeamSet:
    """Spend the budget of `attempt` on the agent."""
    return attempt.spend_budget(start_agent(attempt, create_evaluator(attempt), configure_agent(attempt)))


def run_mcts(attempt: Attempt) -> BeamSet:
    """Spend the budget of `attempt` on the agent without the posterior."""
    config = configure_agent(attempt, **WITHOUT_POSTERIOR)
    return attempt.spend_budget(start_agent(attempt, create_evaluator(attempt), config))


def run_hierarchical(attempt: Attempt) -> BeamSet:
    """Spend the budget of `attempt` as `mcts` does, from clusters of the network's embedding down to single beams."""
    evaluator = create_evaluator(attempt)
    config = configure_agent(attempt, **WITHOUT_POSTERIOR)
    agent = start_agent(attempt, evaluator, config)
    levels = build_level_evaluators(evaluator, evaluator.task_predictions.embedding[0, :-1].cpu().numpy(), attempt.rng)
    for index, level in enumerate(levels):
        reserve = attempt.calls_left - attempt.calls_left // (len(levels) - index)
        attempt.spend_budget(Agent(agent.table, level, None, config, attempt.rng), reserve)
    return attempt.spend_budget(agent)


def start_agent(
    attempt: Attempt, evaluator: NetworkEvaluator, config: AgentConfig, max_start_count: int = MAX_START_COUNT
) -> Agent:
    """Return the agent of `evaluator` and `config`, which has solved its starts on `attempt`.

    Those are up to `max_start_count` minima of the pairwise head, and the class solution or else equispaced beams.
    """
    table, budget = attempt.create_table(evaluator.extrapolation_head), attempt.calls_left
    agent = Agent(table, evaluator, evaluator.create_process(table) if config.leaf_count else None, config, attempt.rng)
    proposals = evaluator.propose_sets(int(np.clip(budget // START_SOLVES, 1, max_start_count)), attempt.rng)
    survivor_count = int(np.clip(budget // SURVIVOR_SOLVES, 1, MAX_SURVIVOR_COUNT))
    solve_starts(attempt, agent, [*unpad_sets(proposals.sets), select_standard_set(attempt)], survivor_count)
    return agent


def compute_initial_policy(attempt: Attempt) -> np.ndarray:
    """Return the probability [candidates] of each first free beam. Unobserved beams take the nearest one's logit."""
    game = (evaluator := create_evaluator(attempt)).game
    predictions = evaluator.predict_actions(SINGLE_TASK, game.initial_states)
    is_observed = np.isfinite(logits := predictions.policy[0, 0].astype(float))
    nearest = attempt.rules.separation_deg[:, predictions.candidates[0, is_observed]].argmin(axis=1)
    legal = game.get_legal_actions(SINGLE_TASK, game.initial_states)[0, 0]
    return np.asarray(softmax(np.where(legal, logits[is_observed][nearest], -np.inf)))
