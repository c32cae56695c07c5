"""The ring network's game. A state is the beams in the order added, padded with -1, and only full sets are solved."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from beamzero.dose.geometry.beams import BeamRules, BeamSet, unpad_sets
from beamzero.game.beam_game import compute_payoff, replace_beams
from beamzero.legacy.ring_network import RingNetwork, interpolate_ring, mirror_ring
from beamzero.mcts.config import TreeConfig
from beamzero.mcts.interface import EvaluatorOutput
from beamzero.mcts.simulate import run_search

SIMULATION_COUNT, CONSIDERED_COUNT = 24, 8  # these cost no solves, so they exceed the settings `search.*`
ScoreFunction = Callable[[Sequence[BeamSet]], np.ndarray]  # solves sets, and returns their log J plus a constant


class RingGame:
    """Plays under `rules` with `network`, on the anatomy `features` [nodes, FEATURE_COUNT].

    With `mirror`, each prediction is the mean over the patient and their mirror image.
    """

    @torch.inference_mode()
    def __init__(self, rules: BeamRules, network: RingNetwork, features: np.ndarray, mirror: bool = False) -> None:
        self.rules, self._network = rules, network
        angles_deg = torch.tensor([*rules.candidates.patient_deg, np.nan], dtype=torch.float32, device=network.device)
        anatomy = torch.tensor(features, dtype=torch.float32, device=network.device)[None]
        sides = [(anatomy, angles_deg), (mirror_ring(anatomy), -angles_deg)][: 1 + mirror]
        self._sides = [(network.embed_anatomy(side), side_deg) for side, side_deg in sides]

    @torch.inference_mode()
    def predict_heads(self, states: np.ndarray) -> dict[str, np.ndarray]:
        """Return the fields of `RingOutput` for the partial sets `states` [states, beams], at the candidates."""
        sides = []
        for embedded, angles_deg in self._sides:
            selected_deg = angles_deg[torch.from_numpy(np.sort(states))]  # index -1 selects NaN
            output = self._network(embedded, selected_deg, angles_deg.new_full((len(states),), self.rules.beams))
            rings = {name: interpolate_ring(x, angles_deg[:-1]) for name, x in vars(output).items() if name != "value"}
            sides.append(rings | {"value": output.value})
        return {name: torch.stack([side[name] for side in sides]).mean(dim=0).cpu().numpy() for name in sides[0]}

    def create_initial_states(self, count: int) -> np.ndarray:
        """Return `count` states [count, beams] that hold the fixed beams."""
        return np.tile([*self.rules.fixed, *[-1] * (self.rules.beams - len(self.rules.fixed))], (count, 1))

    def step(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return `states` [states, beams] with the candidates `actions` [states] appended."""
        return replace_beams(states, (states >= 0).sum(axis=1), actions)

    def sample_games(self, head: str, noise_scales: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return sets [games, beams] from the logits `head`: sampled where `noise_scales` is 1, and greedy where 0."""
        states = self.create_initial_states(len(noise_scales))
        for _ in range(len(self.rules.fixed), self.rules.beams):
            logits = self.predict_heads(states)[head]
            logits = logits + noise_scales[:, None] * rng.gumbel(size=logits.shape)
            states = self.step(states, np.where(self.rules.get_legal_mask(states), logits, -np.inf).argmax(axis=1))
        return states

    def search_games(
        self, opponent_scores: np.ndarray, config: TreeConfig, score_sets: ScoreFunction, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Play against `opponent_scores` [games] by tree search on the network's estimates.

        Only the last move uses the size of `config`, and solves its leaves with `score_sets`. Returns the final
        states [games, beams] and the improved policies [games, free beams, candidates].
        """
        rules, states, policies = self.rules, self.create_initial_states(len(opponent_scores)), []

        def evaluate_states(nodes: np.ndarray, games: np.ndarray) -> EvaluatorOutput:
            is_terminal = nodes[:, -1] >= 0
            heads = self.predict_heads(np.where(np.arange(rules.beams) < last, nodes, -1))
            scores = np.where(is_terminal, heads["score"][np.arange(len(nodes)), nodes[:, -1]], heads["value"])
            if index == last:
                scores[is_terminal] = score_sets(unpad_sets(nodes[is_terminal]))
            logits = np.where(rules.get_legal_mask(nodes), heads["policy"], -np.inf)
            return EvaluatorOutput(logits, compute_payoff(scores, opponent_scores[games]), is_terminal)

        last, unsolved = rules.beams - 1, replace(config, simulations=SIMULATION_COUNT, considered=CONSIDERED_COUNT)
        for index in range(len(rules.fixed), rules.beams):
            result = run_search(self, evaluate_states, states, config if index == last else unsolved, rng)
            states = self.step(states, result.actions)
            policies.append(result.policy)
        return states, np.stack(policies, axis=1)
