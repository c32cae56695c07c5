"""Self-play and imitation for the ring network."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss

from beamzero.dose.geometry.beams import BeamRules, to_beam_set, unpad_sets
from beamzero.game.beam_game import compute_payoff
from beamzero.legacy.checkpoint import RingCheckpoint
from beamzero.legacy.ring_features import NODE_COUNT, encode_anatomy
from beamzero.legacy.ring_game import RingGame
from beamzero.legacy.ring_network import SCORE_UNIT, RingNetwork, RingOutput, interpolate_ring
from beamzero.networks.storage import store_as
from beamzero.planning.task import Task
from beamzero.selfplay.algorithms.interface import Algorithm, RolloutResult
from beamzero.selfplay.algorithms.lockstep.evaluators import LOGITS_PER_PRICE_SD
from beamzero.selfplay.config import MAX_TRAINED_BEAMS
from beamzero.selfplay.episode import Episode
from beamzero.selfplay.records.games import LoggedGame, Move, get_direction
from beamzero.selfplay.replay import ReplayBuffer
from beamzero.selfplay.solvers import EpisodeSolver
from beamzero.selfplay.streams import RandomStream

GAME_COUNT = 12  # in an episode, by default
RESPONSE_STATE_COUNT, AVERAGE_STATE_COUNT, SCORE_STATE_COUNT = 8, 2, 8  # drawn from each episode of a batch
LOSS_WEIGHTS = {"policy": 0.25, "average_policy": 0.1, "value": 0.25, "score": 4.0}
OFFSET_WEIGHT = 0.1  # an error common to a patient's sets changes no choice between them


@dataclass(frozen=True)
class RingEpisode(Episode):
    """Angles are in the patient's frame."""

    features: np.ndarray = store_as("features")  # [nodes, FEATURE_COUNT]
    responses_deg: np.ndarray = store_as("lines_deg")  # [games, beams] the best responses in the order played
    policies: np.ndarray = store_as("policies")  # [games, free beams, nodes] the search's improved policy
    solved_deg: np.ndarray = store_as("solved_deg")  # [sets, beams]


@dataclass(frozen=True)
class RingExamples:
    """States by episode, with their targets: first states of games, then solved sets less one beam."""

    features: np.ndarray  # [episodes, nodes, FEATURE_COUNT]
    beams: np.ndarray  # [episodes]
    chosen_deg: np.ndarray  # [episodes, states, MAX_TRAINED_BEAMS], padded with NaN
    policy: np.ndarray  # [episodes, moves, nodes], for the states of games
    last_deg: np.ndarray  # [episodes, sets]: the beam that completes each of the remaining states
    score: np.ndarray  # [episodes, states]


# Examples from the window, for the policy and the value; from the reservoir, for the others; the first ones' mean age.
RingBatch = tuple[RingExamples, RingExamples, float]


