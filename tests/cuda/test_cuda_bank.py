"""A bank of different tasks on the GPU, against each task's own scorer on the CPU."""

from functools import partial

import numpy as np
import pytest
from emulated_gpu import REAL, SETTINGS, count_launches_and_waits
from small import make_train_config

from beamzero.agent.solves.solvers import BankGroup, ScorerGroup
from beamzero.dose.fidelity import Fidelity
from beamzero.dose.geometry.beams import pad_rows
from beamzero.fmo import bank
from beamzero.fmo.config import FmoConfig
from beamzero.fmo.solvers.lbfgs import BatchDescent
from beamzero.fmo.solvers.problem import NotConverged
from beamzero.game.beam_game import BeamGame
from beamzero.networks.config import NetworkConfig
from beamzero.networks.features import ANATOMY_NAMES
from beamzero.networks.policy_value import PolicyValueNetwork
from beamzero.selfplay.algorithms.lockstep import supply
from beamzero.selfplay.algorithms.lockstep.play import LockstepGames
from beamzero.selfplay.algorithms.lockstep.supply import TaskGroup, TaskSupply, prepare_anatomy
from beamzero.selfplay.cohorts import load_cohorts
from beamzero.selfplay.config import GameConfig
from beamzero.selfplay.tasks import EpisodeAssignment, PackedCase
from beamzero.timing import StageTimer

FIDELITY = Fidelity(20, 500, 10, 1e-4)
TASKS, SETS, EMPTY = np.arange(3), pad_rows([(0, 4, 8), (1, 6), (2, 7, 9)], 4), np.full((3, 4), -1)


def open_groups(device, references, settings=None, **changes):
    """Return the configuration and the groups of the tasks 0, 1, ... of `references`. Two tasks share an anatomy."""
    defaults = {"game": GameConfig(tasks_per_anatomy=2, vary_anatomy=False), "beams": 4}
    fmo = FmoConfig(**{"search": FIDELITY} | SETTINGS[device] | (settings or {}))
    sampler = load_cohorts(config := make_train_config("unused", fmo=fmo, **defaults | changes), print).sampler
    cases = map(PackedCase.from_reference, references)
    return config, TaskSupply(sampler).open_groups([*map(EpisodeAssignment, cases, range(len(references)))])


def open_solver(device, **settings):
    """Return the solver of tasks that differ in objective, voxel count and beamlet grid."""
    return open_groups(device, ["synthetic:0", "synthetic:0", "synthetic:liver:1"], settings)[1][0].solver


@pytest.fixture(scope="module")
def expected():
    """The scorers' solver, and the scores of SETS."""
    solver = open_solver("cpu")
    return solver, solver.evaluate_sets(TASKS, SETS, EMPTY, np.inf).trace[:, -1]


def test_paused_and_warm_solves_end_at_the_scores_and_features_that_the_cpu_gives(expected, monkeypatch):
    monkeypatch.setattr(bank, "MIN_GPU_DROP_COUNT", 1)
    solver, (reference, scores) = open_solver("cuda"), expected
    assert isinstance(solver, BankGroup) and isinstance(reference, ScorerGroup)
    first, second = (solver.evaluate_sets(TASKS[rows], SETS[rows], EMPTY[rows], 8) for rows in ([0, 1, 2], [2, 0]))
    assert first.iteration_counts.tolist() == [8] * 3 and second.iteration_counts.tolist() == [16] * 2
    assert second.trace[:, :2].tolist() == first.trace[[2, 0], 2:].tolist() and (np.diff(second.trace) < 0).all()
    finished = solver.evaluate_sets(TASKS, SETS, EMPTY, np.inf)
    assert finished.is_finished.all() and not first.is_finished.any() and finished.iteration_counts.min() > 16
    assert finished.trace[:, -1] == pytest.approx(scores, abs=1e-3)

    children = pad_rows([(0, 4, 8, 10), (1, 6, 9), (2, 7, 8, 9)])
    warm, cold = (each.evaluate_sets(TASKS, children, SETS, np.inf).trace for each in (solver, reference))
    assert warm == pytest.approx(cold, abs=1e-3)

    tasks, states = np.array([0, 1, 2, 2]), np.vstack([SETS, EMPTY[:1]])
    candidates = pad_rows([[*state[state >= 0], *np.setdiff1d(np.arange(12), state)] for state in states])
    found, observed = (each.observe_sets(tasks, states, candidates, True) for each in (solver, reference))
    assert found.global_features == pytest.approx(observed.global_features, abs=0.1)
    anatomy_count = len(ANATOMY_NAMES)
    assert found.features[..., :anatomy_count] == pytest.approx(observed.features[..., :anatomy_count], abs=2e-3)
    assert np.abs(found.features - observed.features).mean() < 0.01
    assert np.abs(found.exchange_features - observed.exchange_features)[states >= 0].mean() < 0.05


