"""Turns observed states and the sets evaluated one action from them into the examples of `SelfPlayEpisode`."""

import numpy as np

from beamzero.agent.solves.solve_table import ABSENT, SolveTable
from beamzero.dose.geometry.beams import hash_sets
from beamzero.game.beam_game import DISCOUNT, count_beams
from beamzero.game.set_batch import rank_in_groups
from beamzero.networks.features import ANATOMY_NAMES, Observation
from beamzero.networks.policy_value import NO_REMOVAL
from beamzero.selfplay.algorithms.batching import Arrays

# Of one example. Few directions, resampled for each, are fast and stop the network from relying on their spacing.
DIRECTION_COUNT, ACTION_COUNT, MAX_SOLVED_COUNT = 44, 32, 20


def compute_state_values(table: SolveTable) -> np.ndarray:
    """Return [tasks, entries]: the discounted sum of the score changes along the best line from each set in `table`."""
    values, tasks = np.zeros_like(table.scores), np.arange(len(table.counts))
    for entry in reversed(range(table.counts.max())):  # a set comes after its parent
        parents = tasks, table.parents[:, entry]
        returns = table.scores[:, entry] - table.scores[parents] + DISCOUNT * values[:, entry]
        values[parents] = np.minimum(values[parents], returns)
    return values


def build_examples(
    table: SolveTable,
    tasks: np.ndarray,
    states: np.ndarray,
    observation: Observation,
    searched: np.ndarray,
    values: np.ndarray,
    rng: np.random.Generator,
) -> list[Arrays]:
    """Return batches of examples, by field name, from the `observation` of `states` of `tasks`.

    Every action that `table` has evaluated is in one example, so a state has several if it has many. `searched` holds
    the keys of the states that the agent searched from, and `values` is `compute_state_values` of `table`.
    """
    if observation.features.shape[1] < DIRECTION_COUNT:
        observation, narrow = Observation.allocate_states(len(states), states.shape[1], DIRECTION_COUNT), observation
        observation.assign_states(np.arange(len(tasks)), narrow)
    game, batches, state_entries = table.game, [], table.find_entries(tasks, states)
    legal = game.get_legal_actions(tasks, states, observation.candidate_indices)
    entries = np.where(legal, table.find_action_entries(tasks, states, observation.candidate_indices), ABSENT)
    is_evaluated, is_full, sizes = entries != ABSENT, game.is_full(tasks, states), count_beams(states)
    is_searched = np.isin(hash_sets(tasks, states), searched)
    state_rows, rows, columns = np.nonzero(is_evaluated)
    found = tasks[state_rows], entries[state_rows, rows, columns]
    # The empty set has no score, so first beams are compared with their mean.
    counts = np.bincount(state_rows, minlength=len(tasks))
    means = np.bincount(state_rows, table.scores[found], len(tasks)) / np.maximum(counts, 1)
    baselines = np.where(sizes > 0, table.get_scores(tasks, states), means)
    is_best = (rank_in_groups(state_rows, table.scores[found]) == 0) & is_searched[state_rows]
    is_best &= (table.scores[found] < baselines[state_rows]) | ~is_full[state_rows]
    best_entries = np.full(len(tasks), ABSENT)
    best_entries[state_rows[is_best]] = found[1][is_best]
    parts, ranks = np.divmod(rank_in_groups(state_rows, rng.random(len(rows))), MAX_SOLVED_COUNT)
    for part in range(parts.max(initial=-1) + 1):
        members, in_part = np.flatnonzero(counts > part * MAX_SOLVED_COUNT), parts == part
        local_rows, indices = members.searchsorted(state_rows[in_part]), np.arange(len(members))[:, None]
        candidates = observation.candidate_indices[members]
        priorities = np.where(candidates >= 0, rng.random(candidates.shape) + legal[members].any(axis=1), -1)
        priorities[np.arange(candidates.shape[1]) < sizes[members, None]] = priorities[local_rows, columns[in_part]] = 3
        sampled = np.sort(np.argsort(-priorities)[:, :DIRECTION_COUNT])
        # Evaluated actions come first, and then other legal ones among the sampled directions.
        is_open = np.take_along_axis((legal & ~is_evaluated)[members], sampled[:, None], axis=2)
        keys = np.where(is_open, MAX_SOLVED_COUNT + rng.random(is_open.shape), np.inf)
        positions = (sampled[local_rows] == columns[in_part, None]).argmax(axis=1)
        keys[local_rows, rows[in_part], positions] = ranks[in_part]
        actions = keys.reshape(len(members), -1).argsort()[:, :ACTION_COUNT]
        removed, added = np.divmod(actions, DIRECTION_COUNT)
        action_keys, owners = keys[indices, removed, added], members[:, None]
        is_listed, is_solved = action_keys < np.inf, action_keys < MAX_SOLVED_COUNT
        is_exchange, action_columns = is_listed & is_full[owners], sampled[indices, added]
        labels = tasks[owners], np.where(is_solved, entries[owners, removed, action_columns], ABSENT)
        exchange_features = observation.exchange_features[owners, removed, action_columns] * is_exchange[..., None]
        features = observation.features[owners, sampled, len(ANATOMY_NAMES) :]
        arrays = {
            "candidate_indices": candidates[indices, sampled].astype(np.int16),
            "features": (features * (candidates[indices, sampled] >= 0)[..., None]).astype(np.float16),
            "global_features": observation.global_features[members],
            "selected_count": sizes[members],
            "removed_indices": np.where(is_exchange, removed, NO_REMOVAL).astype(np.int8),
            "added_indices": (added * is_listed).astype(np.int8),
            "exchange_features": exchange_features.astype(np.float16),
            "action_mask": is_listed,
            "solved_mask": is_solved,
            "score_changes": ((table.scores[labels] - baselines[owners]) * is_solved).astype(np.float32),
            "score_errors": table.errors[labels].astype(np.float16),
            "played_mask": is_solved & (labels[1] == best_entries[owners]),
            "has_value": (has_value := (is_searched & is_full)[members]),
            "value": (values[tasks[members], state_entries[members]] * has_value).astype(np.float32),
            "task": tasks[members],
            "entry": state_entries[members],
            "action_entries": labels[1],
        }
        batches.append(arrays)
    return batches
