"""The primal-dual step of Chambolle and Pock, with diagonal step sizes."""

import torch

from beamzero.fmo.solvers.splitting import Method, SaddleProblem, State


def apply_step(saddle: SaddleProblem, state: State) -> State:
    """Return `state` after a projected fluence step on `saddle` and a multiplier step at the extrapolated fluence."""
    fluence, multipliers = state
    gradient = saddle.compute_gradient(fluence, multipliers)
    descended = torch.addcdiv(fluence, gradient, saddle.majorant, value=-1).relu_()
    return [descended, saddle.update_multipliers(multipliers, torch.lerp(fluence, descended, 2.0))]


CHAMBOLLE_POCK = Method(apply_step, extra_states=0, check_every=32, dual_step_factor=1.0)