def test_the_derivatives_of_a_bank_are_those_of_the_cpu():
    references, found = ["synthetic:0", "synthetic:0", "synthetic:liver:1"], []
    for device in ("cpu", "cuda"):
        solver = open_groups(device, references, candidates=90, geometry="coplanar")[1][0].solver
        solver.evaluate_sets(TASKS, sets := np.where(SETS < 0, -1, 7 * SETS), EMPTY, np.inf)
        rows, differences = solver.estimate_differences(TASKS, sets)
        found.append(np.array([rows, *differences]))
    assert found[0].shape == (5, 8) and found[1] == pytest.approx(found[0], rel=0.05, abs=2e-3)


def test_a_bank_that_does_not_converge_raises():
    with pytest.raises(NotConverged, match="in 4 iterations"):
        open_solver("cuda", max_iterations=4).evaluate_sets(TASKS, SETS, EMPTY, np.inf)


def test_a_large_group_is_split_into_banks_by_field_size(monkeypatch):
    monkeypatch.setattr(supply, "MIN_BANK_TASK_COUNT", 2)
    references = ["synthetic:head_and_neck:0"] * 2 + ["synthetic:0"] * 2
    assert [group.numbers for group in open_groups("cuda", references)[1]] == [[2, 3], [0, 1]]


def test_tasks_that_no_bank_takes_get_scorers_on_the_gpu():
    _, (group,) = open_groups("cuda", ["synthetic:0"], {"solver": "admm"})
    assert isinstance(group.solver, ScorerGroup)


@pytest.mark.skipif(REAL, reason="only the emulation counts launches")
def test_a_turn_has_as_many_launches_and_waits_for_256_tasks_as_for_16(monkeypatch):
    """Every solve is made to finish after 20 iterations, as a batch otherwise runs until its slowest has."""

    def run_fixed_block(descent, run_block=BatchDescent.run_block):
        state = run_block(descent)
        descent.is_converged.fill_(descent.iteration_count >= 20)
        return state

    monkeypatch.setattr(BatchDescent, "run_block", run_fixed_block)
    game = GameConfig(tasks_per_anatomy=4, vary_anatomy=False)
    config = make_train_config("unused", game=game, beams=1, fmo=FmoConfig(Fidelity(50, 100, 20, 0.1), device="cuda"))
    anatomy = prepare_anatomy(load_cohorts(config, print).sampler, (PackedCase.from_reference("synthetic:0"), 0))
    network, counts = PolicyValueNetwork(NetworkConfig(4, 1)).to("cuda"), []
    for task_count in (16, 256):
        tasks, residents = (each * (task_count // 4) for each in (anatomy.descriptions, anatomy.tasks))
        rules, covers = zip(*((task.rules, task.cover) for task in tasks), strict=True)
        group = TaskGroup([*range(task_count)], tasks, BankGroup(BeamGame(rules), residents, covers, config.fmo))
        games = LockstepGames(group, config, network, StageTimer(), uses_prices=False)
        turn = partial(games.agent.play_turn, np.zeros(task_count), np.full(task_count, np.inf))
        counts.append([*map(count_launches_and_waits, (partial(games.opponents.play_turn, 0), turn))])
    assert counts[0] == counts[1] and np.min(counts) > 0
