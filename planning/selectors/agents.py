"""What the selectors that run the agent share, with or without a network."""

from dataclasses import replace
from typing import Any

import numpy as np

from beamzero.agent.agent import Agent
from beamzero.agent.config import AgentConfig
from beamzero.dose.geometry.beams import BeamSet
from beamzero.game.set_batch import SetBatch
from beamzero.planning.attempt import Attempt

BATCH_SOLVES, MAX_BATCH_SIZE = 32, 6  # the budget for each solve of a turn; the default turn costs about two
WITHOUT_POSTERIOR = {"leaf_count": 0, "exchange_count": 6}  # settings of `configure_agent`


def configure_agent(attempt: Attempt, **settings: Any) -> AgentConfig:
    """Return the agent's configuration for `attempt`, with `settings`: without noise.

    A turn evaluates more sets if the budget is large, which saves tree searches, or if the solver is wide.
    """
    config = AgentConfig(replace(attempt.config.search, gumbel_scale=0.0, dirichlet_fraction=0.0), **settings)
    factor = max(1, attempt.get_batch_size(min(attempt.budget // BATCH_SOLVES, MAX_BATCH_SIZE)) // 2)
    return replace(config, exchange_count=factor * config.exchange_count, leaf_count=factor * config.leaf_count)


def solve_starts(attempt: Attempt, agent: Agent, sets: list[BeamSet], survivor_count: int = 1) -> None:
    """Pass `survivor_count` and as many of `sets` as the budget of `attempt` can pay for to `agent.solve_starts`."""
    starts = np.array([*dict.fromkeys(sets)][: attempt.calls_left])
    batch = SetBatch(np.zeros(len(starts), dtype=int), starts, np.full_like(starts, -1))
    for count in (1, len(starts)):  # so that the trace begins with the first solve
        agent.solve_starts(batch.select_sets(np.arange(count)), survivor_count)
        attempt.record_solves()
