import json

import numpy as np
import pytest
import torch
from phantoms import PENALTIES, SETS, make_cylinder_patient, make_phantom_scorer

from beamzero.benchmarks.release import limits, runs, solves
from beamzero.benchmarks.release.contestants import TreeRunner, run_interleaved
from beamzero.benchmarks.speed.scipy_solve import measure_scipy
from beamzero.fmo.solvers.problem import DoseProblem, Iterate
from beamzero.scripts.main import main

ROW = {"ours_s": 1.0, "baseline": None, "baseline_s": None}


class FakeSolverRunner:
    """A runner whose error is inversely proportional, and whose time is proportional, to `tightening`."""

    def __init__(self, optimum, error, seconds):
        self.optimum, self.error, self.seconds = optimum, error, seconds

    def send_request(self, function, batches, tightening, **_):
        scores = [self.optimum * (1 + self.error / tightening) for batch in batches for _ in batch]
        return {"seconds": self.seconds * tightening, "scores": scores, "scale": None, "iterations": 1}


@pytest.mark.parametrize(
    ("our_error", "tightening", "same"),
    [(1e-6, 2**-2.75, True), (6.5e-4, 2**-0.5, True), (9e-4, 1, True), (1.5e-3, 1.4**2, True), (1.0, 1.4**8, False)],
)
def test_our_tolerance_is_the_loosest_at_which_our_error_is_no_larger(our_error, tightening, same):
    work = solves.Workload("solves", [("a", [[[0.0], [2.0]]])])
    row = solves.compare_solves(work, FakeSolverRunner(5.0, our_error, 1.0), FakeSolverRunner(7.0, 1e-3, 6.0), "site")
    assert row["same_accuracy"] is same and row["tolerance_tightened_by"] == pytest.approx(tightening)
    assert row["ratio_at_default"] == 6 and row["baseline_s"] / row["ours_s"] == pytest.approx(6 / tightening)
    assert row["baseline_worst_error"] == pytest.approx(1e-3, rel=0.05)


def test_sides_alternate_and_each_returns_its_fastest_response():
    order, seconds = [], iter([4, 3, 1, 5])

    def run_job(side):
        order.append(side)
        return {"seconds": next(seconds)}

    assert run_interleaved("ab", [run_job], rounds=2) == [[{"seconds": 4}], [{"seconds": 1}]] and order == list("abba")


def test_each_release_scores_the_angles_of_both():
    class FakeSearchRunner:
        def __init__(self, chosen, sign):
            self.chosen, self.sign = chosen, sign

        def send_request(self, function, case, angles_deg=None, **_):
            if function == "search":
                return {"seconds": 1.0, "angles_deg": [self.chosen[case]]}
            return np.exp(self.sign * angles_deg[0])

    row = runs.compare_search(
        ["a", "b"], FakeSearchRunner({"a": 1, "b": 5}, 1), FakeSearchRunner({"a": 2, "b": 8}, -2), "site"
    )
    assert (row["log_j_difference"], row["standard_error"]) == pytest.approx((-2, 1))
    assert (row["baseline_judged_log_j_difference"], row["baseline_judged_standard_error"]) == pytest.approx((4, 2))


def test_the_driver_runs_in_the_requested_tree(tmp_path, capfd):
    (tmp_path / "beamzero").mkdir()
    (tmp_path / "beamzero" / "__init__.py").write_text("raise SystemExit('the other tree')")
    with TreeRunner(tmp_path) as release:
        with pytest.raises(RuntimeError, match="the other tree"):
            release.run_plan("synthetic")
        with pytest.raises(RuntimeError, match="failed in score"):
            release.send_request("score")
    assert "the other tree" in capfd.readouterr().err


def test_the_driver_solves_with_the_current_tree():
    with TreeRunner() as ours:
        solved = ours.send_request("solve", case="synthetic", batches=[[[0, 72, 144, 216, 288]]], full=True)
        assert solved["scores"] == [ours.send_request("score", case="synthetic", angles_deg=[0, 72, 144, 216, 288])]


def test_scipy_is_stopped_at_each_target():
    scorer = make_phantom_scorer(make_cylinder_patient(PENALTIES), "penalty")
    (optimum,), sets = scorer.score(SETS[:1]), np.array(SETS[:1])
    problem = DoseProblem(scorer.influence.build_operator(sets), scorer.solver.objective)
    start = scorer.get_initial_fluence(sets, problem.operator)
    arguments = problem, Iterate.from_fluence(problem, start).scale, start
    (tight_s, loose_s), evaluations = measure_scipy(*arguments, [1.001 * optimum, 1.1 * optimum])
    assert loose_s < tight_s
    assert measure_scipy(*arguments, [1.1 * optimum])[1] < evaluations < measure_scipy(*arguments, [0.99 * optimum])[1]


def test_an_iterations_operations_lie_between_its_gains_and_its_dense_blurs():
    operator = make_phantom_scorer(make_cylinder_patient(PENALTIES), "penalty").influence.build_operator(
        np.array(SETS[:1])
    )
    pairs, (across, up) = 3 * operator.compute_dose(torch.zeros_like(operator.aperture)).numel(), operator.grid.shape
    dense = 3 * sum(len(blur.across) * up * (across + len(blur.up)) for blur in operator.blurs.parts)
    flop, read_bytes, held_bytes = limits.estimate_cost(operator)
    assert 3 * pairs < flop / 4 < 3 * pairs + dense and 20 * pairs < held_bytes == read_bytes / 2


def test_rows_are_chosen_and_those_that_lack_the_release_are_left_out(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(limits, "measure_iteration", lambda case, label: {"name": case, "case": label} | ROW)
    options = ["bench", "suite=release", f"peers={tmp_path}", f"out={tmp_path}/bench.json"]
    assert main([*options, "rows=[plan,limits]"]) == 0 and "make peers" in " ".join(capsys.readouterr().err.split())
    (row,) = json.loads((tmp_path / "bench.json").read_text())
    assert row["name"] == "synthetic:2000000" and row["cpu"]
    assert main([*options, "rows=[all]"]) == main([*options, "search_count=0"]) == 2
