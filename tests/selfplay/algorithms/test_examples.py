"""The examples of one episode, against the sets that it solved."""

import copy

import numpy as np
import pytest
import torch
from gaussian_process import PARAMETERS, compute_dense_covariance
from scipy.special import softmax
from small import make_train_config

from beamzero.agent.gaussian_process.evidence import ObservationKind
from beamzero.agent.network_evaluator import NetworkEvaluator
from beamzero.agent.solves.solvers import SINGLE_TASK
from beamzero.dose.geometry.beams import pad_rows, to_beam_set
from beamzero.dose.geometry.constraints import Constraints
from beamzero.mcts.config import TreeConfig
from beamzero.networks.checkpoint import DEFAULT_CHECKPOINT, Checkpoint
from beamzero.networks.extrapolation import ExtrapolationHead
from beamzero.networks.policy_value import NO_REMOVAL
from beamzero.selfplay.algorithms.inverse_loss import InverseBatch
from beamzero.selfplay.algorithms.lockstep.supply import TaskSupply
from beamzero.selfplay.algorithms.loss_functions import compute_t_nll
from beamzero.selfplay.algorithms.losses import compute_improved_policy
from beamzero.selfplay.algorithms.process_loss import ProcessBatch
from beamzero.selfplay.algorithms.self_play import SelfPlay
from beamzero.selfplay.algorithms.task_examples import LEVEL_SD
from beamzero.selfplay.cohorts import load_cohorts
from beamzero.selfplay.config import GameConfig
from beamzero.selfplay.records.games import get_direction
from beamzero.selfplay.solvers import EpisodeSolver, create_observer
from beamzero.selfplay.tasks import EpisodeAssignment
from beamzero.timing import StageTimer

CONSTRAINTS = {"simple": Constraints([[100, 160]], [20]), "separated": Constraints([[100, 160]], [20], 15)}
SEARCHES = {name: TreeConfig(name, considered=3, simulations=6) for name in ("gumbel", "puct")}


@pytest.fixture(scope="module", params=[("simple", "gumbel"), ("separated", "puct")], ids=str)
def played(request):
    """The second of two episodes in lockstep, which differ in their numbers of beams."""
    constraints, search = CONSTRAINTS[request.param[0]], SEARCHES[request.param[1]]
    game = GameConfig(games=6, exchanges=3, other_beams=[3], other_beams_share=0.5, vary_weights=False)
    config = make_train_config("unused", beams=5, candidates=90, constraints=constraints, game=game, search=search)
    cohorts, network = load_cohorts(config, print), Checkpoint.load(DEFAULT_CHECKPOINT).network
    (group,) = TaskSupply(cohorts.sampler).open_groups([EpisodeAssignment(cohorts.train[0], n) for n in (0, 1)])
    assert len({task.rules.beams for task in group.tasks}) == 2
    result = SelfPlay(config).collect_group(network, group, StageTimer())[1]
    task = cohorts.sampler.sample_task(cohorts.train[0].load_case(), 1)
    solved = {task.rules.candidates.index_of(each.directions_deg): each for each in result.logged.solved}
    return task, solved, network, result


def train_on_batch(network, batch, step_count):
    """Take `step_count` steps on the loss of `batch`, and return the loss before each."""
    optimiser, losses = torch.optim.Adam(network.parameters(), 0.003), []
    for _ in range(step_count):
        optimiser.zero_grad()
        losses.append(batch.compute_loss(network))
        losses[-1].backward()
        optimiser.step()
    return losses


