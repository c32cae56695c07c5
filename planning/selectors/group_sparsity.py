"""Group sparsity, after O'Connor et al. (2018): optimise the fluence of all beams at once, and penalise using each.

FISTA with backtracking minimises f(x) + λ·Σ_b w_b·‖x_b‖^½ over x ≥ 0, where f is the fluence problem's objective and
x_b one beam's fluence. The penalty drives whole beams to zero. λ is moved until the requested number keep fluence.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from beamzero.agent.search_state import MethodNotApplicableError
from beamzero.dose.geometry.beams import BeamRules, BeamSet, to_beam_set
from beamzero.dose.influence import DoseOperator
from beamzero.fmo.objectives.smooth import build_smooth_objective
from beamzero.fmo.solvers.problem import Roughness, scale_to_prescription
from beamzero.planning.attempt import Attempt
from beamzero.planning.selectors.classical import run_column_generation

ZERO_THRESHOLD = 2 * math.sqrt(6) / 9  # of α, in `apply_proximal_operator`
STEP_GROWTH, MAX_BACKTRACK_COUNT, MAX_ROUND_COUNT = 1.03, 40, 60
MIN_SEPARATION_DEG = 10.0  # the candidates are thinned to this, as near-copies cost time and share one fluence
ITERATION_COUNT = 200  # of a round, after which beams without fluence are pruned
INITIAL_PENALTY_RATIO = 0.3  # of equispaced beams, over their objective; it sets the first λ
STRENGTH_GROWTH, MAX_ACTIVE_FRACTION = 1.15, 0.8  # λ grows by the first if more than the second of the beams remain


@torch.inference_mode()
def run_group_sparsity(attempt: Attempt) -> BeamSet:
    """Return the beams that keep their fluence. FISTA's iterations are not charged to the budget of `attempt`."""
    rules, scorer, setup = attempt.rules, attempt.scorer, attempt.task.setup
    if setup.family == "linear":
        raise MethodNotApplicableError("needs a smooth objective, which linear is not")
    equispaced = rules.equispaced()
    reference, equispaced_fluence = attempt.score([equispaced])[0], scorer.get_solution(equispaced).fluence
    fista = _Fista(attempt, equispaced_fluence.device)
    equispaced_penalty = fista.compute_penalties(np.array(equispaced), equispaced_fluence).sum()
    if not equispaced_penalty:  # every beam is fixed
        return equispaced
    strength, growth = float(INITIAL_PENALTY_RATIO * reference / equispaced_penalty), STRENGTH_GROWTH
    state = fista.create_iterate(_select_candidates(rules, MIN_SEPARATION_DEG, scorer.influence.capacity))
    for _ in range(MAX_ROUND_COUNT):
        if len(state.beams) <= rules.beams:
            break
        after = fista.run_iterations(state, strength, ITERATION_COUNT)
        if len(after.beams) < rules.beams:  # too far: go back, and come up more slowly
            growth = math.sqrt(growth)
            strength /= STRENGTH_GROWTH
            continue
        if len(after.beams) > MAX_ACTIVE_FRACTION * len(state.beams):
            strength *= growth
        state = after
    # Constraints may bar some active beams, which column generation then replaces.
    selected = list(rules.fixed)
    for beam in state.beams[np.argsort(-fista.compute_penalties(state.beams, state.fluence), kind="stable")]:
        if beam in rules.next_beams(selected):
            selected.append(beam)
    if attempt.calls_left > rules.beams - len(selected):
        beams = run_column_generation(attempt, to_beam_set(selected))
        attempt.score([beams])
    return attempt.best()


def apply_proximal_operator(fluence: Tensor, strength: Tensor) -> Tensor:
    """Return the x ≥ 0 that minimises ½‖x − `fluence`‖² + `strength`·‖x‖^½ for each beam of [1, beams, beamlets]."""
    clipped = fluence.clamp(min=0)
    alpha = strength / clipped.norm(dim=2).clamp(min=1e-20) ** 1.5
    root = 2 / math.sqrt(3) * torch.sin((torch.acos((3 * math.sqrt(3) / 4 * alpha).clamp(max=1)) + math.pi / 2) / 3)
    return clipped * torch.where(alpha > ZERO_THRESHOLD, 0.0, root.square())[..., None]


@dataclass(frozen=True)
class _Iterate:
    """FISTA's state on the active beams. Fluence is [1, beams, beamlets]."""

    beams: np.ndarray
    fluence: Tensor
    extrapolated: Tensor  # the point at which the next gradient is taken
    step: float
    momentum: float = 1.0


