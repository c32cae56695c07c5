"""The head that predicts how far log J of an unfinished solve will still fall, and the error of that prediction.

It reads the solve's iterations and nothing of the rest of the network, so its errors are independent of the score
head's, and its predictions can serve as that head's labels.
"""

import numpy as np
import torch
from torch import Tensor, nn

from beamzero.fmo.evaluator import TRACE_LENGTH

TRACE_FEATURE_COUNT, HIDDEN_COUNT = TRACE_LENGTH + 2, 32
DECREASE_UNIT, MIN_DECREASE, CHANGE_UNIT = 0.01, 1e-4, 0.02  # of log J
ITERATION_UNIT, BEAM_UNIT = 12, 7
MIN_ERROR, MAX_LOG_FACTOR = 5e-4, 5.0  # of log J, about the noise of a finished solve; of the outputs
# Of `extrapolate_linearly` without a network. `benchmarks.fit_baseline` fits these.
BASELINE_COEFFICIENTS = (
    (0.974, 0.036, 0.019, 1.05, 0.38, 0.066, -0.033),
    (1.051, 0.083, 0.165, -0.093, 0.123, -0.05, -1.086),
)


def build_trace_features(
    trace: np.ndarray, iteration_counts: np.ndarray, changes: np.ndarray, beam_counts: np.ndarray
) -> np.ndarray:
    """Return the head's input [solves, TRACE_FEATURE_COUNT].

    `trace` [solves, TRACE_LENGTH] is log J after the latest blocks of iterations. `changes` [solves] is the last of
    those less log J of the set that the solve started from.
    """
    decreases = np.maximum(-np.diff(trace), 0)[:, ::-1] + MIN_DECREASE  # the latest first
    ratios = np.column_stack([decreases / DECREASE_UNIT, iteration_counts / ITERATION_UNIT, beam_counts / BEAM_UNIT])
    return np.column_stack([np.log(ratios), np.arcsinh(changes / CHANGE_UNIT)]).astype(np.float32)


def extrapolate_linearly(
    features: Tensor, coefficients: Tensor, offsets: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return the remaining decrease of log J [solves] and the scale of its error, from `build_trace_features`.

    Their logarithms are `offsets` [solves, 2] plus linear functions of `features`. Each row of `coefficients` [2,
    TRACE_FEATURE_COUNT + 1] ends with its constant.
    """
    remainder, error = (DECREASE_UNIT * (features @ coefficients[:, :-1].T + coefficients[:, -1] + offsets).exp()).T
    return remainder, error + MIN_ERROR


class ExtrapolationHead(nn.Module):
    """Corrects `extrapolate_linearly`. Untrained, it gives the baseline's results."""

    def __init__(self) -> None:
        super().__init__()
        self.coefficients = nn.Buffer(torch.tensor(BASELINE_COEFFICIENTS))
        hidden = nn.Linear(TRACE_FEATURE_COUNT, HIDDEN_COUNT), nn.SiLU(), nn.Linear(HIDDEN_COUNT, HIDDEN_COUNT)
        self.hidden, self.out = nn.Sequential(*hidden, nn.SiLU()), nn.Linear(HIDDEN_COUNT, 2)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the remaining decrease of log J [solves] and the scale of its error, from `build_trace_features`."""
        with torch.autocast(features.device.type, enabled=False):
            log_factors = self.out(self.hidden(features)).clamp(-MAX_LOG_FACTOR, MAX_LOG_FACTOR)
            return extrapolate_linearly(features, self.coefficients, log_factors)
