"""The classical beam selectors. Each takes an `Attempt` and returns a beam set."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, compress, cycle, islice

import numpy as np

from beamzero.agent.search_state import MethodNotApplicableError
from beamzero.dose.geometry.beams import BeamRules, BeamSet, to_beam_set
from beamzero.fmo.angle_gradients import AngleDifferences
from beamzero.planning.attempt import Attempt

MAX_REPEAT_COUNT = 2000  # consecutive proposals that were solved before, after which annealing stops
GRADIENT_STEP_DEG, MIN_GRADIENT_STEP_DEG = 8.0, 2.0
MIN_SWEEP_GAIN = 0.005  # the fall in log J after which the opposed beams are worth another try
SPHERE_STEP_FACTOR = 2.0  # on the steps of annealing and gradient search, as candidates lie further apart there
LOCAL_STEPS_DEG = (180.0, 12.0, 6.0, 2.0, 24.0, 16.0, 8.0, 4.0)


def select_equispaced(attempt: Attempt) -> BeamSet:
    """Return the evenly spaced set that the rules of `attempt` permit."""
    return attempt.rules.equispaced()


def select_class_solution(attempt: Attempt) -> BeamSet:
    """Return the protocol's fixed set for the number of beams in `attempt`."""
    protocol, beams = attempt.task.setup.patient.protocol, attempt.rules.beams
    for angles_deg in protocol.class_solutions_deg:
        if len(angles_deg) == beams:
            return attempt.rules.nearest(attempt.rules.candidates.to_gantry_deg(np.array(angles_deg)))
    raise MethodNotApplicableError(
        f"protocol {protocol.name} lists no class solution of {beams} beams; see beamzero class-solution"
    )


def select_standard_set(attempt: Attempt) -> BeamSet:
    """Return the class solution for `attempt` if the protocol has one, and otherwise equispaced beams."""
    with suppress(MethodNotApplicableError):
        return select_class_solution(attempt)
    return attempt.rules.equispaced()


def run_random_search(attempt: Attempt) -> BeamSet:
    """Spend the budget of `attempt` on random sets, and return the best."""
    attempt.score([attempt.rules.random(attempt.rng) for _ in range(attempt.calls_left)])
    return attempt.best()


def run_exhaustive(attempt: Attempt) -> BeamSet:
    """Solve every set that the rules of `attempt` permit, and return the best."""
    rules = attempt.rules
    free, missing = rules.next_beams(rules.fixed), rules.beams - len(rules.fixed)
    attempt.require_calls(math.comb(len(free), missing))
    sets = (to_beam_set((*rules.fixed, *retained)) for retained in combinations(free, missing))
    attempt.score([beams for beams in sets if rules.permits(beams)])
    return attempt.best()


def run_column_generation(attempt: Attempt, start: BeamSet = ()) -> BeamSet:
    """Extend `start`, by default the fixed beams, with the beam that most violates the optimality conditions.

    This repeats until the set is full or no beam violates them.
    """
    rules, beams = attempt.rules, start or attempt.rules.fixed
    attempt.require_calls(rules.beams - max(len(beams), 1))
    while len(beams) < rules.beams:
        attempt.score([beams] if beams else [])
        legal = rules.next_beams(beams)
        prices = attempt.scorer.compute_prices(beams, legal, attempt.config.scaled_prices)
        if beams and not prices.any():
            break
        beams = to_beam_set((*beams, legal[prices.argmax()]))
    return beams


def run_greedy(attempt: Attempt) -> BeamSet:
    """Add the beam that lowers J most until the set is full, with one solve of `attempt` for each candidate."""
    rules, beams = attempt.rules, attempt.rules.fixed
    attempt.require_calls(sum(len(rules.next_beams(beams)) - step for step in range(rules.beams - len(beams))))
    while len(beams) < rules.beams:
        sets = [to_beam_set((*beams, beam)) for beam in rules.next_beams(beams)]
        beams = sets[attempt.score(sets).argmin()]
    return beams