def test_every_listed_move_is_legal_and_every_tried_one_has_its_solved_change(played):
    task, solved, _, result = played
    episode, rules, labelled = result.episode, task.rules, set()
    for row, move in np.argwhere(episode.action_mask):
        indices, leaving = episode.candidate_indices[row].tolist(), episode.removed_indices[row, move]
        before = to_beam_set(indices[: episode.selected_count[row]])
        rest = [beam for beam in before if leaving == NO_REMOVAL or beam != indices[leaving]]
        entering = indices[episode.added_indices[row, move]]
        assert entering in rules.next_beams(rest) and entering not in before and set(rules.fixed) <= set(rest)
        if episode.solved_mask[row, move]:
            labelled.add(after := to_beam_set([*rest, entering]))
            error = float(episode.score_errors[row, move])  # of a solve that may have been repeated since
            change = solved[after].score - solved[before].score
            assert episode.score_changes[row, move] == pytest.approx(change, abs=1e-6 + 10 * error)
    assert len(labelled) >= 0.6 * len(solved)
    assert (episode.value <= 0).all() and episode.value.min() < 0


def test_finished_scores_are_exact_and_extrapolated_ones_lie_within_a_few_errors(played):
    task, solved, _, _ = played
    scores, errors = np.transpose([(each.score, each.error) for each in solved.values()])
    misses = np.abs(scores - EpisodeSolver(task).score_sets([*solved]))
    assert errors.any() and misses[errors == 0].max() < 2e-3
    assert np.median((misses / np.maximum(errors, 1e-9))[errors > 0]) < 3


def test_the_log_replays_to_solved_sets_with_the_opponents_exact_probabilities(played):
    task, solved, network, result = played
    evaluator, ends = NetworkEvaluator(create_observer(task), network), []
    for game in result.logged.games:
        beams = ()
        for move in game.moves:
            (entering,), leaving = (
                task.rules.candidates.index_of([d] if d else []) for d in (move.direction_deg, move.leaving_deg)
            )
            after = to_beam_set({*beams, entering} - {*leaving})
            if game.player == "opponent" or len(after) == task.rules.beams:
                assert after in solved and not (move.kept and solved[after].error)
            if game.player == "opponent" and beams:
                predictions = evaluator.predict_actions(SINGLE_TASK, pad_rows([beams], task.rules.beams))
                action = beams.index(*leaving) if leaving else 0, predictions.candidates[0].tolist().index(entering)
                probability = (
                    0.75 * softmax(predictions.average[0])[action] + 0.25 / np.isfinite(predictions.average).sum()
                )
                assert (move.chance, move.repeats) == (pytest.approx(probability, rel=0.1), None)
                assert move.kept == (solved[after].score < solved[beams].score or not leaving)
            beams = after if move.kept else beams
        assert task.rules.permits(beams)
        ends += [solved[beams].score] * (game.player == "search")
    assert 6 * ends == pytest.approx(result.episode.outcomes.tolist())
    assert ends == [
        min(each.score for beams, each in solved.items() if len(beams) == task.rules.beams and not each.error)
    ]


def test_the_task_examples_hold_solved_sets_and_whiten_by_the_kernel_written_out_from_its_equations(played):
    task, solved, _, result = played
    episode, rules = result.episode, task.rules
    sets = episode.set_beams[episode.set_members].astype(int)
    scores, errors = np.transpose([(solved[s].score, solved[s].error) for s in map(to_beam_set, sets)])
    assert episode.set_scores == pytest.approx(scores, abs=1e-6)
    covariance = compute_dense_covariance(PARAMETERS, rules.candidates.gantry_deg[sets]) + LEVEL_SD**2
    whitened = (
        episode.whitening @ (covariance + np.diag(PARAMETERS.score_noise.item() ** 2 + errors**2)) @ episode.whitening.T
    )
    assert whitened == pytest.approx(np.eye(len(sets)), abs=1e-3)
    # The network's input says nothing of the search.
    observation = (observer := create_observer(task)).observe_anatomy(episode.set_beams[None]).observation
    assert episode.cover.tolist() == observer.covers[0].tolist()
    expected = observation.features[..., : episode.anatomy.shape[1]]
    assert episode.anatomy[observation.candidate_indices] == pytest.approx(expected, abs=0.01)


