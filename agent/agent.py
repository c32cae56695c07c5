"""The agent, which plans and which self-play trains. It plays a batch of tasks in lockstep, and planning has one.

Its state is every solve so far. A turn starts from the **roots**: the best finished sets that lie apart, each near a
local minimum of its own. The policy offers exchanges of the roots, and a tree search on the Gaussian process's
posterior offers sets several exchanges away. Sequential halving then spends solver iterations on those sets.
"""

import numpy as np
import torch

from beamzero.agent.config import AgentConfig
from beamzero.agent.descent import ExchangeModel
from beamzero.agent.evaluator import ActionEvaluator
from beamzero.agent.gaussian_process.evidence import Evidence, ObservationKind
from beamzero.agent.gaussian_process.process import GaussianProcess
from beamzero.agent.offer import PolicyOffer
from beamzero.agent.solves.halving import run_halving
from beamzero.agent.solves.solve_table import ABSENT, SolveTable
from beamzero.agent.tree_search import PosteriorSearch
from beamzero.dose.geometry.beams import hash_sets
from beamzero.game.set_batch import SetBatch, rank_in_groups, select_diverse_rows

MIN_PROSPECT_WEIGHT = 1e-3  # so that equally visited roots are served in the order of their scores


class Agent:
    """Adds solves to `table`, guided by the priors and values of `evaluator` and by the posterior of `process`.

    Either may be None. `rng` draws the noise that `config` asks for.
    """

    def __init__(
        self,
        table: SolveTable,
        evaluator: ActionEvaluator | None,
        process: GaussianProcess | None,
        config: AgentConfig,
        rng: np.random.Generator,
    ) -> None:
        self.table, self._evaluator, self._process, self._config, self._rng = table, evaluator, process, config, rng
        self._game, no_sets = table.game, table.game.initial_states[:0]
        self._retained = SetBatch(np.zeros(0, dtype=int), no_sets, no_sets)
        self._exhausted = self.searched = np.zeros(0, np.uint64)  # keys of roots without a new action, and of all roots

    def solve_starts(self, starts: SetBatch, survivor_count: int) -> None:
        """Solve the first of each task's `starts`, and the best `survivor_count` of the others by halving."""
        is_first = rank_in_groups(starts.tasks) == 0
        self.table.evaluate_sets(*(first := starts.select_sets(is_first)))
        others = starts._replace(parents=first.sets[starts.tasks]).select_sets(~is_first)
        self._run_halving(others, np.inf, survivor_count)

    def build_sets(self, tasks: np.ndarray, count: int) -> None:
        """Complete the initial states of `tasks`, and evaluate `count` of the policy's actions for each added beam."""
        table, states = self.table, SetBatch(tasks, *[self._game.initial_states[tasks]] * 2)
        while offer := self._sample_offer(states.select_sets(~self._game.is_full(states.tasks, states.sets)), count):
            self.searched = np.union1d(self.searched, hash_sets(offer.states.tasks, offer.states.sets))
            self._run_halving(children := offer.actions.children, np.inf)
            entries = children.tasks, table.find_entries(children.tasks, children.sets)
            scores = np.where(table.is_finished[entries], table.scores[entries], np.inf)
            states = children.select_sets(rank_in_groups(children.tasks, scores) == 0)

    @torch.inference_mode()
    def play_turn(self, progress: np.ndarray, max_counts: np.ndarray) -> bool:
        """Evaluate up to `max_counts` [tasks] sets at `progress` [tasks]. Return False if no action is left."""
        roots, parts = self._select_roots(), [self._list_unfinished_leaders()]
        if not len(roots.tasks) + len(parts[0].tasks):
            return False
        offer = self._sample_offer(roots, self._config.offered_count)
        if self._process and len(roots.tasks):
            parts.append(self._search_posterior(self._process, roots, offer, progress))
        if offer:
            parts.append(self._select_exchanges(offer, progress))
        batch = SetBatch.concatenate_batches(*parts)
        batch, keys = batch.select_sets(batch.find_distinct_rows()), hash_sets(roots.tasks, roots.sets)
        self.searched = np.union1d(self.searched, keys)
        self._exhausted = np.union1d(self._exhausted, keys[~np.isin(roots.tasks, batch.tasks)])
        batch = batch.select_sets(rank_in_groups(batch.tasks) < max_counts[batch.tasks])
        self._run_halving(batch, self.table.get_scores(batch.tasks, batch.parents))
        return True

    @torch.inference_mode()
    def collect_evidence(self) -> Evidence:
        """Return what the posterior of a further turn would observe, which is nothing without a process."""
        roots = self._select_roots()
        if not self._process:
            return Evidence.from_values(ObservationKind.SCORE, *roots.select_sets(roots.tasks < 0), np.zeros(0))
        offer = self._sample_offer(roots, self._config.offered_count)
        return self._process.select_evidence(roots, *self._list_predictions(offer))

    def _select_roots(self) -> SetBatch:
        """Return the roots, by task and ascending score. Each is its own parent."""
        table, count, apart_deg = self.table, self._config.root_count, self._config.root_separation_deg
        tasks, entries = np.nonzero(self._mask_open_entries() & table.is_finished)
        sets, scores = table.sets[tasks, entries], table.scores[tasks, entries]
        rows = select_diverse_rows(self._game.directions, tasks, sets, scores, count, apart_deg)
        return SetBatch(tasks, sets, sets).select_sets(rows)

    def _list_unfinished_leaders(self) -> SetBatch:
        """Return each task's best set that may have a new action, if its solve was abandoned."""
        table, (tasks, entries) = self.table, np.nonzero(self._mask_open_entries())
        rows = (rank_in_groups(tasks, table.scores[tasks, entries]) == 0) & ~table.is_finished[tasks, entries]
        tasks, entries = tasks[rows], entries[rows]
        return SetBatch(tasks, table.sets[tasks, entries], table.sets[tasks, table.parents[tasks, entries]])

    def _mask_open_entries(self) -> np.ndarray:
        """Return the mask [tasks, entries] of the table's full sets that are not known to lack a new action."""
        return np.asarray(self.table.is_full & ~np.isin(self.table.keys, self._exhausted))

    def _sample_offer(self, states: SetBatch, count: int) -> PolicyOffer | None:
        """Return `count` of the policy's actions in each of `states`, or None without an evaluator or a state."""
        if not (self._evaluator and len(states.tasks)):
            return None
        noise_scale = self._config.tree.gumbel_scale
        return PolicyOffer.from_evaluator(self._evaluator, self.table, states, count, noise_scale, self._rng)

    def _list_predictions(self, offer: PolicyOffer | None) -> list[Evidence]:
        has_scores = self._evaluator and self._evaluator.predicts_scores
        return [offer.build_evidence(self.table)] if offer and has_scores else []

    def _select_exchanges(self, offer: PolicyOffer, progress: np.ndarray) -> SetBatch:
        """Return `exchange_count` of each task's exchanges in `offer`, shared among its roots by priority."""
        config, roots, owners = self._config, offer.states, offer.actions.states
        weights = np.minimum(1, progress / config.multi_start_progress)[roots.tasks] ** 2 + MIN_PROSPECT_WEIGHT
        prospects = self.table.get_scores(roots.tasks, roots.sets) + config.value_weight * offer.predictions.value
        visit_counts = offer.is_evaluated.sum(axis=(1, 2))[owners] + rank_in_groups(owners)
        priorities = (weights * prospects)[owners] + config.revisit_cost * visit_counts
        ranked = offer.actions.children.select_sets(priorities.argsort(kind="stable"))
        return ranked.select_sets(rank_in_groups(ranked.tasks) < config.exchange_count)

    def _search_posterior(
        self, process: GaussianProcess, roots: SetBatch, offer: PolicyOffer | None, progress: np.ndarray
    ) -> SetBatch:
        """Return the `leaf_count` nodes with the lowest bounds in the trees from `roots` and the retained nodes."""
        config, posterior = self._config, process.compute_posterior(roots, *self._list_predictions(offer))
        model = ExchangeModel(self._game, posterior.score_exchanges, process.device)
        exploration_weights = config.exploration_weight * np.clip(2 - 2 * progress, 0, 1)
        search = PosteriorSearch(self.table, posterior, model, exploration_weights)
        tree_roots = SetBatch.concatenate_batches(roots, self._retained)
        nodes = search.search_trees(tree_roots, offer.actions if offer else None, config.tree, self._rng)
        nodes = search.select_nodes(nodes, config.leaf_count + config.retained_count, config.leaf_separation_deg)
        is_leaf = rank_in_groups(nodes.tasks) < config.leaf_count
        self._retained = nodes.select_sets(~is_leaf)
        return nodes.select_sets(is_leaf)

    def _run_halving(self, batch: SetBatch, limits: np.ndarray | float, min_survivor_count: int = 1) -> None:
        """Call `run_halving` on `batch`. A set that was abandoned before, or is audited, is solved to the end."""
        is_forced = self.table.find_entries(batch.tasks, batch.sets) != ABSENT
        if fraction := self._config.audit_fraction:
            is_forced |= self._rng.random(len(is_forced)) < fraction
        limits = np.broadcast_to(limits, len(is_forced))
        run_halving(self.table, batch, limits, self._config.iterations, is_forced, min_survivor_count)