def run_local_search(attempt: Attempt) -> BeamSet:
    """Run pattern search on `attempt`: try each beam opposed, then rotated both ways; restart at a local minimum."""
    rules, rng, current = attempt.rules, attempt.rng, _select_best_start(attempt)

    def generate_trials() -> Iterator[BeamSet]:
        """Yield neighbours of the set that is `current` at the time of each yield."""
        for step_deg in LOCAL_STEPS_DEG:
            for beam in rng.permutation([beam for beam in current if beam not in rules.fixed]):
                for angle_deg in rng.permutation([step_deg, -step_deg]):
                    if beam in current:
                        yield _rotate_beam(attempt, current, beam, angle_deg)

    for _ in range(attempt.config.budget):
        before, trials = attempt.score([current])[0], generate_trials()
        while attempt.calls_left and (batch := list(islice(trials, attempt.get_batch_size()))):
            current = _apply_improvements(attempt, current, batch)
        if not attempt.calls_left:
            break
        if attempt.objectives[current] == before:
            current = rules.random(rng)
    return attempt.best()


def run_gradient_search(attempt: Attempt) -> BeamSet:
    """Try each beam opposed, then follow the gradient of J; at a local minimum, move one beam of the best set far."""
    rules, rng, width, last_swept = attempt.rules, attempt.rng, attempt.get_batch_size(), None
    _select_best_start(attempt)
    for _ in range(attempt.config.budget):
        best, starts = attempt.best(), []
        movable = rng.permutation([beam for beam in best if beam not in rules.fixed])
        if not attempt.calls_left or not len(movable):
            break
        objectives = attempt.objectives
        if (
            last_swept is None
            or attempt.scorer.compute_relative_objective(objectives[last_swept], objectives[best]) > MIN_SWEEP_GAIN
        ):
            last_swept = best
            for first in range(0, len(movable), width):
                opposed = [_rotate_beam(attempt, best, b, 180) for b in movable[first : first + width] if b in best]
                best = _apply_improvements(attempt, best, opposed)
            starts.append(best)
        for beam in islice(cycle(beam for beam in movable if beam in best), width - len(starts)):
            starts.append(_rotate_beam(attempt, best, beam, rng.choice([180, rng.uniform(0, 360)])))
        _run_gradient_descent(attempt, starts)
    return attempt.best()


def _run_gradient_descent(attempt: Attempt, starts: list[BeamSet]) -> None:
    """Rotate all beams of each of `starts` against the gradient of J, halving a set's step after each failure."""
    steps_deg = dict.fromkeys(attempt.score_within_budget(starts), GRADIENT_STEP_DEG)
    while steps_deg and attempt.calls_left:
        gradients = zip(steps_deg.items(), attempt.scorer.estimate_batch_slopes(list(steps_deg)), strict=True)
        trials = [_step_along_gradient(attempt.rules, beams, each, step_deg) for (beams, step_deg), each in gradients]
        attempt.score_within_budget(trials)
        tried, steps_deg = zip(steps_deg.items(), trials, strict=True), {}
        for (beams, step_deg), trial in tried:
            if attempt.objectives.get(trial, math.inf) < attempt.objectives[beams]:
                steps_deg[trial] = step_deg
            elif step_deg / 2 >= MIN_GRADIENT_STEP_DEG:
                steps_deg[beams] = step_deg / 2


def _step_along_gradient(rules: BeamRules, beams: BeamSet, gradient: AngleDifferences, step_deg: float) -> BeamSet:
    """Return `beams` rotated against `gradient`, the beam with the largest derivative by `step_deg`."""
    candidates, (indices, ahead, behind, slopes) = rules.candidates, gradient
    steps_deg = step_deg * np.sign(slopes) * np.sqrt(np.abs(slopes) / np.abs(slopes).max(initial=1e-12))
    if candidates.coplanar:
        angles_deg = candidates.gantry_deg[list(beams)]
        angles_deg[indices] -= steps_deg
        return rules.nearest(angles_deg)
    directions = candidates.directions[list(beams)]
    tangents = candidates.directions[ahead] - candidates.directions[behind]
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
    np.subtract.at(directions, indices, np.radians(SPHERE_STEP_FACTOR * steps_deg)[:, None] * tangents)
    return rules.match_directions(directions / np.linalg.norm(directions, axis=1, keepdims=True))


