"""An episode's training targets for the heads that read only anatomy: the pairwise head and the direction embedding."""

from dataclasses import dataclass

import numpy as np
import torch

from beamzero.agent.gaussian_process.kernel import Covariance, KernelTables
from beamzero.dose.geometry.beams import BeamRules, hash_sets
from beamzero.dose.geometry.candidates import Candidates
from beamzero.game.beam_game import remove_each_beam
from beamzero.networks.features import ANATOMY_NAMES, FEATURE_NAMES
from beamzero.networks.process_head import ProcessParameters, encode_baseline_parameters
from beamzero.networks.storage import store_as
from beamzero.selfplay.algorithms.batching import Arrays
from beamzero.selfplay.episode import Episode

MAX_BEAM_COUNT, MAX_SET_COUNT, MAX_PAIR_COUNT = 96, 64, 32  # that an episode stores
EQUIVALENCE_MARGIN = 0.015  # of log J, from the best beam that completed the same partial set
LEVEL_SD = 0.3  # of a constant in all scores of a task, for `whitening`


@dataclass(frozen=True)
class TaskExamples(Episode):
    """The anatomy features of a task's candidates, and the scores of a sample of its solved full sets."""

    directions: np.ndarray = store_as("candidates")  # [candidates + 1, 3]; the last row, at index -1, is padding
    anatomy: np.ndarray = store_as("anatomy")  # [candidates + 1, ANATOMY_NAMES], zero where it was not computed
    anatomy_globals: np.ndarray = store_as("anatomy_levels")  # [GLOBAL_FEATURE_NAMES]
    beam_count: np.ndarray = store_as("beams")  # []
    # The network observes only these candidates. The sets' beams cluster near the optimum, and would reveal it.
    cover: np.ndarray = store_as("cover")
    set_beams: np.ndarray = store_as("mapped")  # the candidates that occur in the sets
    set_members: np.ndarray = store_as("members")  # [sets, beams] indices into `set_beams`
    set_scores: np.ndarray = store_as("set_scores")  # [sets]
    whitening: np.ndarray = store_as("whitening")  # [sets, sets]: decorrelates errors under the Gaussian process
    equivalent_pairs: np.ndarray = store_as("replacing")  # [pairs, 2] indices into `set_beams`

    def get_state_arrays(self, indices: np.ndarray, selected_count: int = 0) -> Arrays:
        """Return the `StateBatch` fields, without a solve, of `indices`, whose first `selected_count` are beams."""
        return {
            "directions": self.directions[indices],
            "features": np.pad(self.anatomy[indices], [(0, 0), (0, len(FEATURE_NAMES) - len(ANATOMY_NAMES))]),
            "global_features": self.anatomy_globals,
            "selected_count": np.array(selected_count),
            "beam_count": self.beam_count,
        }


def build_task_fields(
    rules: BeamRules,
    sets: np.ndarray,
    scores: np.ndarray,
    errors: np.ndarray,
    cover: np.ndarray,
    anatomy: np.ndarray,
    anatomy_globals: np.ndarray,
    rng: np.random.Generator,
) -> Arrays:
    """Return the fields that `TaskExamples` adds to `Episode`, for a sample by `rng` of the full `sets` [sets, beams].

    `errors` [sets] are the scales of the errors of their `scores`, and the sample prefers small ones. `anatomy`
    [candidates, ANATOMY_NAMES] must hold the candidates `cover` and every beam of those sets.
    """
    used: set[int] = set()
    rows: list[int] = []
    for row in np.lexsort((rng.random(len(sets)), errors)).tolist():
        if len(rows) < MAX_SET_COUNT and len(extended := used.union(sets[row].tolist())) <= MAX_BEAM_COUNT:
            used, rows = extended, [*rows, row]
    set_beams, members = np.unique(sets[rows], return_inverse=True)
    scores = scores[rows]
    return {
        "directions": np.vstack([rules.candidates.directions, np.zeros(3)]).astype(np.float32),
        "anatomy": np.vstack([anatomy, np.zeros(anatomy.shape[1])], dtype=np.float16),
        "anatomy_globals": anatomy_globals,
        "beam_count": np.array(rules.beams),
        "cover": cover.astype(np.int16),
        "set_beams": set_beams.astype(np.int16),
        "set_members": members.astype(np.int8),
        "set_scores": scores.astype(np.float32),
        "whitening": _compute_whitening(rules.candidates, set_beams, members, errors[rows]),
        "equivalent_pairs": rng.permutation(_find_equivalent_pairs(members, scores))[:MAX_PAIR_COUNT].astype(np.int8),
    }


@torch.inference_mode()
def _compute_whitening(
    candidates: Candidates, beams: np.ndarray, members: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """Return the inverse Cholesky factor [sets, sets] of the baseline process's covariance of some scores.

    Their sets are `beams`[`members`], and `errors` [sets] are added to their noise.
    """
    parameters = ProcessParameters.from_vectors(encode_baseline_parameters()[None, int(candidates.coplanar)])
    directions, sets = torch.tensor(np.vstack([candidates.directions[beams], np.zeros(3)])), torch.tensor(members)[None]
    covariance = Covariance(KernelTables(parameters, directions[None]), sets).compute_covariances(sets)[0][0]
    covariance += LEVEL_SD**2 + torch.diag(parameters.score_noise**2 + torch.tensor(errors) ** 2)
    return torch.linalg.inv(torch.linalg.cholesky(covariance)).float().numpy()


def _find_equivalent_pairs(sets: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the ordered pairs [pairs, 2] of beams that complete one partial set of `sets` with near-best `scores`."""
    partial_sets, scores = remove_each_beam(sets), scores.repeat(sets.shape[1])
    _, groups = np.unique(hash_sets(np.zeros(len(partial_sets), dtype=int), partial_sets), return_inverse=True)
    best = np.full(len(groups), np.inf)
    np.minimum.at(best, groups, scores)
    is_good = (scores < best[groups] + EQUIVALENCE_MARGIN) & (np.bincount(groups)[groups] > 1)
    groups, beams = groups[is_good], sets.ravel()[is_good]
    return beams[np.argwhere((groups[:, None] == groups) & (beams[:, None] != beams))]
