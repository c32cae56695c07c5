"""The residual network over any set of candidate directions, with heads for adding and for exchanging a beam.

Only the angles between directions enter, so the outputs depend on neither their order nor a rotation of them all.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from beamzero.networks import angles
from beamzero.networks.angles import PROXIMITY_COUNT, PROXIMITY_RADII_DEG, interpolate_values
from beamzero.networks.config import NetworkConfig
from beamzero.networks.direction_embedding import DirectionEmbedding
from beamzero.networks.extrapolation import ExtrapolationHead
from beamzero.networks.features import (
    ANATOMY_NAMES,
    EXCHANGE_FEATURE_NAMES,
    FEATURE_NAMES,
    GLOBAL_FEATURE_NAMES,
    SCORE_UNIT,
)
from beamzero.networks.inverse import InverseModel
from beamzero.networks.pairwise_head import PairwiseScoreHead
from beamzero.networks.process_head import ProcessHead
from beamzero.networks.storage import StoredNetwork

MIXING_RADIUS_DEG = 24.0  # of the neighbourhoods, about a direction and about its opposite, that a block averages
MIN_SD, MAX_OUTPUT = 0.001, 7.0  # of log J; of a head's output before sinh or exp
GLOBAL_FEATURE_WEIGHT = 0.3  # low, because the global features identify the patient
INVERSE_STEP_COUNT = 3  # the most steps between the two states that the inverse model compares
NO_REMOVAL = -1  # the removed index of an action that only adds a beam


@dataclass(frozen=True)
class StateBatch:
    """Padded observations. The selected beams of a state are its first `selected_count` directions."""

    directions: Tensor  # [states, directions, 3] unit vectors, padded with zero vectors
    features: Tensor  # [states, directions, FEATURE_NAMES]
    global_features: Tensor  # [states, GLOBAL_FEATURE_NAMES]
    selected_count: Tensor  # [states]
    beam_count: Tensor  # [states]: the size of the full set


@dataclass(frozen=True)
class StateActionBatch(StateBatch):
    """States, each with the actions that the network is to evaluate."""

    removed_indices: Tensor  # [states, actions] into the selected beams, or NO_REMOVAL
    added_indices: Tensor  # [states, actions] into `directions`
    exchange_features: Tensor  # [states, actions, EXCHANGE_FEATURE_NAMES]


@dataclass(frozen=True, kw_only=True)
class NetworkOutput:
    """Scores are changes of log J from the state's, so lower is better. The caller masks the illegal actions."""

    policy: Tensor  # [states, actions] logits of the best response
    average: Tensor  # [states, actions] logits of the average strategy
    score: Tensor  # [states, actions] of the next state
    sd: Tensor  # [states, actions]: the scale of that score's error
    value: Tensor  # [states]: the discounted sum of the scores of the turns to come


@dataclass(frozen=True)
class _Geometry:
    """Weights that depend only on the angles between the directions of each state."""

    pooling_weights: Tensor  # [states, 2, directions] for the mean over all directions, and over the selected beams
    near: Tensor  # [states, directions, directions]: each row averages a direction's neighbourhood
    opposed: Tensor  # likewise about its opposite; the row fades to zero where no candidate lies there
    proximities: (
        Tensor  # [states, max_selected + 1, directions, PROXIMITY_COUNT] to each selected beam; the last is zero
    )

    @classmethod
    def from_states(cls, states: StateBatch, max_selected: int) -> Self:
        directions, selected_count = states.directions, states.selected_count
        cosines = angles.compute_cosines(directions, directions)
        near, opposed = (angles.compute_bump(side, MIXING_RADIUS_DEG) for side in (cosines, -cosines))
        near, opposed = (weights / weights.sum(dim=2, keepdim=True).clamp(min=1) for weights in (near, opposed))
        is_selected = torch.arange(directions.shape[1], device=selected_count.device) < selected_count[:, None]
        pooling_weights = torch.stack([directions.any(dim=2), is_selected], dim=1).to(directions)
        bumps = torch.stack([*angles.compute_proximities(cosines[:, :max_selected])], dim=3)
        proximities = nn.functional.pad(bumps * is_selected[:, :max_selected, None, None], (0, 0, 0, 0, 0, 1))
        return cls(pooling_weights / pooling_weights.sum(dim=2, keepdim=True).clamp(min=1), near, opposed, proximities)

    def pool_directions(self, x: Tensor) -> Tensor:
        """Average `x` [states, directions, channels] over all and over selected beams: [states, 1, 2 × channels]."""
        return (self.pooling_weights @ x).flatten(1)[:, None]