def test_the_extrapolation_head_learns_the_remaining_decreases(played):
    episode, head = played[3].episode, ExtrapolationHead()
    traces, remainders = torch.tensor(episode.traces).float(), torch.tensor(episode.remainders)
    assert len(remainders) > 5 and (remainders >= 0).all()
    optimiser, misses = torch.optim.Adam(head.parameters(), 0.01), []
    for _ in range(100):
        predicted, errors = head(traces)
        misses.append((predicted - remainders).abs().median().item())
        optimiser.zero_grad()
        compute_t_nll(predicted - remainders, errors).mean().backward()
        optimiser.step()
    assert misses[-1] < 0.7 * misses[0]


def test_the_evidence_holds_the_solved_scores_and_the_process_head_alone_learns_from_it(played):
    _, solved, network, result = played
    evidence, network = result.episode.get_evidence(), copy.deepcopy(network)
    scores = evidence.select_rows(evidence.kinds == ObservationKind.SCORE)
    assert set(evidence.kinds) == set(ObservationKind) and (np.diff(evidence.kinds) >= 0).all()
    assert scores.values == pytest.approx([solved[to_beam_set(beams)].score for beams in scores.after], abs=1e-6)
    losses = train_on_batch(network, ProcessBatch.from_episodes([result.episode]), 10)
    trained = {name.split(".")[0] for name, each in network.named_parameters() if each.grad is not None}
    assert losses[-1] < losses[0] - 0.05 and trained == {"process_head"}


def test_the_improved_policy_reweights_solved_actions_by_their_gains_and_others_by_the_mean_gain():
    logits, changes = torch.tensor([[0.1, 0.3, 0.4, 0.2]]).log(), torch.tensor([[-0.005, 0.005, 0, 0]])
    solved, mask = torch.tensor([[True, True, False, False], [True, True, True, False]])[:, None]
    weights = np.array([0.1, 0.3, 0.4, 0]) * np.exp([1, -1, 0.25 * 1 + 0.75 * -1, 0])
    assert compute_improved_policy(logits, changes, solved, mask)[0].numpy() == pytest.approx(weights / weights.sum())


def test_the_inverse_loss_learns_from_the_moves_that_the_log_calls_explored(played):
    task, _, network, result = played
    episode, rules, network = result.episode, task.rules, copy.deepcopy(network)
    logged = {move.direction_deg for game in result.logged.games for move in game.moves if move.explored and move.kept}
    assert len(episode.exploratory_pairs)
    for first, move, later, steps in episode.exploratory_pairs:
        entered = episode.candidate_indices[first, episode.added_indices[first, move]]
        assert get_direction(rules.candidates, entered) in logged
        assert steps > 1 or entered in episode.candidate_indices[later, : episode.selected_count[later]]
    losses = train_on_batch(network, InverseBatch.from_episodes([episode] * 4, np.random.default_rng(0)), 30)
    assert losses[-1] < 0.7 * losses[0] and network.feature_projection.weight.grad.any()


def test_an_opening_starts_both_players_from_solved_full_sets_and_is_logged_without_probabilities():
    game = GameConfig(exchanges=2, opening_share=1.0, vary_weights=False)
    config = make_train_config("unused", beams=4, candidates=36, constraints=CONSTRAINTS["simple"], game=game)
    cohorts, network = load_cohorts(config, print), Checkpoint.load(DEFAULT_CHECKPOINT).network
    (group,) = TaskSupply(cohorts.sampler).open_groups([EpisodeAssignment(cohorts.train[0], 0)])
    ((episode, logged, _),), rules = SelfPlay(config).collect_group(network, group, StageTimer()), group.tasks[0].rules
    finished = {rules.candidates.index_of(each.directions_deg) for each in logged.solved if not each.error}
    assert (episode.selected_count == 4).all() and all(map(rules.permits, finished))
    for moves in (each.moves for each in logged.games):
        assert rules.candidates.index_of([move.direction_deg for move in moves[:4]]) in finished
        assert [move.repeats for move in moves[:4]] == [None, 0, 0, 0] and all(move.leaving_deg for move in moves[4:])
    assert len(logged.games[0].moves) == 4 + 2
