"""The loss of the process head: the likelihood of an episode's solves under the agent's Gaussian process.

The network's predictions in that likelihood are those that the actor made, before any training on the task. So the
process is fitted to the errors that it will meet on new patients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from beamzero.agent.gaussian_process.evidence import Evidence, ObservationKind
from beamzero.agent.gaussian_process.kernel import KernelTables
from beamzero.agent.gaussian_process.posterior import Regression
from beamzero.dose.geometry.beams import pad_rows
from beamzero.networks.features import SCORE_UNIT
from beamzero.networks.policy_value import PolicyValueNetwork, StateBatch
from beamzero.networks.process_head import ProcessParameters
from beamzero.selfplay.algorithms.action_examples import SelfPlayEpisode
from beamzero.selfplay.algorithms.batching import Arrays, pad_array, select_inputs, stack_arrays, to_tensors
from beamzero.selfplay.algorithms.loss_functions import average_weighted, compute_t_nll


@dataclass(frozen=True)
class CompactEvidence:
    """The evidence of some tasks, whose beams are indices into only the `directions` [tasks, beams + 1, 3] it uses."""

    evidence: Evidence
    directions: np.ndarray

    @classmethod
    def from_tasks(cls, parts: Sequence[Evidence], directions: Sequence[np.ndarray]) -> Self:
        """Join `parts`, each of one task whose candidates have the unit vectors in `directions`."""
        used = [np.setdiff1d([part.after, part.before], -1) for part in parts]
        width, compacted = max(part.after.shape[1] for part in parts), []
        for task, (part, beams) in enumerate(zip(parts, used, strict=True)):
            after, before = (
                pad_rows([*np.where(sets < 0, -1, beams.searchsorted(sets))], width)
                for sets in (part.after, part.before)
            )
            compacted.append(part._replace(tasks=np.full(len(after), task), after=after, before=before))
        count = max(map(len, used)) + 1
        vectors = [pad_array(each[beams], count, np.float64) for each, beams in zip(directions, used, strict=True)]
        return cls(Evidence.concatenate_rows(*compacted), np.stack(vectors))

    def compute_loss(self, parameters: Tensor) -> Tensor:
        """Return the mean negative log likelihood of the solves given the predictions, under the vectors `parameters`.

        Each observation's error given the earlier ones follows a Student's t, so that no outlier dominates.
        """
        directions = torch.as_tensor(self.directions, device=parameters.device)
        regression = Regression(KernelTables(ProcessParameters.from_vectors(parameters), directions), self.evidence)
        scales = regression.cholesky.diagonal(dim1=1, dim2=2) / SCORE_UNIT
        is_solved = regression.kinds > ObservationKind.PREDICTION
        return average_weighted(compute_t_nll(regression.whitened * scales, scales), is_solved).float()


@dataclass(frozen=True)
class ProcessBatch:
    """The evidence of some episodes, with the network's inputs for their tasks."""

    states: Arrays  # of `StateBatch`, with `is_coplanar`
    compact: CompactEvidence

    @classmethod
    def from_episodes(cls, episodes: Sequence[SelfPlayEpisode]) -> Self | None:
        """Return the batch of those `episodes` that have evidence, if any."""
        if not (episodes := [each for each in episodes if len(each.evidence_kinds)]):
            return None
        cover_count = max(len(each.cover) for each in episodes)
        states = [
            each.get_state_arrays(pad_array(each.cover, cover_count, np.int16, -1)) | {"is_coplanar": each.is_coplanar}
            for each in episodes
        ]
        parts = [each.get_evidence() for each in episodes], [each.directions for each in episodes]
        return cls(stack_arrays(states), CompactEvidence.from_tasks(*parts))

    def compute_loss(self, network: PolicyValueNetwork) -> Tensor:
        """Return `CompactEvidence.compute_loss` of the process head of `network`. No other head gets a gradient."""
        tensors = to_tensors(self.states, network.device)
        with torch.no_grad():
            encoded = network.encode_states(select_inputs(StateBatch, tensors), 0)
        return self.compact.compute_loss(network.process_head(encoded, tensors["directions"], tensors["is_coplanar"]))
