"""Splits the games of a group into one episode for each task, for the replay buffer and for the game log."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from beamzero.agent.gaussian_process.evidence import Evidence
from beamzero.dose.geometry.beams import unpad_sets
from beamzero.game.beam_game import compute_payoff
from beamzero.networks.policy_value import INVERSE_STEP_COUNT
from beamzero.selfplay.algorithms.action_examples import EXAMPLE_FIELDS, SelfPlayEpisode
from beamzero.selfplay.algorithms.batching import Arrays
from beamzero.selfplay.algorithms.lockstep.opponents import Actions
from beamzero.selfplay.algorithms.lockstep.play import PlayedGroup
from beamzero.selfplay.algorithms.lockstep.supply import TaskGroup
from beamzero.selfplay.algorithms.task_examples import build_task_fields
from beamzero.selfplay.episode import Episode
from beamzero.selfplay.records.games import Direction, LoggedEpisode, LoggedGame, Move, SolvedSet


class PlayedEpisode(NamedTuple):
    episode: Episode  # for the replay buffer
    logged: LoggedEpisode  # for the game log
    metrics: dict[str, float]  # by TensorBoard tag


def split_episodes(
    group: TaskGroup, played: PlayedGroup, opponent_name: str, rng: np.random.Generator
) -> list[PlayedEpisode]:
    """Return the episodes of `group` from `played`. The log calls the opponents `opponent_name`, and `rng` samples."""
    table, task_count, episodes = played.table, len(group.tasks), []
    pause_tasks, traces, remainders = table.list_extrapolation_examples()
    example_rows = _group_rows(played.examples["task"], task_count)
    pause_rows = _group_rows(pause_tasks, task_count)
    action_rows = _group_rows(played.actions.players, len(played.opponent_tasks))
    evidence_rows = _group_rows(played.evidence.tasks, task_count)
    for index, (number, task, opponents) in enumerate(
        zip(group.numbers, group.tasks, _group_rows(played.opponent_tasks, task_count), strict=True)
    ):
        rules, count, best = task.rules, table.counts[index], played.best_entries[index]
        sets, scores, errors = (array[index, :count] for array in (table.sets, table.scores, table.errors))
        examples = {name: array[example_rows[index]] for name, array in played.examples.items()}
        actions = {player: Actions(*(field[action_rows[player]] for field in played.actions)) for player in opponents}
        is_full, anatomy = sets[:, rules.beams - 1] >= 0, played.anatomy[index, : len(rules.candidates)]
        full_sets = sets[is_full, : rules.beams], scores[is_full], errors[is_full]
        episode = SelfPlayEpisode(
            number=np.array(number),
            outcomes=np.full(len(opponents), scores[best], np.float32),
            scores=scores.astype(np.float32) if table.is_finite[index] else np.full(count, np.nan, np.float32),
            exploratory_pairs=_find_exploratory_pairs(examples, actions.values()),
            traces=traces[pause_rows[index]].astype(np.float16),
            remainders=remainders[pause_rows[index]].astype(np.float32),
            **build_task_fields(rules, *full_sets, task.cover, anatomy, played.anatomy_globals[index], rng),
            is_coplanar=np.array(rules.candidates.coplanar),
            **_build_evidence_fields(played.evidence.select_rows(evidence_rows[index]), rules.beams),
            **{name: examples[name] for name in EXAMPLE_FIELDS},
        )
        directions = [*zip(rules.candidates.gantry_deg.tolist(), rules.candidates.couch_deg.tolist(), strict=True)]
        fixed_moves = [Move(directions[beam], 1.0) for beam in rules.fixed]
        is_finished = table.is_finished[index, :count]
        games = [LoggedGame(opponent_name, fixed_moves + _list_moves(each, directions)) for each in actions.values()]
        free_beams = [beam for beam in sets[best, : rules.beams].tolist() if beam not in rules.fixed]
        games.append(LoggedGame("search", fixed_moves + [Move.from_search(directions[beam]) for beam in free_beams]))
        evaluated = zip(unpad_sets(sets), scores.tolist(), errors.tolist(), strict=True)
        solved = [SolvedSet([directions[beam] for beam in beams], *score) for beams, *score in evaluated]
        payoffs = compute_payoff(scores[best], played.opponent_scores[opponents])
        metrics = {"game/best_response_payoff": float(payoffs.mean()), "game/finished_share": float(is_finished.mean())}
        episodes.append(PlayedEpisode(episode, LoggedEpisode(number, task.logged, games, solved), metrics))
    return episodes


def _group_rows(owners: np.ndarray, owner_count: int) -> list[np.ndarray]:
    """Return the ascending indices in `owners` of each value below `owner_count`."""
    return np.split(owners.argsort(kind="stable"), np.bincount(owners, minlength=owner_count).cumsum()[:-1])


def _list_moves(actions: Actions, directions: list[Direction]) -> list[Move]:
    """Return the log entries of one player's `actions`. `directions` are those of the candidates."""
    moves = []
    for _, removed, added, probability, is_kept, is_explored, *_ in zip(
        *(field.tolist() for field in actions), strict=True
    ):
        leaving = directions[removed] if removed >= 0 else None
        if math.isnan(probability):
            moves.append(Move.from_search(directions[added], leaving))
        else:
            moves.append(Move(directions[added], probability, None, leaving, is_kept, is_explored))
    return moves


def _build_evidence_fields(evidence: Evidence, beam_count: int) -> Arrays:
    """Return the fields of `SelfPlayEpisode` that store `evidence`, of one task with `beam_count` beams."""
    return {
        "evidence_kinds": evidence.kinds.astype(np.int8),
        "evidence_sets": np.array([evidence.after, evidence.before], np.int16)[..., :beam_count].copy(),
        "evidence_values": np.array([evidence.values, evidence.errors, evidence.pairwise_values], np.float32),
    }


def _find_exploratory_pairs(examples: Arrays, opponents: Iterable[Actions]) -> np.ndarray:
    """Return `SelfPlayEpisode.exploratory_pairs` among `examples`, for the actions of each of `opponents`."""
    entries, pairs = examples["entry"].tolist(), []
    for actions in opponents:
        before, after, is_explored = (
            field[actions.is_kept] for field in (actions.before, actions.after, actions.is_explored)
        )
        for step in np.flatnonzero(is_explored):
            is_action = (examples["entry"] == before[step])[:, None] & (examples["action_entries"] == after[step])
            later = enumerate(after[step : step + INVERSE_STEP_COUNT].tolist(), 1)
            found = [(entries.index(entry), step_count) for step_count, entry in later if entry in entries]
            pairs += [(*action, *state) for action in np.argwhere(is_action)[:1] for state in found]
    return np.array(pairs, dtype=np.int16).reshape(-1, 4)
