"""The sums over sets, and the Gaussian process, against their equations written out."""

from functools import partial
from itertools import combinations

import numpy as np
import pytest
import torch
from gaussian_process import PARAMETERS, compute_dense_covariance, compute_inner_products, compute_similarity
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from beamzero.agent.descent import ExchangeModel
from beamzero.agent.gaussian_process.evidence import Evidence, ObservationKind
from beamzero.agent.gaussian_process.kernel import KernelTables
from beamzero.agent.gaussian_process.posterior import LEVEL_SD, MIN_NOISE, REFERENCE_SD, Posterior, Regression
from beamzero.agent.pairwise import score_pairwise_exchanges, sum_pairs, sum_rows
from beamzero.dose.geometry.beams import BeamRules, pad_rows, unpad_sets
from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.geometry.constraints import Constraints
from beamzero.game.beam_game import BeamGame, replace_beams
from beamzero.networks.process_head import ProcessParameters, encode_baseline_parameters
from beamzero.selfplay.algorithms.process_loss import CompactEvidence

ANGLES_DEG = np.arange(180) * 2.0
RING, PHASES, CENTRE = Candidates.from_gantry_angles(ANGLES_DEG), np.radians(ANGLES_DEG), [10, 45, 80, 120, 150]
GAME = BeamGame([BeamRules(RING, 5, Constraints())])
TABLES = KernelTables(PARAMETERS, torch.tensor(GAME.directions))
# Beams prefer some angles and repel one another.
TRUTH = 0.004 * (np.sin(3 * PHASES)[:, None] + np.sin(3 * PHASES)) + 0.005 * np.cos(2 * (PHASES[:, None] - PHASES))


def score_sets(table, sets):
    return np.array([table[np.ix_(beams, beams)].sum() for beams in unpad_sets(np.asarray(sets))])


def to_tables(*tables):
    return torch.tensor(np.pad(tables, [(0, 0), (0, 1), (0, 1)]))


def build_evidence(kind, after, before=None, errors=0.0, task=0):
    """Return exact observations of TRUTH, of which the pairwise head predicts 30%."""
    before = np.full_like(after, -1) if before is None else np.broadcast_to(before, after.shape)
    values = score_sets(TRUTH, after) - score_sets(TRUTH, before)
    evidence = Evidence.from_values(kind, np.full(len(after), task), after, before, values, errors)
    return evidence._replace(pairwise_values=0.3 * values)


def build_derivatives(beams, task=0):
    sides = (replace_beams(beams, np.arange(len(beams)), (beams + step) % 180) for step in (2, -2))
    return build_evidence(ObservationKind.DERIVATIVE, *sides, task=task)


def build_posterior(*parts, tables=TABLES):
    return Posterior(tables, tables.proximity[:, 0] + to_tables(0.3 * TRUTH), Evidence.concatenate_rows(*parts))


def test_sums_over_sets_and_their_exchanges_are_those_written_out_and_skip_padding():
    tables = np.random.default_rng(0).normal(size=(2, 9, 9))
    tables, sets = tables + tables.swapaxes(1, 2), np.array([[[3, 5, -1], [0, 8, 7]], [[1, 2, 4], [6, -1, -1]]])
    arguments = to_tables(*tables)[:, None], torch.tensor(sets)
    rows, sums = sum_rows(*arguments)[:, 0, :, :-1], sum_pairs(*arguments)[:, 0]
    exchanges = score_pairwise_exchanges(arguments[0][:, 0], arguments[1])
    for task, index in np.ndindex(2, 2):
        beams = sets[task, index]
        assert rows[task, index].numpy() == pytest.approx(tables[task, beams[beams >= 0]].sum(axis=0))
        assert sums[task, index].item() == pytest.approx(score_sets(tables[task], [beams])[0])
        expected = score_sets(tables[task], replace_beams(beams, *np.indices((3, 9)).reshape(2, -1)))
        assert exchanges[task, index, :, :-1].flatten().numpy() == pytest.approx(expected)


