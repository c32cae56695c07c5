"""The training examples of an episode for the heads that read solves, and for the process head."""

from dataclasses import dataclass

import numpy as np

from beamzero.agent.gaussian_process.evidence import Evidence
from beamzero.networks.storage import store_as
from beamzero.selfplay.algorithms.batching import Arrays
from beamzero.selfplay.algorithms.task_examples import TaskExamples

EXAMPLE_FIELDS = (
    "candidate_indices", "features", "global_features", "selected_count", "removed_indices", "added_indices",
    "exchange_features", "action_mask", "solved_mask", "score_changes", "score_errors", "played_mask",
    "has_value", "value",
)  # fmt: skip


@dataclass(frozen=True)
class SelfPlayEpisode(TaskExamples):
    """Examples of solved states, each with its solved actions and then uniformly sampled legal ones.

    The EXAMPLE_FIELDS have one row for each example. `StateActionBatch` defines those that have no comment.
    """

    # [pairs, 4]: an example, the index of its exploratory action, a later example, and the steps between the two
    exploratory_pairs: np.ndarray = store_as("explored")
    candidate_indices: np.ndarray = store_as("among")  # [examples, DIRECTION_COUNT]
    features: np.ndarray = store_as("features")  # without those of the anatomy
    global_features: np.ndarray = store_as("levels")
    selected_count: np.ndarray = store_as("chosen")
    removed_indices: np.ndarray = store_as("leaving")
    added_indices: np.ndarray = store_as("entering")
    exchange_features: np.ndarray = store_as("turns")
    action_mask: np.ndarray = store_as("listed")  # [examples, ACTION_COUNT], false for padding
    solved_mask: np.ndarray = store_as("tried")  # whether the action's next state was solved, if only in part
    score_changes: np.ndarray = store_as("change")  # of log J, where it was
    score_errors: np.ndarray = store_as("errors")  # the scale of that change's error, which is 0 for a finished solve
    played_mask: np.ndarray = store_as("played")  # whether the agent found it to be the best, and it lowered J
    has_value: np.ndarray = store_as("valued")  # [examples]: whether the agent searched from the state
    value: np.ndarray = store_as("value")  # the discounted sum of score changes along its best line
    # Of each pause of a solve that later finished:
    traces: np.ndarray = store_as("traces")  # [pauses, TRACE_FEATURE_COUNT]
    remainders: np.ndarray = store_as("remainders")  # [pauses]: how far log J fell from then on
    # The agent's final `Evidence`, which is empty if it had no Gaussian process:
    is_coplanar: np.ndarray = store_as("coplanar")  # []
    evidence_kinds: np.ndarray = store_as("evidence_kinds")  # [rows]
    evidence_sets: np.ndarray = store_as("evidence_sets")  # [2, rows, beams]: `after` and `before`
    evidence_values: np.ndarray = store_as("evidence_values")  # [3, rows]: `values`, `errors` and `pairwise_values`

    def get_evidence(self) -> Evidence:
        tasks = np.zeros(len(self.evidence_kinds), dtype=int)
        return Evidence(
            tasks, self.evidence_kinds, *self.evidence_sets.astype(int), *self.evidence_values.astype(float)
        )

    def get_examples(self, rows: np.ndarray) -> Arrays:
        """Return the examples at `rows`, with every field of `StateActionBatch`."""
        arrays, indices = {name: getattr(self, name)[rows] for name in EXAMPLE_FIELDS}, self.candidate_indices[rows]
        arrays["features"] = np.concatenate([self.anatomy[indices], arrays["features"]], axis=2)
        return arrays | {"directions": self.directions[indices], "beam_count": np.full(len(rows), self.beam_count)}