def run_annealing(attempt: Attempt) -> BeamSet:
    """Run simulated annealing on `attempt`, with single-beam moves that shrink with the temperature."""
    config, rng, current = attempt.config.annealing, attempt.rng, _select_best_start(attempt)
    repeat_count, calls = 0, attempt.calls_left
    temperature = config.temperature * (attempt.config.budget / 128) ** 0.4
    first_step_deg = config.step_deg if attempt.rules.candidates.coplanar else SPHERE_STEP_FACTOR * config.step_deg
    while attempt.calls_left and repeat_count < MAX_REPEAT_COUNT and len(attempt.rules.fixed) < len(current):
        progress, trials = 1 - attempt.calls_left / calls, []
        for _ in range(attempt.get_batch_size()):
            beam = rng.choice([beam for beam in current if beam not in attempt.rules.fixed])
            angle_deg = rng.normal() * first_step_deg * (config.final_step_deg / config.step_deg) ** progress
            if rng.random() < config.jump_chance + repeat_count / 100:
                angle_deg += rng.choice([180, rng.uniform(0, 360)])
            trials.append(_rotate_beam(attempt, current, beam, angle_deg))
            repeat_count = repeat_count + 1 if trials[-1] in attempt.objectives else 0
        trials = attempt.score_within_budget(trials)
        changes = attempt.scorer.compute_relative_objective(attempt.score(trials), attempt.objectives[current])
        # Running out of new neighbours reheats, so that the budget is not spent standing still.
        accepted = changes < rng.exponential(size=len(trials)) * temperature * 0.1**progress * (1 + repeat_count / 20)
        current = _merge_moves(attempt, current, list(compress(trials, accepted)))
    return attempt.best()


def _apply_improvements(attempt: Attempt, beams: BeamSet, trials: list[BeamSet]) -> BeamSet:
    """Solve `trials`, each one exchange from the solved set `beams`, and apply the exchanges that lower J."""
    better = [s for s in attempt.score_within_budget(trials) if attempt.objectives[s] < attempt.objectives[beams]]
    return _merge_moves(attempt, beams, better)


def _merge_moves(attempt: Attempt, beams: BeamSet, accepted: list[BeamSet]) -> BeamSet:
    """Return the best combination of the `accepted` solved sets, each one exchange from `beams`.

    The gains of moving different beams nearly add up, so the best two moves are solved together, then the best three,
    and so on.
    """
    merged: list[BeamSet] = []
    for trial in sorted(accepted, key=attempt.objectives.__getitem__):
        previous = merged[-1] if merged else beams
        combined = to_beam_set({*previous} - ({*beams} - {*trial}) | {*trial} - {*beams})
        if attempt.rules.permits(combined):
            merged.append(combined)
    return min(attempt.score_within_budget(merged), key=attempt.objectives.__getitem__, default=beams)


def select_start_sets(attempt: Attempt) -> list[BeamSet]:
    """Return the start that `annealing.start` names or, for `best`, as many of three as `attempt` can solve."""
    start, rules = attempt.config.annealing.start, attempt.rules
    sets = [rules.equispaced()]
    if start != "equispaced" and attempt.calls_left >= rules.beams:
        sets.insert(0, run_column_generation(attempt))
    if start == "best":
        with suppress(MethodNotApplicableError):
            sets.append(select_class_solution(attempt))
    return [beams for beams in sets if len(beams) == rules.beams][: attempt.calls_left if start == "best" else 1]


def _select_best_start(attempt: Attempt) -> BeamSet:
    sets = select_start_sets(attempt)
    return sets[attempt.score(sets).argmin()]


def _rotate_beam(attempt: Attempt, beams: BeamSet, beam: int, angle_deg: float) -> BeamSet:
    """Return `beams` with `beam` replaced by the other legal candidate nearest to its rotation by `angle_deg`.

    Coplanar beams rotate with the gantry. Others take a random heading, or the couch would hardly ever move.
    """
    retained, candidates = [other for other in beams if other != beam], attempt.rules.candidates
    legal = attempt.rules.next_beams(retained)
    legal = attempt.rng.permutation(legal[legal != beam])  # to break ties at random
    if not len(legal):
        return beams
    heading_deg = 0.0 if candidates.coplanar else attempt.rng.uniform(0, 360)
    return to_beam_set((*retained, candidates.find_rotated(beam, angle_deg, legal, heading_deg)))
