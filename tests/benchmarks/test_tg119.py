"""The comparison with pyRadPlan gives both programs one objective."""

import numpy as np
import pytest

import beamzero
from beamzero.benchmarks.speed import tg119


def create_phantom():
    """Return a water cube with a target, and a core that touches it."""
    target, core, body = np.zeros((3, 16, 16, 16), dtype=bool)
    target[6:10, 5:8, 6:10], core[7:9, 8:10, 6:10], body[2:14, 2:14, 2:14] = True, True, True
    masks = {"OuterTarget": target, "Core": core, "BODY": body & ~target & ~core}
    return masks | {"hu": np.where(body, 0.0, -1000.0), "origin_mm": np.zeros(3)}


def test_the_protocol_has_the_peers_objective_and_scores_ignore_the_calibration():
    phantom = create_phantom()
    options = {"protocol": tg119.build_protocol(), "machine": str(tg119.MACHINE), "sequence": False, "shift_mm": 0}
    plan = beamzero.score_angles(tg119.build_case(phantom), [0, 120], **options)
    assert tg119.compute_objective(plan.dose_gy / plan.normalisation, phantom) == pytest.approx(plan.objective, 1e-4)
    assert tg119.score_dose(7 * plan.dose_gy, phantom)["objective"] == pytest.approx(plan.objective, 1e-3)


def test_the_objective_counts_the_targets_deficit_and_only_the_excess_elsewhere():
    phantom = create_phantom()
    assert tg119.compute_objective(np.full((16, 16, 16), 27.0), phantom) == 1000 * 23**2 + 300 * 2**2