class _ResidualBlock(nn.Module):
    """Mixes each direction with its neighbours, its opposite's neighbours, the selected beams and all directions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # Mixing grows with the square of the directions, so each side takes only a quarter of the channels.
        self.mixed_channels = channels // 4
        self.norm = nn.LayerNorm(channels)
        self.local = nn.Linear(channels + 2 * self.mixed_channels, 2 * channels)
        self.pooled = nn.Linear(2 * channels, 2 * channels, bias=False)
        self.out = nn.Linear(2 * channels, channels)
        nn.init.zeros_(self.out.weight)

    def forward(self, x: Tensor, geometry: _Geometry) -> Tensor:
        h = self.norm(x)
        neighbours = geometry.near @ h[..., : self.mixed_channels], geometry.opposed @ h[..., -self.mixed_channels :]
        local = self.local(torch.cat([h, *neighbours], dim=2))
        return x + self.out(silu(local + self.pooled(geometry.pool_directions(h))))


class PolicyValueNetwork(StoredNetwork):
    """Maps a `StateActionBatch` to a `NetworkOutput`. Call `calibrate_inputs` before training it."""

    architecture, encoder = "landscape_tower", "guesses_and_duals"
    stored_keys: ClassVar = {
        "feature_scale": "spread", "global_mean": "level_centre", "global_scale": "level_spread",
        "feature_projection": "features", "global_projection": "levels", "pair_projection": "between",
        "added_projection": "entering", "removed_projection": "leaving", "action_layers": "move",
        "action_heads": "heads", "state_heads": "whole",
        "pairwise_head": "landscape", "unary": "alone", "residual_unary": "ripple",
        "direction_embedding": "direction_map", "components": "parts",
        "contrastive_loss": "contrast", "log_bias": "b", "log_weight": "w",
        "inverse_model": "inverse", "projection": "project", "codebook": "book",
        "code_projection": "pair", "step_embedding": "steps", "action_head": "action",
    }  # fmt: skip

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        channels = config.channels
        self.feature_scale = nn.Buffer(torch.ones(len(FEATURE_NAMES)))
        self.global_mean = nn.Buffer(torch.zeros(len(GLOBAL_FEATURE_NAMES)))
        self.global_scale = nn.Buffer(torch.ones(len(GLOBAL_FEATURE_NAMES)))
        self.feature_projection = nn.Linear(len(FEATURE_NAMES) + PROXIMITY_COUNT, channels)
        self.global_projection = nn.Linear(len(GLOBAL_FEATURE_NAMES) + 4, channels, bias=False)
        self.blocks = nn.ModuleList(_ResidualBlock(channels) for _ in range(config.blocks))
        self.added_projection = nn.Linear(channels, channels)
        self.removed_projection = nn.Linear(channels, channels, bias=False)
        self.pair_projection = nn.Linear(2 * PROXIMITY_COUNT + 3 * len(EXCHANGE_FEATURE_NAMES), channels, bias=False)
        self.action_layers = nn.Sequential(nn.SiLU(), nn.Linear(channels, channels), nn.SiLU())
        self.gate, self.action_heads = nn.Linear(channels, channels), nn.Linear(2 * channels, 4)
        self.state_heads = nn.Sequential(nn.Linear(2 * channels, channels), nn.SiLU(), nn.Linear(channels, 2))
        self.pairwise_head, self.direction_embedding = PairwiseScoreHead(channels), DirectionEmbedding(channels)
        self.inverse_model = InverseModel(channels, 1, INVERSE_STEP_COUNT)
        self.extrapolation_head, self.process_head = ExtrapolationHead(), ProcessHead(channels)

    def calibrate_inputs(self, features: Tensor, global_features: Tensor) -> None:
        """Fit the input normalisation to `features` [rows, FEATURE_NAMES] and `global_features` of solved states."""
        self.feature_scale.copy_((features.square().sum(dim=0) / (features != 0).sum(dim=0).clamp(min=1)).sqrt() + 0.01)
        self.global_mean.copy_(global_features.mean(dim=0))
        self.global_scale.copy_((global_features.std(dim=0, correction=0) + 0.2) / GLOBAL_FEATURE_WEIGHT)

    def encode_states(self, states: StateBatch, max_selected: int) -> Tensor:
        """Return the trunk's output [states, directions, channels] for `states` of at most `max_selected` beams."""
        return self._run_trunk(states, _Geometry.from_states(states, max_selected))

    def compute_anatomy_residuals(self, states: StateBatch, query_directions: Tensor, anatomy: Tensor) -> Tensor:
        """Return the normalised difference between `anatomy` and its interpolation from the directions of `states`.

        `anatomy` [states, queries, ANATOMY_NAMES] holds the features of `query_directions` [states, queries, 3].
        """
        count = len(ANATOMY_NAMES)
        residuals = anatomy - interpolate_values(states.features[..., :count], states.directions, query_directions)
        return (residuals / self.feature_scale[:count]).clamp(-2, 2) * (not self.config.hide_anatomy)

    def forward(self, batch: StateActionBatch, max_selected: int) -> NetworkOutput:
        """Evaluate the states and actions of `batch`, whose states have at most `max_selected` selected beams."""
        geometry = _Geometry.from_states(batch, max_selected)
        x = self._run_trunk(batch, geometry)
        removed, added = batch.removed_indices % (max_selected + 1), batch.added_indices
        exchanges = batch.exchange_features * self._get_solved_mask(batch)[..., None] / 2
        to_removed = _gather_rows(geometry.proximities.flatten(1, 2), removed * x.shape[1] + added)
        to_retained = _gather_rows(geometry.proximities.sum(dim=1), added) - to_removed
        # A first-order change is accurate near the removed beam or, for the mirrored fluence, near its opposite.
        opposite = len(PROXIMITY_RADII_DEG)
        gates = to_removed[..., [1, 1 + opposite, 1]], to_removed[..., [0, 2 + opposite, 2]]
        pair = torch.cat([to_removed, to_retained, exchanges, *(exchanges * gate for gate in gates)], dim=2)
        h = _gather_rows(nn.functional.pad(self.removed_projection(x[:, :max_selected]), (0, 0, 0, 1)), removed)
        h = self.action_layers(_gather_rows(self.added_projection(x), added) + h + self.pair_projection(pair))
        policy, average, score, sd = self.action_heads(torch.cat([h, h * self.gate(h)], dim=2)).float().unbind(dim=2)
        value, log_sharpness = self.state_heads(geometry.pool_directions(x)).float().unbind(dim=2)
        score = _to_score_change(score)
        # The score head learns from every solve, so the policy starts from it and learns what to add.
        regret = score.detach() - score.detach().amin(dim=1, keepdim=True)
        policy = policy - regret * log_sharpness.clamp(-4, 3).exp() / SCORE_UNIT
        sd = MIN_SD + SCORE_UNIT * sd.clamp(max=MAX_OUTPUT).exp()
        return NetworkOutput(policy=policy, average=average, score=score, sd=sd, value=_to_score_change(value[:, 0]))

    def _run_trunk(self, states: StateBatch, geometry: _Geometry) -> Tensor:
        features, global_features = self._normalise_inputs(states)
        selected, total = states.selected_count, states.beam_count
        counts = torch.stack([4 / (1 + selected), 4 / total, 1 / (1 + total - selected), selected == total], dim=1)
        x: Tensor = self.feature_projection(torch.cat([features, geometry.proximities.sum(dim=1)], dim=2))
        x = x + self.global_projection(torch.cat([global_features, counts], dim=1))[:, None]
        for block in self.blocks:
            x = block(x, geometry)
        return x

    def _get_solved_mask(self, states: StateBatch) -> Tensor:
        """Return [states, 1]: 1 where `states` have the features of a solve and the network may read them, else 0."""
        return states.global_features[:, GLOBAL_FEATURE_NAMES.index("solved"), None] * (not self.config.hide_duals)

    def _normalise_inputs(self, states: StateBatch) -> tuple[Tensor, Tensor]:
        """Return the normalised features and global features of `states`, with zeros for unknown or hidden ones."""
        global_features, anatomy, solved = states.global_features, len(ANATOMY_NAMES), self._get_solved_mask(states)
        mask = torch.ones_like(global_features)
        mask[:, :anatomy], mask[:, anatomy:-1] = not self.config.hide_anatomy, solved
        global_features = ((global_features - self.global_mean) / self.global_scale).clamp(-2, 2) * mask
        global_features[:, GLOBAL_FEATURE_NAMES.index("solved")] = 1 - solved[:, 0]
        features = (states.features / self.feature_scale).clamp(-5, 5) * mask[:, None, : len(FEATURE_NAMES)]
        return features, global_features


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` [states, actions] from `table` [states, rows, channels], giving [states, actions, channels]."""
    first = torch.arange(len(table), device=table.device)[:, None] * table.shape[1]
    return table.flatten(0, 1).index_select(0, (first + indices).flatten()).unflatten(0, indices.shape)


def _to_score_change(output: Tensor) -> Tensor:
    """Convert a head's `output` to a change of log J. The sinh covers several orders of magnitude."""
    return SCORE_UNIT * output.clamp(-MAX_OUTPUT, MAX_OUTPUT).sinh()
