"""The hyperparameters of the agent's Gaussian process, and the head that predicts them for a task.

`agent.gaussian_process.kernel` defines the terms. A parameter vector is unconstrained: it holds the logit of each
opposed weight and the logarithm of every other value.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from beamzero.networks.angles import average_over_directions

# Each of these terms has an amplitude, a length in degrees and an opposed weight.
TERM_NAMES = ("beam", "beam", "beam", "set", "set", "proximity", "removed", "added")
BEAM_TERMS, SET_TERMS, PROXIMITY_TERM, ERROR_TERMS = slice(0, 3), slice(3, 5), slice(5, 6), slice(6, 8)
HIDDEN_COUNT, MAX_OFFSET = 32, 4.0  # the latter bounds a parameter's distance from its initial value

# The process without a network, for non-coplanar and for coplanar tasks. `benchmarks.fit_baseline` fits these.
BASELINE_TERMS = (
    ((0.00395, 1.06, 0.01), (0.00272, 4.16, 0.965), (0.0225, 32.0, 0.51), (0.0154, 6.56, 0.315), (0.0393, 26.0, 0.96),
     (0.0213, 21.0, 0.74)),
    ((0.00294, 1.23, 0.01), (0.00284, 4.29, 0.99), (0.0249, 18.7, 0.465), (0.0174, 5.31, 0.749), (0.0534, 24.2, 0.849),
     (0.0408, 11.8, 0.743)),
)  # fmt: skip
BASELINE_SCALARS = (6.85, 3.13, 0.00373, 0.000892, 1.0), (4.15, 1.49, 0.0014, 0.00102, 1.0)
# The values from which training starts the parameters that only a network needs.
INITIAL_ERROR_TERM, INITIAL_SCALARS = (1.0, 10.0, 0.5), (1.0, 1.0, 1.0)


class ProcessParameters(NamedTuple):
    """Fields are [tasks] unless stated. Amplitudes and noises are in log J, but those of errors multiply an `sd`."""

    amplitudes: Tensor  # [tasks, TERM_NAMES]
    lengths_deg: Tensor  # likewise
    opposed_weights: Tensor  # likewise, from 0 to 1
    moved_beams: Tensor  # [tasks, set terms]
    score_noise: Tensor
    difference_noise: Tensor
    extrapolation_factor: Tensor  # on the error that the extrapolation head predicts
    independent_error: Tensor  # of a predicted difference
    network_weight: Tensor  # of the pairwise head's scores in the prior mean
    scale_exponent: Tensor  # of the predicted differences' mean `sd` in the scale of the kernel

    @classmethod
    def from_vectors(cls, vectors: Tensor) -> Self:
        """Decode the parameter `vectors` [tasks, parameters], in double precision."""
        terms, scalars = vectors.double().tensor_split([3 * len(TERM_NAMES)], dim=1)
        (amplitudes, lengths, logits), scalars = terms.unflatten(1, (-1, 3)).unbind(dim=2), scalars.exp()
        moved_beams = scalars[:, :2].clamp(min=1)  # which bounds the exponents in single precision
        return cls(amplitudes.exp(), lengths.exp(), logits.sigmoid(), moved_beams, *scalars[:, 2:].unbind(dim=1))


def encode_baseline_parameters() -> Tensor:
    """Return the parameter vectors [2, parameters] of the process without a network: non-coplanar, then coplanar."""
    terms = torch.tensor([[*each, INITIAL_ERROR_TERM, INITIAL_ERROR_TERM] for each in BASELINE_TERMS])
    scalars = torch.tensor([[*each, *INITIAL_SCALARS] for each in BASELINE_SCALARS])
    return torch.cat([torch.cat([terms[..., :2].log(), terms[..., 2:].logit()], dim=2).flatten(1), scalars.log()], 1)


class ProcessHead(nn.Module):
    """Maps the output of `PolicyValueNetwork.encode_states` to parameter vectors. It starts at the baseline's."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.initial = nn.Buffer(encode_baseline_parameters())
        self.hidden = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, HIDDEN_COUNT), nn.SiLU())
        self.out = nn.Linear(HIDDEN_COUNT, self.initial.numel())
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, encoded: Tensor, directions: Tensor, is_coplanar: Tensor) -> Tensor:
        """Return [tasks, parameters] from `encoded` [tasks, directions, channels] of `directions`.

        `is_coplanar` [tasks] selects one of two sets of outputs.
        """
        with torch.autocast(encoded.device.type, enabled=False):
            offsets = self.out(self.hidden(average_over_directions(encoded.float(), directions)))
        vectors = self.initial + MAX_OFFSET * (offsets.unflatten(1, (2, -1)) / MAX_OFFSET).tanh()
        return torch.where(is_coplanar[:, None], vectors[:, 1], vectors[:, 0])
