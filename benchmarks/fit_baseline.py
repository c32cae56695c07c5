"""Fits the constants of `bayesian`, by the likelihood of its own solves, as training fits the network's heads.

    python -m beamzero.benchmarks.fit_baseline coplanar openkbp/train/pt_200 openkbp/train/pt_192 synthetic:500
    python -m beamzero.benchmarks.fit_baseline noncoplanar synthetic:lung:0 synthetic:liver:0 synthetic:brain:0

Give it training patients only. It prints the values for `networks/process_head.py` and `networks/extrapolation.py`.
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from beamzero.cases.cohort import load_case
from beamzero.networks.extrapolation import BASELINE_COEFFICIENTS, extrapolate_linearly
from beamzero.networks.process_head import PROXIMITY_TERM, ProcessParameters, encode_baseline_parameters
from beamzero.planning.attempt import Attempt
from beamzero.planning.config import GEOMETRIES, PlanConfig
from beamzero.planning.selectors.ablations import start_bayesian_agent
from beamzero.planning.task import PlanningInputs
from beamzero.selfplay.algorithms.loss_functions import compute_t_nll
from beamzero.selfplay.algorithms.process_loss import CompactEvidence

ITERATION_COUNT = 20


def minimise_loss(compute_loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """Return the minimiser of `compute_loss` that L-BFGS finds from `start`, and print the loss before and after."""
    values = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([values], max_iter=ITERATION_COUNT, line_search_fn="strong_wolfe")

    def evaluate_loss() -> float:
        optimiser.zero_grad()
        (loss := compute_loss(values)).backward()
        return loss.item()

    print(f"loss {optimiser.step(evaluate_loss):.3f} in use, {evaluate_loss():.3f} fitted")
    return values.detach()


def fit_constants(attempts: list[Attempt]) -> tuple[ProcessParameters, Tensor]:
    """Run `bayesian` on `attempts`, and return the process's parameters and the extrapolation's coefficients."""
    agents = [*map(start_bayesian_agent, attempts)]
    for attempt, agent in zip(attempts, agents, strict=True):
        attempt.spend_budget(agent)
    parts = [CompactEvidence.from_tasks([each.collect_evidence()], [each.table.game.directions[0]]) for each in agents]
    start = encode_baseline_parameters()[None, int(attempts[0].rules.candidates.coplanar)].double()
    vector = minimise_loss(lambda each: torch.stack([part.compute_loss(each) for part in parts]).mean(), start)
    _, *pauses = zip(*(agent.table.list_extrapolation_examples() for agent in agents), strict=True)
    features, remainders = (torch.tensor(np.concatenate(each)) for each in pauses)

    def compute_extrapolation_loss(coefficients: Tensor) -> Tensor:
        predicted, errors = extrapolate_linearly(features, coefficients)
        return compute_t_nll(predicted - remainders, errors).mean()

    coefficients = minimise_loss(compute_extrapolation_loss, torch.tensor(BASELINE_COEFFICIENTS).double())
    return ProcessParameters.from_vectors(vector), coefficients


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("geometry", choices=GEOMETRIES)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--budget", type=int, default=48, help="solves on each patient")
    arguments = parser.parse_args()
    config = PlanConfig(geometry=arguments.geometry, budget=arguments.budget)
    tasks = (PlanningInputs.from_case(load_case(source), config).build_task(config) for source in arguments.cases)
    parameters, coefficients = fit_constants([Attempt(task, config) for task in tasks])
    with np.printoptions(precision=3, suppress=False, floatmode="maxprec"):
        print("BASELINE_TERMS", torch.cat(parameters[:3])[:, : PROXIMITY_TERM.stop].T.numpy())
        print("BASELINE_SCALARS", torch.cat([parameters.moved_beams[0], *parameters[4:7]]).numpy())
        print("BASELINE_COEFFICIENTS", coefficients.numpy())


if __name__ == "__main__":
    main()
