"""Plans the TG119 phantom in pyRadPlan, with the objectives that it ships for it. Times are CPU seconds.

Run by the peer's own interpreter:

    python pyradplan_peer.py phantom OUT.npz         # the CT and the disjoint masks on the dose grid, [x, y, z]
    python pyradplan_peer.py plan OUT.npz BEAMS.npz  # its plan on the beamlets in BEAMS.npz
"""

import sys
import time
from importlib.metadata import version
from unittest.mock import patch

import numpy as np
import SimpleITK as sitk
from pyRadPlan import PhotonPlan, calc_dose_influence, fluence_optimization, generate_stf, load_tg119
from pyRadPlan.optimization.problems._nonlin_fluence import NonLinearFluencePlanningProblem
from pyRadPlan.stf.generators._externalbeam import StfGeneratorExternalBeamRayBixel

SPACING_MM = 5.0  # of the voxels and the beamlets
TOLERANCE = 0.01  # a solver is timed until its objective is within this fraction of the lowest that L-BFGS-B reaches
MAX_ITERATIONS = 500


def load_phantom():
    """Return the CT and the structures, resampled to the dose grid."""
    ct, structures = load_tg119()
    ct = ct.resample_to_grid(ct.grid.resample(dict.fromkeys("xyz", SPACING_MM)))
    return ct, structures.apply_overlap_priorities().resample_on_new_ct(ct)


def save_phantom(path):
    ct, structures = load_phantom()
    masks = {voi.name: sitk.GetArrayFromImage(voi.mask).T > 0 for voi in structures.vois}
    np.savez(path, hu=sitk.GetArrayFromImage(ct.cube_hu).T, origin_mm=ct.origin, **masks)


def compute_influence(ct, structures, beams, stride=1):
    """Return the plan, steering information and influence of every `stride`-th beamlet of `beams`, and the seconds."""
    angles_deg = np.unique(beams["gantry_deg"])
    plan = PhotonPlan(machine="Generic", num_of_fractions=1)
    plan.prop_stf = {"gantry_angles": angles_deg, "couch_angles": 0 * angles_deg, "bixel_width": SPACING_MM}
    plan.prop_stf["iso_center"] = np.tile(beams["isocentre_mm"], (len(angles_deg), 1))
    plan.prop_dose_calc = {"dose_grid": ct.grid, "ignore_outside_densities": True}  # as in BeamZero

    def get_ray_positions_mm(_, beam):
        across_mm, up_mm = beams["centres_mm"][:, beams["gantry_deg"] == beam["gantry_angle"]][:, ::stride]
        return np.array([across_mm, 0 * across_mm, up_mm])

    with patch.object(
        StfGeneratorExternalBeamRayBixel, "_generate_ray_positions_in_isocenter_plane", get_ray_positions_mm
    ):
        steering = generate_stf(ct, structures, plan)
    start_s = time.process_time()
    influence = calc_dose_influence(ct, structures, steering, plan)
    return plan, steering, influence, time.process_time() - start_s


def optimise_fluence(ct, structures, steering, influence, plan, solver, max_iterations):
    """Return the fluence that `solver` finds, and the seconds and the objective at each evaluation, [evaluations]."""
    evaluate, history = NonLinearFluencePlanningProblem._objective_function, []

    def record_objective(problem, fluence):
        value = evaluate(problem, fluence)
        history.append((time.process_time() - start_s, float(value)))
        return value

    plan.prop_opt = {"solver": solver, "max_iter": max_iterations, "display": False}
    with patch.object(NonLinearFluencePlanningProblem, "_objective_function", record_objective):
        start_s = time.process_time()
        result = fluence_optimization(ct, structures, steering, influence, plan)
    return result.fluence, *np.array(history).T


def save_plan(path, beams_path):
    beams, (ct, structures) = dict(np.load(beams_path)), load_phantom()
    compute_influence(ct, structures, beams, stride=1000)  # compiles the kernels
    plan, steering, influence, dose_s = compute_influence(ct, structures, beams)
    problem = ct, structures, steering, influence, plan
    fluence, seconds, objectives = optimise_fluence(*problem, "scipy", MAX_ITERATIONS)
    threshold = (1 + TOLERANCE) * objectives.min()
    index = int(np.argmax(objectives <= threshold))
    # An iteration of IPOPT costs at least one evaluation, so with more than these it is the slower solver.
    _, ipopt_seconds, ipopt_objectives = optimise_fluence(*problem, "ipopt", index)
    solvers = [
        (seconds[index], "L-BFGS-B"),
        *((each, "IPOPT") for each in ipopt_seconds[ipopt_objectives <= threshold]),
    ]
    matrix = influence.physical_dose.flat[0]
    doses_gy = [(matrix @ each).reshape(ct.size[::-1]).T for each in (beams["fluence"], fluence)]
    np.savez(
        path,
        version=version("pyRadPlan"),
        dose_s=dose_s,
        solve_s=min(solvers)[0],
        solver=min(solvers)[1],
        converged_s=seconds[-1],
        objective=objectives.min(),
        fluence=fluence,
        doses_gy=doses_gy,
    )


if __name__ == "__main__":
    {"phantom": save_phantom, "plan": save_plan}[sys.argv[1]](*sys.argv[2:])
