"""Reads a run's game log into episodes. Their tasks are recreated and traced, but no set is solved."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from beamzero.cases.cohort import SYNTHETIC
from beamzero.dose.geometry.beams import BeamRules, BeamSet, to_beam_set
from beamzero.errors import InputError
from beamzero.networks.features import ANATOMY_NAMES
from beamzero.networks.storage import store_as
from beamzero.planning.task import Task
from beamzero.selfplay.algorithms.task_examples import TaskExamples, build_task_fields
from beamzero.selfplay.cohorts import Cohorts, list_patients
from beamzero.selfplay.records.game_log import read_games
from beamzero.selfplay.records.games import (
    Direction,
    LoggedEpisode,
    LoggedGame,
    LoggedProblem,
    LoggedTask,
    get_direction,
)
from beamzero.selfplay.solvers import create_observer
from beamzero.selfplay.streams import RandomStream
from beamzero.selfplay.tasks import PackedCase


@dataclass(frozen=True)
class OfflineEpisode(TaskExamples):
    """A logged episode as a game on the cover of its task. Beams are indices into the cover."""

    angles_deg: np.ndarray = store_as("angles_deg")  # [cover, 2] of the gantry and the couch
    full_sets: np.ndarray = store_as("ends")  # [sets, beams] as solved, but with each beam at the nearest in the cover
    full_scores: np.ndarray = store_as("end_scores")  # [sets] less their median
    # Of the games whose probabilities are exact, up to their last added beam:
    fixed: np.ndarray = store_as("fixed")  # [fixed beams]
    path_beams: np.ndarray = store_as("paths")  # [games, free beams] in the order added
    path_legal: np.ndarray = store_as("path_legal")  # [games, free beams, cover]
    path_probabilities: np.ndarray = store_as("path_chances")  # [games]
    path_scores: np.ndarray = store_as("path_scores")  # [games] relative to the equispaced set, as in the log


def load_offline_episodes(
    run_directory: str, cohorts: Cohorts, warn: Callable[[str], None]
) -> tuple[list[OfflineEpisode], list[str]]:
    """Return the newest episodes in the log of `run_directory` that fit the replay buffer, and their patients.

    The validation patients of `cohorts` are skipped. `warn` gets notes.
    """
    config, held_out = cohorts.sampler.config, set(list_patients(cohorts.validation))
    cases = {(case.patient, case.contours): case for case in cohorts.train}
    found: deque[tuple[LoggedProblem, LoggedEpisode, PackedCase]] = deque(maxlen=config.learner.reservoir)
    missing = 0
    for problem, episode in read_games(run_directory):
        if episode.task.patient not in held_out:
            if case := cases.get((episode.task.patient, episode.task.contours)) or _find_generated_case(episode.task):
                found.append((problem, episode, case))
            missing += case is None
    if not found:
        raise InputError(
            f"no game in {run_directory} is on a training patient of cases={config.cases}; give that run's cases="
        )
    if missing:
        warn(f"{missing} logged episodes are left out, as their patients are not among the training patients")
    warn(f"tracing the tasks of {len(found)} logged episodes")
    episodes = []
    for number, (problem, episode, case) in enumerate(found):
        rng = RandomStream.GAMES.create_generator(config.seed, number)
        episodes.append(_build_episode(problem.pose(episode.task, case.load_case()), episode, rng))
    return [episode for episode in episodes if len(episode.full_sets)], list_patients([case for _, _, case in found])


def _find_generated_case(task: LoggedTask) -> PackedCase | None:
    """Return the generated case of `task`, if it has one: the patient synthetic_liver_7 is synthetic:liver:7."""
    reference = ":".join(task.patient.replace("_", ":", 1).rsplit("_", 1))
    return PackedCase.from_reference(reference) if SYNTHETIC.fullmatch(reference) else None


def _build_episode(task: Task, episode: LoggedEpisode, rng: np.random.Generator) -> OfflineEpisode:
    """Convert the logged `episode` on `task`. `rng` samples the sets for the pairwise head."""
    rules, observer = task.rules, create_observer(task)
    indices = {get_direction(rules.candidates, beam): beam for beam in range(len(rules.candidates))}
    logged = {to_beam_set([indices[d] for d in solved.directions_deg]): solved for solved in episode.solved}
    scores = {beams: solved.score for beams, solved in logged.items()}
    cover = np.union1d(observer.covers[0], rules.fixed).astype(int)
    full = {beams: score for beams, score in scores.items() if len(beams) == rules.beams}
    full_sets = np.sort(rules.separation_deg[:, cover].argmin(axis=1)[sets := np.array(list(full))])
    full_scores, distinct = np.array(list(full.values())), np.diff(full_sets).all(axis=1)
    observation = observer.observe_anatomy(np.array([[*chain(*scores)]])).observation
    anatomy = np.zeros((len(rules.candidates), len(ANATOMY_NAMES)))
    anatomy[observation.candidate_indices] = observation.features[..., : len(ANATOMY_NAMES)]
    labels = sets, full_scores, np.array([logged[beams].error for beams in full])
    return OfflineEpisode(
        number=np.array(episode.number),
        outcomes=np.array([full_scores.min()], dtype=np.float32),
        scores=np.array(list(scores.values()), dtype=np.float32),
        angles_deg=np.array([get_direction(rules.candidates, beam) for beam in cover], dtype=np.float32),
        full_sets=full_sets[distinct].astype(np.int16),
        full_scores=(full_scores - np.median(full_scores))[distinct].astype(np.float32),
        **build_task_fields(rules, *labels, cover, anatomy, observation.global_features[0], rng),
        **_build_path_fields(rules, cover, episode.games, indices, scores),
    )


def _build_path_fields(
    rules: BeamRules,
    cover: np.ndarray,
    games: list[LoggedGame],
    indices: dict[Direction, int],
    scores: dict[BeamSet, float],
) -> dict[str, np.ndarray]:
    """Return the path fields of `OfflineEpisode` for those `games` that have exact probabilities and stay in `cover`.

    `indices` maps a direction to its candidate, and `scores` a solved set to its score.
    """
    fixed_count, free_count = len(rules.fixed), rules.beams - len(rules.fixed)
    exact_games = [game.moves[: rules.beams] for game in games if all(move.repeats is None for move in game.moves)]
    paths = np.array([[indices[move.direction_deg] for move in moves] for moves in exact_games], dtype=int)
    paths = paths.reshape(-1, rules.beams)
    probabilities = np.array([np.prod([m.chance for m in moves]) for moves in exact_games])
    covered = np.isin(paths, cover).all(axis=1)
    paths, probabilities = paths[covered], probabilities[covered]
    return {
        "fixed": cover.searchsorted(rules.fixed),
        "path_beams": cover.searchsorted(paths[:, fixed_count:]),
        "path_legal": np.stack(
            [rules.get_legal_mask(paths[:, : fixed_count + step])[:, cover] for step in range(free_count)], axis=1
        ),
        "path_probabilities": probabilities,
        "path_scores": np.array([scores[to_beam_set(line)] for line in paths], dtype=float),
    }
