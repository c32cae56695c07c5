"""Compares a whole seven-beam plan of the TG119 phantom with pyRadPlan's, in CPU time and in quality.

Both programs get the same voxels, beamlets and objective, so either dose engine can score both fluences.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar

import beamzero
from beamzero.benchmarks.timing import Row, make_row
from beamzero.cases.case import Case
from beamzero.cases.geometry.structure import Grid, Structure
from beamzero.delivery.traced import TracedBeams
from beamzero.fmo.scorer import Scorer

PEER_SCRIPT = Path(__file__).parents[1] / "peers" / "pyradplan_peer.py"
MACHINE = PEER_SCRIPT.with_name("pyradplan_6mv.yaml")
ANGLES_DEG = (0, 52, 102, 154, 206, 258, 308)
SPACING_MM, PRESCRIPTION_GY = 5.0, 50.0
# The objective that pyRadPlan ships: by mask, the weight on the mean squared excess over a dose in Gy.
TERMS = {"OuterTarget": (1000.0, PRESCRIPTION_GY), "Core": (300.0, 25.0), "BODY": (100.0, 30.0)}
TARGET = "OuterTarget"  # its deficit counts too
NAMES = {"OuterTarget": "PTV", "Core": "Core", "BODY": "Remainder"}  # in our case
THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"
)  # fmt: skip
Arrays = dict[str, np.ndarray]


def measure_plan(peer_python: Path) -> list[Row]:
    """Return the rows of the dose influence and of the whole plan. `peer_python` runs pyRadPlan, which has the phantom.

    Both sides compile their kernels before they are timed.
    """
    phantom = _run_peer(peer_python, "phantom")
    case, options = build_case(phantom), {"protocol": build_protocol(), "machine": str(MACHINE)}
    beamzero.score_angles(case, ANGLES_DEG[:1], sequence=False, shift_mm=0, **options)  # type: ignore[arg-type]
    start_s = time.process_time()
    plan = beamzero.score_angles(case, ANGLES_DEG, sequence=False, shift_mm=0, **options)  # type: ignore[arg-type]
    plan_s, start_s = time.process_time() - start_s, time.process_time()
    traced = TracedBeams(Scorer(plan.task.setup, full=True), plan.beams)
    dose_s = time.process_time() - start_s

    beam, across, up = np.nonzero(traced.apertures)
    beams = {
        "gantry_deg": np.array(plan.angles_deg)[beam],
        "centres_mm": np.array([traced.grid.get_centres_mm(0)[across], traced.grid.get_centres_mm(1)[up]]),
        "isocentre_mm": plan.patient.isocentre_mm,
        "fluence": traced.to_maps(plan.fluence)[traced.apertures],
    }
    peer, maps = _run_peer(peer_python, "plan", beams), np.zeros(traced.apertures.shape)
    maps[traced.apertures] = peer["fluence"]
    with torch.inference_mode():
        our_doses_gy = plan.dose_gy / plan.normalisation, traced.compute_dose_gy(traced.whole, maps)
    for dose_gy, objective in ((our_doses_gy[0], plan.objective), (peer["doses_gy"][1], peer["objective"])):
        np.testing.assert_allclose(compute_objective(dose_gy, phantom), objective, rtol=1e-3)  # one objective for both
    quality = {
        f"{planner}_plan_on_{engine}_dose": score_dose(dose_gy, phantom)
        for engine, doses_gy in (("our", our_doses_gy), ("peer", peer["doses_gy"]))
        for planner, dose_gy in zip(("our", "peer"), doses_gy, strict=True)
    }
    name, peer_dose_s = f"pyRadPlan {peer['version']}", float(peer["dose_s"])
    details = {"beamlets": len(beam), "solver": str(peer["solver"]), **quality}
    details["baseline_converged_s"] = peer_dose_s + float(peer["converged_s"])
    return [
        make_row("influence", "TG119", dose_s, name, peer_dose_s),
        make_row("tg119_plan", "TG119", plan_s, name, peer_dose_s + float(peer["solve_s"]), **details),
    ]


def build_case(phantom: Arrays) -> Case:
    """Return the case of `phantom`, which has `hu`, `origin_mm` and the disjoint masks of TERMS."""
    grid = Grid(phantom["hu"].shape, (SPACING_MM,) * 3, tuple(phantom["origin_mm"].tolist()))
    structures = {NAMES[name]: Structure.from_voxels(grid, np.flatnonzero(phantom[name])) for name in TERMS}
    body = np.any([phantom[name] for name in TERMS], axis=0)
    return Case("TG119", grid, structures, np.ascontiguousarray(body), np.ascontiguousarray(phantom["hu"]))


def build_protocol() -> dict[str, Any]:
    """Return the protocol whose J is `compute_objective`. Its penalties have a factor of ½."""
    structures: dict[str, Any] = {
        NAMES[name]: {"penalties": [{"type": "overdose", "dose_gy": dose_gy, "weight": 2 * weight}]}
        for name, (weight, dose_gy) in TERMS.items()
    }
    target = structures[NAMES[TARGET]]
    target |= {"role": "target", "prescription_gy": PRESCRIPTION_GY}
    target["penalties"].append(target["penalties"][0] | {"type": "underdose"})
    return {"name": "TG119", "fractions": 25, "skin_crop_mm": 0, "smoothing": 0, "structures": structures}


def compute_objective(dose_gy: np.ndarray, phantom: Arrays) -> float:
    """Return the sum of TERMS for the volume `dose_gy`."""
    total = 0.0
    for name, (weight, level_gy) in TERMS.items():
        excess_gy = dose_gy[phantom[name]] - level_gy
        total += weight * float(np.mean((excess_gy if name == TARGET else excess_gy.clip(0)) ** 2))
    return total


def score_dose(dose_gy: np.ndarray, phantom: Arrays) -> dict[str, float]:
    """Return the objective of `dose_gy` at its best scale, and TG119's metrics with the target's D95 at 50 Gy.

    Neither depends on the engine's calibration.
    """
    dose_gy = dose_gy * (PRESCRIPTION_GY / np.percentile(dose_gy[phantom[TARGET]], 5))
    objective = minimize_scalar(lambda scale: compute_objective(scale * dose_gy, phantom), bounds=(0.5, 1.5)).fun
    return {
        "objective": float(objective),
        "target_d10_gy": float(np.percentile(dose_gy[phantom[TARGET]], 90)),
        "core_d10_gy": float(np.percentile(dose_gy[phantom["Core"]], 90)),
    }


def _run_peer(python: Path, command: str, inputs: Arrays | None = None) -> Arrays:
    """Run `command` of the peer's script with `inputs`, and return the arrays that it saves."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("out.npz", "in.npz")[: 2 if inputs else 1]]
        if inputs:
            np.savez(paths[1], allow_pickle=False, **inputs)
        environment = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")  # idle threads would add CPU time
        arguments = [str(each) for each in (python, PEER_SCRIPT, command, *paths)]
        finished = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
        if finished.returncode:
            raise RuntimeError(f"pyRadPlan failed under {python}:\n{finished.stderr[-2000:]}")
        with np.load(paths[0]) as arrays:
            return dict(arrays)
