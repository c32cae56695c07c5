"""How far a network's choices move under changes that no beam can affect.

    python -m beamzero.benchmarks.steadiness all.pt inverse.pt

The measure is the total variation distance between its policies over the exchanges of an equispaced set, before and
after the change: the share of its choices that would differ.
"""

from __future__ import annotations

import argparse
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from beamzero.agent.solves.solvers import SINGLE_TASK
from beamzero.cases.case import Case
from beamzero.cases.cohort import load_case
from beamzero.cases.geometry.structure import Structure
from beamzero.evaluation.results import compute_bootstrap_interval
from beamzero.networks.checkpoint import Checkpoint
from beamzero.planning.attempt import Attempt
from beamzero.planning.config import PlanConfig
from beamzero.planning.selectors.learned import create_evaluator
from beamzero.planning.task import PlanningInputs, Task

SITES = ("lung", "oesophagus", "liver", "brain")
NOISE_HU, DISTANT_VOXELS, FIRST_SEED = 40.0, 1500, 900_000
CONFIG = PlanConfig()


def variants(case: Case, rng: np.random.Generator) -> dict[str, Task]:
    """The task, and the same with each change. The goals keep their first weights, so that those do not change."""

    def posed(changed: Case) -> Task:
        return PlanningInputs.from_case(changed, CONFIG).build_task(CONFIG, tuned=False)

    assert case.hu is not None
    task, inside = posed(case), np.flatnonzero(case.body)
    along_mm = np.abs(case.grid.compute_points_mm(inside)[:, 2] - task.setup.patient.isocentre_mm[2])
    distant = Structure.from_voxels(case.grid, inside[along_mm.argsort()[-DISTANT_VOXELS:]])
    return {
        "": task,
        "CT noise": posed(replace(case, hu=(case.hu + rng.normal(0, NOISE_HU, case.hu.shape)).astype(case.hu.dtype))),
        "voxel sample": replace(task, setup=replace(task.setup, sample_seed=1)),
        "distant organ": posed(replace(case, structures=case.structures | {"Pancreas": distant})),
    }


def choices(task: Task, checkpoints: list[Checkpoint]) -> np.ndarray:
    """[checkpoints, beams, candidates]."""
    attempt, chances = Attempt(task, CONFIG), np.zeros((len(checkpoints), task.rules.beams, len(task.rules.candidates)))
    for own, attempt.checkpoint in zip(chances, checkpoints, strict=True):
        predictions = create_evaluator(attempt).predict_actions(SINGLE_TASK, np.array([task.rules.equispaced()]))
        own[:, predictions.candidates[0]] = softmax(predictions.policy[0])
    return chances


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", nargs=2)
    parser.add_argument("--patients", type=int, default=24)
    given = parser.parse_args()
    checkpoints, moved = [*map(Checkpoint.load, given.checkpoints)], []
    for number in range(given.patients):
        case = load_case(f"synthetic:{SITES[number % len(SITES)]}:{FIRST_SEED + number}")
        tasks = variants(case, np.random.default_rng(number))
        before, *after = (choices(task, checkpoints) for task in tasks.values())
        moved.append(np.abs(after - before).sum(axis=(2, 3)) / 2)
    for change, (first, second) in zip(list(tasks)[1:], 100 * np.transpose(moved, (1, 2, 0)), strict=True):
        low, high = compute_bootstrap_interval(second - first)
        print(f"{change}: {first.mean():.1f}% and {second.mean():.1f}%, a difference of {low:+.1f} to {high:+.1f}")


if __name__ == "__main__":
    main()