def test_descent_obeys_the_rules_and_reaches_the_enumerated_optimum_of_each_task():
    ring, rng = Candidates.from_gantry_angles(np.arange(18) * 20), np.random.default_rng(2)
    game = BeamGame([BeamRules(ring, 4, Constraints([[100, 160]], [20], 40)), BeamRules(ring, 3, Constraints())])
    tables = rng.normal(size=(2, 18, 18))
    tables, starts = tables + tables.swapaxes(1, 2), game.sample_full_sets(30, rng)
    model = ExchangeModel(game, partial(score_pairwise_exchanges, to_tables(*tables)), torch.device("cpu"))
    minima, scores = model.find_local_minima(starts.tasks, starts.sets)
    for task, rules in enumerate(game.rules):
        rows, permitted = starts.tasks == task, [*filter(rules.permits, combinations(range(18), rules.beams))]
        assert {*unpad_sets(minima[rows]), *unpad_sets(starts.sets[rows])} <= set(permitted)
        assert scores[rows] == pytest.approx(score_sets(tables[task], minima[rows]))
        assert scores[rows].min() == pytest.approx(score_sets(tables[task], permitted).min())


def test_scores_and_then_derivatives_reduce_the_posterior_error():
    sets, errors = CENTRE + np.random.default_rng(3).integers(-6, 7, (130, 5)), []
    for count in (1, 30):
        posterior = build_posterior(
            build_evidence(ObservationKind.SCORE, sets[:30]), *map(build_derivatives, sets[:count])
        )
        mean, sd = posterior.predict_scores(np.zeros(130, dtype=int), sets)
        errors.append(np.std((mean - score_sets(TRUTH, sets))[30:]))
        assert sd[:30].mean() < 0.5 * sd[30:].mean()
    assert errors[1] < errors[0] < 0.7 * np.std(score_sets(TRUTH, sets))


@pytest.mark.parametrize(("beam_count", "forbidden"), [(5, []), (20, [[60, 358]])])
def test_the_mean_over_all_exchanges_is_the_posterior_mean(beam_count, forbidden):
    game = BeamGame([BeamRules(RING, beam_count, Constraints(forbidden))])
    tasks, sets, _ = game.sample_full_sets(8, np.random.default_rng(4))
    posterior = build_posterior(build_evidence(ObservationKind.SCORE, sets), build_derivatives(sets[1]))
    _, quick = ExchangeModel(game, posterior.score_exchanges, torch.device("cpu")).score_exchanges(tasks[:1], sets[:1])
    indices, added = np.nonzero(quick[0].isfinite().numpy())
    expected, _ = posterior.predict_scores(0 * added, replace_beams(sets[0], indices, added))
    assert np.ptp(quick[0, indices, added].numpy() - expected) < 2e-5  # it sums in single precision


