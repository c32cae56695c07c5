"""The residual network over a ring of gantry angles, called nodes, with its four heads."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from beamzero.legacy.ring_features import FEATURE_COUNT, NODE_COUNT
from beamzero.networks.config import NetworkConfig
from beamzero.networks.storage import StoredNetwork

NEAR_DEG = (6.0, 15.0, 35.0)  # widths at which a node sees the selected beams
STATE_FEATURES = 2 * len(NEAR_DEG) + 6
MAX_GAP, REFERENCE_BEAM_COUNT = 3, 6  # in equispaced steps, beyond which gaps look alike; the unit of a set's size
SCORE_UNIT = 0.1  # of log J, per unit of a head's output


@dataclass(frozen=True)
class RingOutput:
    """Scores are log J relative to the patient's equispaced plan, so lower is better."""

    policy: Tensor  # [states, nodes] logits of the best response
    average: Tensor  # [states, nodes] logits of the average strategy
    score: Tensor  # [states, nodes] of the full set that a last beam at each node completes
    value: Tensor  # [states] the score in which best play from here ends


class _RingBlock(nn.Module):
    """A residual block that mixes each node with its neighbours, the opposed node and the whole ring."""

    def __init__(self, channels: int, shift: int) -> None:
        super().__init__()
        nodes = torch.arange(NODE_COUNT)[:, None] - torch.tensor([0, shift, -shift, NODE_COUNT // 2])
        self.mixed_nodes = nn.Buffer(nodes.flatten() % NODE_COUNT, persistent=False)
        self.norm = nn.LayerNorm(channels)
        self.local = nn.Linear(4 * channels, 2 * channels)
        self.pooled = nn.Linear(channels, 2 * channels, bias=False)
        self.out = nn.Linear(2 * channels, channels)
        nn.init.zeros_(self.out.weight)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        mixed = self.local(h.index_select(1, self.mixed_nodes).view(len(h), NODE_COUNT, -1))
        return x + self.out(silu(mixed + self.pooled(h.mean(dim=1, keepdim=True))))


class RingNetwork(StoredNetwork):
    """Maps anatomy features and the selected beams to a `RingOutput`. Its attribute names are its stored keys."""

    architecture, encoder = "ring_tower", "ring_anatomy"

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        channels = config.channels
        self.centre, self.spread = nn.Buffer(torch.zeros(FEATURE_COUNT)), nn.Buffer(torch.ones(FEATURE_COUNT))
        self.anatomy = nn.Linear(FEATURE_COUNT + 2, channels)
        self.anatomy_block = _RingBlock(channels, 2)
        self.state = nn.Linear(STATE_FEATURES, channels)
        self.chosen = nn.Linear(channels, channels)
        self.blocks = nn.Sequential(*(_RingBlock(channels, (2, 5, 1)[i % 3]) for i in range(config.blocks)))
        self.per_node = nn.Linear(channels, 3)
        self.whole = nn.Sequential(nn.Linear(2 * channels, channels), nn.SiLU(), nn.Linear(channels, 2))

    def embed_anatomy(self, features: Tensor) -> Tensor:
        """Map `features` [patients, nodes, FEATURE_COUNT] to [patients, nodes, channels], once per patient."""
        angle = torch.arange(NODE_COUNT, device=features.device) * (2 * torch.pi / NODE_COUNT)
        position = torch.stack([angle.cos(), (2 * angle).cos()], dim=1).expand(len(features), -1, -1)
        features = ((features - self.centre) / self.spread).clamp(-5, 5) * (not self.config.hide_anatomy)
        return self.anatomy_block(self.anatomy(torch.cat([features, position], dim=2)))

    def forward(self, embedded: Tensor, selected_deg: Tensor, beam_counts: Tensor) -> RingOutput:
        """Evaluate the beams `selected_deg` [states, k], padded with NaN, of sets that grow to `beam_counts` [states].

        `embedded` is the result of `embed_anatomy`.
        """
        state = _compute_state_features(compute_beam_features(selected_deg), beam_counts)
        near = state[..., :1]
        x = self.blocks(embedded + self.state(state) + self.chosen(embedded * near))
        at_beams = (x * near).sum(dim=1) / (2 * beam_counts[:, None])
        level, value = self.whole(torch.cat([x.mean(dim=1), at_beams], dim=1)).float().unbind(dim=1)
        policy, average, gain = self.per_node(x).float().unbind(dim=2)
        return RingOutput(policy, average, SCORE_UNIT * (level[:, None] + gain), SCORE_UNIT * value)


def compute_beam_features(beams_deg: Tensor) -> Tensor:
    """Return the features [..., 11, nodes] of the beams `beams_deg` [...], in which NaN stands for no beam.

    The rows are the proximity at three widths, the opposed beam's, and whether the beam exists; then its angle ahead
    and behind, each as a fraction of 360° and, counting the opposed beam too, of 180°.
    """
    present = beams_deg.isfinite()[..., None].to(beams_deg)
    nodes = torch.arange(NODE_COUNT, device=beams_deg.device) * (360 / NODE_COUNT)
    ahead = (beams_deg.nan_to_num()[..., None] - nodes) % 360
    apart, absent = 180 - (ahead - 180).abs(), (1 - present) * 360
    near = [present * (1 - apart / (2 * width)).relu().square() for width in NEAR_DEG]
    opposed = [part.roll(NODE_COUNT // 2, dims=-1) for part in near]
    offsets = [(ahead, 360), (ahead % 180, 180), (360 - ahead, 360), (180 - ahead % 180, 180)]
    fractions = [(offset + absent) / period for offset, period in offsets]
    return torch.stack([*near, *opposed, present.expand_as(ahead), *fractions], dim=-2)


def _compute_state_features(features: Tensor, beam_counts: Tensor) -> Tensor:
    """Reduce the beams' `features` [states, k, 11, nodes] to [states, nodes, STATE_FEATURES]."""
    near, chosen = features[:, :, :-4].sum(dim=1).split(2 * len(NEAR_DEG), dim=1)
    (ahead, behind), count = features[:, :, -4:].amin(dim=1).chunk(2, dim=1), beam_counts[:, None, None]
    # The gaps to the nearest and farther neighbour, in equispaced steps; then counting opposed beams too.
    gaps = torch.stack([torch.minimum(ahead, behind), (ahead + behind) / 2], dim=2).flatten(1, 2)
    remaining = (count - chosen).clamp(min=1)
    counts = remaining.reciprocal(), (count / REFERENCE_BEAM_COUNT).expand_as(remaining)
    state = torch.cat([near, (gaps * count).clamp(max=MAX_GAP), *counts], dim=1)
    return state.transpose(1, 2).contiguous()


def interpolate_ring(ring: Tensor, angles_deg: Tensor) -> Tensor:
    """Interpolate `ring` [states, nodes] at `angles_deg` [states, n] or [n]."""
    position = (angles_deg % 360 * (NODE_COUNT / 360)).expand(len(ring), -1)
    before = position.floor().long()
    return torch.lerp(ring.gather(1, before % NODE_COUNT), ring.gather(1, (before + 1) % NODE_COUNT), position - before)


def mirror_ring(ring: Tensor) -> Tensor:
    """Return `ring` [states, nodes, ...] for the patient mirrored left to right, which negates every angle."""
    return ring.flip(1).roll(1, dims=1)