class RingSelfPlay(Algorithm):
    """The tree search runs on the network's estimates, and only its last move solves."""

    checkpoint_type, episode_type, validated_by = RingCheckpoint, RingEpisode, "policy"

    def collect(self, network: RingNetwork, task: Task, solver: EpisodeSolver, number: int) -> RolloutResult:
        with solver.timer.measure_stage("setup"):
            features = encode_anatomy(task.setup).astype(np.float16)
        rng = RandomStream.GAMES.create_generator(self.config.seed, number)
        game = RingGame(task.rules, network, features)
        states, policies, logged, metrics = self._play_games(game, solver, self.config.game.games or GAME_COUNT, rng)
        angles_deg = task.setup.candidates.patient_deg.astype(np.float32)
        # Each candidate's probability is split between the two nodes beside it.
        offsets = angles_deg[:, None] * NODE_COUNT / 360 - np.arange(NODE_COUNT)
        distances = np.abs((offsets + NODE_COUNT / 2) % NODE_COUNT - NODE_COUNT / 2)
        episode = RingEpisode(
            number=np.array(number),
            outcomes=solver.score_sets(unpad_sets(states)).astype(np.float32),
            scores=np.array(list(solver.scores.values()), dtype=np.float32),
            features=features,
            responses_deg=angles_deg[states],
            policies=(policies @ np.maximum(1 - distances, 0)).astype(np.float16),
            solved_deg=angles_deg[np.array(list(solver.scores))],
        )
        return RolloutResult(episode, logged, metrics)

    def _play_games(self, game: RingGame, solver: EpisodeSolver, count: int, rng: np.random.Generator) -> tuple:
        """Play `count` games. Return the two results of `game.search_games`, the logged games and the metrics."""
        head, solve_count = "average" if self.config.game.opponent == "average" else "policy", self.config.game.verified
        config = replace(self.config.search, simulations=solve_count, considered=solve_count)
        with solver.timer.measure_stage("network"):
            opponents = game.sample_games(head, np.ones(count), rng)
            opponent_scores = solver.score_sets(unpad_sets(opponents))
            states, policies = game.search_games(opponent_scores, config, solver.score_sets, rng)
        payoffs = compute_payoff(solver.score_sets(unpad_sets(states)), opponent_scores)
        logged = _log_games("opponent", game.rules, opponents) + _log_games("search", game.rules, states)
        return states, policies, logged, {"game/best_response_payoff": float(payoffs.mean())}

    def sample(self, replay: ReplayBuffer, rng: np.random.Generator) -> RingBatch:
        size = self.config.learner.batch_size
        latest, age = replay.sample_window((size + 1) // 2, rng)
        recent = _sample_examples(latest, RESPONSE_STATE_COUNT, 0, rng)
        reservoir = _sample_examples(replay.sample_reservoir(size, rng), AVERAGE_STATE_COUNT, SCORE_STATE_COUNT, rng)
        return recent, reservoir, age

    def losses(self, network: RingNetwork, batch: RingBatch) -> tuple[Tensor, dict[str, float]]:
        (recent, recent_targets), (past, past_targets) = (_run_network(network, examples) for examples in batch[:2])
        moves, last_deg = past_targets["policy"].shape[1], past_targets["last_deg"]
        completed = interpolate_ring(past.score[:, moves:].flatten(0, 1), last_deg.view(-1, 1)).view_as(last_deg)
        logits, average = recent.policy.flatten(0, 1), past.average[:, :moves].flatten(0, 1)
        losses = {
            "policy": cross_entropy(logits, recent_targets["policy"].flatten(0, 1)),
            "average_policy": cross_entropy(average, past_targets["policy"].flatten(0, 1)),
            "value": _compute_score_loss(recent.value - recent_targets["score"]),
            "score": _compute_score_loss(completed - past_targets["score"][:, moves:]),
        }
        metrics = {f"loss/{name}": loss.item() for name, loss in losses.items()} | {"replay/age_episodes": batch[2]}
        metrics["policy/entropy"] = cross_entropy(logits, logits.softmax(dim=1)).item()
        return torch.stack([weight * losses[name] for name, weight in LOSS_WEIGHTS.items()]).sum(), metrics


class RingImitation(RingSelfPlay):
    """Samples each beam from column generation's prices, whose softmax is the policy's target."""

    def _play_games(self, game: RingGame, solver: EpisodeSolver, count: int, rng: np.random.Generator) -> tuple:
        rules, states, fixed_count = game.rules, game.create_initial_states(count), len(game.rules.fixed)
        policies = np.zeros((count, rules.beams - fixed_count, len(rules.candidates)))
        for row, move in np.ndindex(policies.shape[:2]):
            legal = rules.next_beams(beams := to_beam_set(states[row, : fixed_count + move]))
            with solver.timer.measure_stage("fmo"):
                prices = solver.scorer.compute_prices(beams, legal, scaled=False).astype(float)
            policies[row, move, legal] = softmax(LOGITS_PER_PRICE_SD * prices / (prices.std() + 1e-30))
            states[row, fixed_count + move] = rng.choice(legal, p=policies[row, move, legal])
        return states, policies, _log_games("prices", rules, states), {}


def _log_games(player: str, rules: BeamRules, states: np.ndarray) -> list[LoggedGame]:
    return [LoggedGame(player, [Move.from_search(get_direction(rules.candidates, b)) for b in s]) for s in states]


def _run_network(network: RingNetwork, examples: RingExamples) -> tuple[RingOutput, dict[str, Tensor]]:
    """Return the outputs [episodes, states, ...] of `network` on `examples`, and the examples' fields as tensors."""
    tensors = {name: torch.tensor(array, device=network.device) for name, array in vars(examples).items()}
    states, widest = examples.chosen_deg.shape[1], int(examples.beams.max())
    embedded = network.embed_anatomy(tensors["features"]).repeat_interleave(states, dim=0)
    selected_deg = tensors["chosen_deg"].flatten(0, 1)[:, :widest]
    output = network(embedded, selected_deg, tensors["beams"].repeat_interleave(states))
    return RingOutput(**{name: head.unflatten(0, (-1, states)) for name, head in vars(output).items()}), tensors


def _compute_score_loss(error: Tensor) -> Tensor:
    """Return the loss of `error` [episodes, states], mostly on its variation within an episode."""
    offset = error.mean(dim=1, keepdim=True)
    within, common = (smooth_l1_loss(e / SCORE_UNIT, torch.zeros_like(e), beta=0.2) for e in (error - offset, offset))
    return within + OFFSET_WEIGHT * common


def _sample_examples(episodes: list[Any], moves: int, sets: int, rng: np.random.Generator) -> RingExamples:
    """Sample `moves` states of games and `sets` solved sets from each of `episodes`, mirrored half the time."""
    count, reverse = len(episodes), -np.arange(NODE_COUNT)
    selected_deg = np.full((count, moves + sets, MAX_TRAINED_BEAMS), np.nan, dtype=np.float32)
    features = np.stack([episode.features for episode in episodes]).astype(np.float32)
    policy, last = np.empty((count, moves, NODE_COUNT), dtype=np.float32), np.empty((count, sets), dtype=np.float32)
    score = np.empty((count, moves + sets), dtype=np.float32)
    for row, episode in enumerate(episodes):
        (games, free, _), beams = episode.policies.shape, episode.responses_deg.shape[1]
        game, move = rng.integers(games, size=moves), rng.integers(free, size=moves)
        played = np.arange(beams) < (beams - free + move)[:, None]
        selected_deg[row, :moves, :beams] = np.where(played, episode.responses_deg[game], np.nan)
        solved, dropped = rng.integers(len(episode.scores), size=sets), rng.integers(beams, size=sets)
        is_dropped = np.arange(beams) == dropped[:, None]
        selected_deg[row, moves:, :beams] = np.where(is_dropped, np.nan, episode.solved_deg[solved])
        policy[row], last[row] = episode.policies[game, move], episode.solved_deg[solved, dropped]
        score[row] = np.concatenate([episode.outcomes[game], episode.scores[solved]])
        if rng.random() < 0.5:
            features[row], policy[row] = features[row, reverse], policy[row][:, reverse]
            selected_deg[row], last[row] = -selected_deg[row], -last[row]
    beams = np.array([episode.responses_deg.shape[1] for episode in episodes], dtype=np.float32)
    return RingExamples(features, beams, selected_deg, policy, last, score)