@pytest.mark.parametrize("prediction_count", [0, 3])
def test_the_posterior_and_the_likelihood_are_those_of_the_joint_normal(prediction_count):
    sets = CENTRE + np.random.default_rng(5).integers(-5, 6, (9, 5))
    sets[::2, 0] += 90  # opposed
    rows, added, sd = (np.array(each)[:prediction_count] for each in ([0, 0, 2], [30, 110, 112], [1.0, 3.0, 9.0]))
    errors, sd, scale = np.array([0, 0, 0, 0, 0.002, 0.01]), sd * REFERENCE_SD, 3 if prediction_count else 1
    predictions = build_evidence(ObservationKind.PREDICTION, replace_beams(sets[0], rows, added), sets[0], sd)
    parts = predictions, build_evidence(ObservationKind.SCORE, sets[:6], errors=errors), build_derivatives(sets[0])
    evidence = Evidence.concatenate_rows(*parts)

    every = np.concatenate([sets, predictions.after, parts[2].after, parts[2].before])
    picks = np.eye(len(every))
    seen, unseen = np.concatenate([picks[9:-10] - picks[0], picks[:6], picks[-10:-5] - picks[-5:]]), picks[6:9]
    joint = scale**2 * compute_dense_covariance(PARAMETERS, ANGLES_DEG[every]) + LEVEL_SD**2
    proximity = PARAMETERS.amplitudes[0, 5].item() * compute_inner_products(PARAMETERS, 5, ANGLES_DEG[every]).diagonal()
    mean = proximity + 0.3 * score_sets(TRUTH, every)
    shared = np.eye(prediction_count)
    for term, beams in ((6, sets[0, rows]), (7, added)):
        shared += compute_similarity(PARAMETERS, term, ANGLES_DEG[beams, None], ANGLES_DEG[beams])
    noise = scale * np.repeat([PARAMETERS.score_noise.item(), PARAMETERS.difference_noise.item()], [6, 5])
    observed = seen @ joint @ seen.T + MIN_NOISE**2 * np.eye(len(seen))
    observed += block_diag(np.outer(sd, sd) * shared, np.diag(noise**2 + np.pad(errors, (0, 5)) ** 2))
    gain = unseen @ joint @ seen.T @ np.linalg.inv(observed)

    actual_mean, actual_sd = build_posterior(evidence).predict_scores(np.zeros(3, dtype=int), sets[6:])
    assert actual_mean == pytest.approx(unseen @ mean + gain @ (evidence.values - seen @ mean), abs=1e-6)
    assert actual_sd**2 == pytest.approx(np.diag(unseen @ joint @ unseen.T - gain @ seen @ joint @ unseen.T), rel=1e-3)
    regression = Regression(TABLES, evidence)
    densities = -regression.whitened.square() / 2 - regression.cholesky.diagonal(0, 1, 2).log() - np.log(2 * np.pi) / 2
    assert densities.sum().item() == pytest.approx(multivariate_normal(seen @ mean, observed).logpdf(evidence.values))


def test_a_task_has_the_same_posterior_in_a_batch_of_other_sizes_and_parameters():
    rng, vectors = np.random.default_rng(6), encode_baseline_parameters()
    small, large = pad_rows(CENTRE[:3] + rng.integers(-5, 6, (5, 3)), 5), CENTRE + rng.integers(-5, 6, (9, 5))
    parts = [
        build_evidence(ObservationKind.SCORE, large, task=0),
        build_evidence(ObservationKind.SCORE, small[:3], task=1),
    ]
    parts.insert(
        0, build_evidence(ObservationKind.PREDICTION, replace_beams(large[0], *np.array([[1], [60]])), large[0], 0.01)
    )
    tables = KernelTables(ProcessParameters.from_vectors(vectors), torch.tensor(GAME.directions.repeat(2, axis=0)))
    together = build_posterior(*parts, build_derivatives(large[0]), tables=tables)
    alone = build_posterior(build_evidence(ObservationKind.SCORE, small[:3])).predict_scores(
        np.zeros(2, int), small[3:]
    )
    assert np.array(together.predict_scores(np.ones(2, int), small[3:])) == pytest.approx(np.array(alone), abs=1e-7)


def test_the_loss_recovers_the_amplitude_that_generated_the_scores():
    rng, vector = np.random.default_rng(7), encode_baseline_parameters()[1:]
    sets = np.sort(CENTRE + rng.integers(-12, 13, (80, 5)))
    scores = rng.multivariate_normal(np.zeros(80), 9 * compute_dense_covariance(PARAMETERS, ANGLES_DEG[sets]))
    evidence = build_evidence(ObservationKind.SCORE, sets)._replace(values=scores, pairwise_values=np.zeros(80))
    compact, is_amplitude = CompactEvidence.from_tasks([evidence], GAME.directions), torch.zeros_like(vector)
    is_amplitude[:, :15:3] = 1
    losses = {factor: compact.compute_loss(vector + np.log(factor) * is_amplitude) for factor in (1 / 3, 1, 3, 9)}
    assert min(losses, key=losses.get) == 3
