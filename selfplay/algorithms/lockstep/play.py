"""Fictitious self-play on a group of tasks. Each turn is a few batches of solves, of features and of network calls.

The opponents move first, and sample the average strategy. The agent that plans then responds with as many turns, and
sees their solves. It wins by as much as its best set has a lower J.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from beamzero.agent.agent import Agent
from beamzero.agent.config import AgentConfig
from beamzero.agent.gaussian_process.evidence import Evidence
from beamzero.agent.observations import Observer
from beamzero.agent.solves.solve_table import SolveTable
from beamzero.dose.geometry.beams import pad_rows
from beamzero.game.beam_game import BeamGame, count_beams
from beamzero.selfplay.algorithms.batching import Arrays, concatenate_arrays
from beamzero.selfplay.algorithms.lockstep.evaluators import PriceEvaluator, RecordingEvaluator
from beamzero.selfplay.algorithms.lockstep.examples import build_examples, compute_state_values
from beamzero.selfplay.algorithms.lockstep.opponents import Actions, Opponents
from beamzero.selfplay.algorithms.lockstep.supply import TaskGroup
from beamzero.selfplay.config import TrainConfig
from beamzero.selfplay.streams import RandomStream
from beamzero.timing import StageTimer

START_COUNT = 4  # of the pairwise head's best sets, which the agent starts from
# The score head learns only from single exchanges, so training solves more of them than planning does.
configure_training_agent = partial(
    AgentConfig, root_count=2, offered_count=12, exchange_count=10, leaf_count=2, retained_count=1, audit_fraction=0.04
)


@dataclass(frozen=True)
class PlayedGroup:
    """All that the games of a group leave."""

    table: SolveTable
    anatomy: np.ndarray  # [tasks, candidates + 1, ANATOMY_NAMES]
    anatomy_globals: np.ndarray  # [tasks, GLOBAL_FEATURE_NAMES]
    best_entries: np.ndarray  # [tasks]: the agent's final sets, in `table`
    opponent_tasks: np.ndarray  # [opponents]
    opponent_scores: np.ndarray  # [opponents]
    actions: Actions  # of the opponents, in the order played
    examples: Arrays  # of `SelfPlayEpisode`, with each one's `task`, `entry` and `action_entries` in `table`
    evidence: Evidence  # of the agent's Gaussian process at the end


class LockstepGames:
    """The games on `group` under `config`. If `uses_prices`, `network` only extrapolates unfinished solves.

    Creating it solves each task's equispaced set and the agent's starts.
    """

    def __init__(
        self, group: TaskGroup, config: TrainConfig, network: Any, timer: StageTimer, uses_prices: bool
    ) -> None:
        self.rng = rng = RandomStream.GAMES.create_generator(config.seed, group.numbers[0])
        self._config, game = config.game, BeamGame([task.rules for task in group.tasks])
        views = [task.cover for task in group.tasks], [task.neighbours for task in group.tasks]
        observer, tasks = Observer(game, group.solver, *views, timer), np.arange(len(group.tasks))
        self._evaluator = evaluator = (PriceEvaluator if uses_prices else RecordingEvaluator)(observer, network)
        self._table = table = SolveTable(game, group.solver, network.extrapolation_head, timer)
        references = pad_rows([rules.equispaced() for rules in game.rules])
        table.evaluate_sets(tasks, references, np.full_like(references, -1))
        settings = configure_training_agent(config.search, config.game.iterations)
        self.agent = Agent(table, evaluator, None if uses_prices else evaluator.create_process(table), settings, rng)
        starts = evaluator.propose_sets(START_COUNT, rng)
        self.agent.solve_starts(starts._replace(parents=references[starts.tasks]), 1)

        # In a game with an opening, the opponent starts from the finished start that the agent likes least.
        has_opening = rng.random(len(tasks)) < config.game.opening_share
        scores = np.where(table.is_finished, table.scores, -np.inf)
        scores[:, 0] = np.where(table.counts > 1, -np.inf, 0)
        states = np.where(has_opening[:, None], table.sets[tasks, scores.argmax(axis=1)], game.initial_states)
        rows = count_beams(states) > 0
        table.evaluate_sets(tasks[rows], states[rows], np.full_like(states[rows], -1))
        self._built_tasks, players = tasks[~has_opening], tasks.repeat(config.game.games or 1)
        self.opponents = Opponents(table, evaluator, config.game, rng, players, states[players])

    def play_games(self) -> PlayedGroup:
        """Play all turns."""
        table, opponents, evaluator, config = self._table, self.opponents, self._evaluator, self._config
        for turn in range(opponents.turn_counts.max()):
            opponents.play_turn(turn)
        self.agent.build_sets(self._built_tasks, config.verified)
        for turn in range(config.exchanges):
            self.agent.play_turn(
                np.full(len(table.counts), turn / config.exchanges), np.full(len(table.counts), np.inf)
            )
        evidence, values = self.agent.collect_evidence(), compute_state_values(table)
        examples = [
            arrays
            for batch in evaluator.observed
            for arrays in build_examples(table, *batch, self.agent.searched, values, self.rng)
        ]
        best_entries = np.where(table.is_full & table.is_finished, table.scores, np.inf).argmin(axis=1)
        anatomy_globals = evaluator.observed_cover.observation.global_features
        # The pairwise head's loss needs the anatomy of every evaluated beam, and the tree reaches unobserved ones.
        evaluator.observer.observe_anatomy(table.sets.reshape(len(best_entries), -1))
        return PlayedGroup(
            table,
            evaluator.observer.anatomy,
            anatomy_globals,
            best_entries,
            opponents.tasks,
            table.get_scores(opponents.tasks, opponents.states),
            opponents.list_actions(),
            concatenate_arrays(examples),
            evidence,
        )