class _Fista:
    """Minimises the penalised objective over any of a task's beams."""

    def __init__(self, attempt: Attempt, device: torch.device) -> None:
        setup, scorer = attempt.task.setup, attempt.scorer
        self._influence, self._fixed = scorer.influence, attempt.rules.fixed
        self._objective = build_smooth_objective(setup.family, setup.patient, scorer.voxels, setup.weights, device)

    def create_iterate(self, beams: np.ndarray) -> _Iterate:
        """Return the initial iterate on the candidates `beams`, with uniform fluence."""
        operator = self._influence.build_operator(beams[None])
        flat = scale_to_prescription(operator, operator.aperture, self._objective.prescription_gy)
        return _Iterate(beams, flat, flat, 1 / float(operator.compute_column_energy(self._objective.curvature).max()))

    def compute_penalties(self, beams: np.ndarray, fluence: Tensor) -> np.ndarray:
        """Return w_b·‖x_b‖^½ [beams] for the `fluence` [1, beams, beamlets] of `beams`."""
        weights = self._compute_weights(beams, self._influence.build_operator(beams[None]))
        return (weights * fluence.norm(dim=2).sqrt())[0].cpu().numpy()

    def run_iterations(self, state: _Iterate, strength: float, iterations: int) -> _Iterate:
        """Advance `state` by `iterations` iterations at λ = `strength`, and drop the beams whose fluence is zero."""
        operator = self._influence.build_operator(state.beams[None])
        roughness = Roughness(operator, self._objective.smoothing)
        weights = self._compute_weights(state.beams, operator)

        def evaluate_objective(fluence: Tensor, dose_gy: Tensor) -> tuple[float, Tensor, Tensor]:
            (value, dual), rough = self._objective.evaluate(dose_gy), roughness.compute_gradient(fluence)
            return float(value + (rough * fluence).sum() / 2), dual, rough

        fluence, extrapolated, step, momentum = state.fluence, state.extrapolated, state.step, state.momentum
        dose_gy, extrapolated_gy = operator.compute_dose(fluence), operator.compute_dose(extrapolated)
        for _ in range(iterations):
            value, dual, gradient = evaluate_objective(extrapolated, extrapolated_gy)
            gradient += operator.apply_adjoint(dual)
            step *= STEP_GROWTH
            for _ in range(MAX_BACKTRACK_COUNT):
                trial = apply_proximal_operator(extrapolated - step * gradient, step * strength * weights)
                trial_gy, move = operator.compute_dose(trial), trial - extrapolated
                bound = value + float((move * (gradient + move / (2 * step))).sum())
                if evaluate_objective(trial, trial_gy)[0] <= bound + 1e-6 * abs(value):
                    break
                step /= 2
            previous, momentum = momentum, (1 + math.sqrt(1 + 4 * momentum**2)) / 2
            # Dose is linear in fluence, so the extrapolated point needs no product of its own.
            weight = (1 - previous) / momentum
            extrapolated, extrapolated_gy = trial.lerp(fluence, weight), trial_gy.lerp(dose_gy, weight)
            fluence, dose_gy = trial, trial_gy
        is_active = fluence[0].any(dim=1) | (weights[0] == 0)
        beams = state.beams[is_active.cpu().numpy()]
        return _Iterate(beams, fluence[:, is_active], extrapolated[:, is_active], step, momentum)

    def _compute_weights(self, beams: np.ndarray, operator: DoseOperator) -> Tensor:
        """Return w_b [1, beams] of `beams`. Without it, beams that need little fluence would be favoured."""
        in_target = (self._objective.prescription_gy > 0).float()
        open_gy = operator.apply_adjoint(in_target[None] / in_target.sum()).sum(dim=2)
        weights = (open_gy / operator.aperture.sum(dim=2).clamp(min=1).sqrt()).sqrt()
        weights[0, torch.as_tensor(np.isin(beams, self._fixed))] = 0
        return weights


def _select_candidates(rules: BeamRules, separation_deg: float, max_count: int) -> np.ndarray:
    """Extend the equispaced set by farthest-point sampling, to `max_count` beams or a spacing of `separation_deg`."""
    beams = list(rules.equispaced())
    gap_deg = np.where(rules.allowed, rules.separation_deg[beams].min(axis=0), 0)
    while len(beams) < max_count and gap_deg.max() >= (separation_deg if len(beams) > 4 * rules.beams else 1e-3):
        beams.append(int(gap_deg.argmax()))
        gap_deg = np.minimum(gap_deg, rules.separation_deg[beams[-1]])
    return np.sort(beams)
