"""Encodes a patient once, as beam's-eye statistics at each node of a ring of angles.

Only open-field doses are ray-traced; no beamlet is formed and no fluence optimised. Structures enter through
the objective's own weights and limits, so the features mean the same under every protocol.
"""

import numpy as np
import torch
from numba import njit
from scipy import ndimage

from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.raytrace import RayTracer
from beamzero.fmo.objectives.smooth import build_smooth_objective
from beamzero.fmo.scorer import Setup
from beamzero.fmo.voxels import choose_voxels
from beamzero.networks.dose_estimates import BLURS, estimate_doses_gy
from beamzero.threads import map_in_parallel

NODE_COUNT = 60  # nodes, evenly spaced in the patient's frame
NODE_ANGLES_DEG = np.arange(NODE_COUNT) * 360 / NODE_COUNT
VOXEL_COUNT, RAY_MM, PIXEL_MM = 12_000, 8.0, (6.0, 15.0)
SHALLOW_MM = 15.0
# In the order that trained networks read them. `_compute_statistics` says what each means.
STATISTIC_NAMES = (
    "target_depth", "target_depth_spread", "shallow_target",
    "aperture_area", "aperture_edges",
    "demand", "demand_squared", "demand_variation",
    "unmet_in_targets", "unmet_with_organs", "unmet_with_tissue",
    "organ_strain", "tissue_strain", "demand_through_organs", "demand_through_tissue", "organ_strain_in_target_rays",
    *(f"{blur}_{name}" for blur in BLURS for name in ("raising_gain", "lowering_gain", "edge_gain", "gradient")),
)  # fmt: skip
STATISTIC_COUNT = len(STATISTIC_NAMES)
FEATURE_COUNT = 2 * STATISTIC_COUNT


def encode_anatomy(setup: Setup) -> np.ndarray:
    """Return the features [nodes, FEATURE_COUNT] of `setup`: the centred logs of STATISTIC_NAMES, then their means.

    Mirroring the patient left to right reverses the ring and changes nothing else.
    """
    patient, cpu = setup.patient, torch.device("cpu")
    sample = choose_voxels(patient, VOXEL_COUNT, setup.sample_seed)
    objective = build_smooth_objective(setup.family, patient, sample, setup.weights, cpu)
    prescription, curvature = objective.prescription_gy.numpy(), objective.curvature.numpy()
    gradients = objective.evaluate(torch.from_numpy(estimate_doses_gy(patient, sample.voxels, list(BLURS))))[1].numpy()
    target = prescription > 0
    organ = np.zeros_like(target)
    for name, part in sample.parts.items():
        organ[part] = name in patient.drawn and name not in patient.targets
    tissue = ~target & ~organ
    # Scaling all weights or all doses alike changes no choice of angles.
    voxel_weights = curvature / max(curvature[target].sum(), 1e-12)
    gradients = gradients / max(curvature @ prescription, 1e-12)
    level = prescription / prescription.max()
    strain = np.maximum(gradients[2], 0)
    fields = [voxel_weights * level, voxel_weights * level**2, strain * organ, strain * tissue, *gradients]
    fields += [np.where(part, voxel_weights, 0) for part in (target, organ, tissue)]
    powers = np.array([1, 0, 1, 1, 1, 1, 1, 2, 2, 2])  # of the open-field dose that multiplies each field
    values = np.ascontiguousarray(np.stack(fields, axis=1), dtype=np.float32)

    machine = setup.machine
    tracer = RayTracer(patient.density, patient.grid, patient.isocentre_mm, machine.sad_mm)
    points = np.ascontiguousarray(
        (patient.grid.compute_points_mm(sample.voxels) - patient.isocentre_mm).T, dtype=np.float32
    )
    depth_dose = sum(kernel.compute_depth_dose(np.arange(1000.0)) for kernel in machine.kernels)
    extent_mm = np.hypot(*points[:2, target]).max(), np.abs(points[2, target]).max()
    across, up = (2 * int(1.2 * r / size + 2) for r, size in zip(extent_mm, PIXEL_MM, strict=True))
    images, in_target = np.zeros((NODE_COUNT, across, up, len(fields)), dtype=np.float32), np.flatnonzero(target)

    def trace_node(node: int) -> np.ndarray:
        """Fill the image of `node`, and return the depths of the targets' voxels."""
        view = tracer.trace_view(BeamFrame(NODE_ANGLES_DEG[node]), points, RAY_MM)
        dose = view.magnification**2 * np.take(depth_dose, view.depth_mm.astype(int), mode="clip")
        _project_points(view.across_mm / PIXEL_MM[0], view.up_mm / PIXEL_MM[1], dose, values, powers, images[node])
        return view.depth_mm[in_target]

    depths = np.array(map_in_parallel(trace_node, range(NODE_COUNT)), dtype=float)
    named = _compute_statistics(images, depths, voxel_weights[target])
    statistics = np.log(np.stack([named[name] for name in STATISTIC_NAMES], axis=1))
    mean = statistics.mean(axis=0)
    return np.concatenate([statistics - mean, np.broadcast_to(mean, statistics.shape)], axis=1).astype(np.float32)


def _compute_statistics(images: np.ndarray, depths_mm: np.ndarray, voxel_weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return positive arrays [nodes] by name, from `images` [nodes, across, up, fields] and the targets' `depths_mm`.

    `depths_mm` is [nodes, voxels], and `voxel_weights` [voxels] sums to 1. A pixel is a ray of the open field;
    `networks.features` defines its demand, strain and energy.
    """
    fields = np.moveaxis(images, 3, 0)
    demand, prescribed, organ_strain, tissue_strain, *gradients, on_target, on_organs, on_tissue = fields
    in_aperture = demand > 0
    energy = on_target + on_organs + on_tissue + 1e-4 * on_target.max()

    def sum_aperture(image: np.ndarray, floor: float = 1e-6) -> np.ndarray:
        return np.sum(np.where(in_aperture, image, 0), axis=(1, 2), dtype=float) + floor

    def compute_unmet_demand(counted_energy: np.ndarray) -> np.ndarray:
        """Return the part of the prescription that this beam alone would not deliver, if its rays were independent."""
        return np.maximum(sum_aperture(prescribed - demand**2 / (counted_energy + 1e-9)), 0) + 3e-3

    mean_mm = depths_mm @ voxel_weights
    statistics = {
        "target_depth": mean_mm + 5,
        "target_depth_spread": np.sqrt(np.square(depths_mm - mean_mm[:, None]) @ voxel_weights) + 5,
        "shallow_target": (depths_mm < SHALLOW_MM).astype(np.float32) @ voxel_weights + 0.05,  # share in the build-up
        "aperture_area": sum_aperture(np.ones_like(demand)),
        "aperture_edges": np.count_nonzero(in_aperture[:, 1:] != in_aperture[:, :-1], axis=(1, 2))
        + 1.0,  # met going across
        "demand": sum_aperture(demand),
        "demand_squared": sum_aperture(demand**2, 1e-9),
        "demand_variation": sum_aperture(np.abs(np.gradient(demand, axis=1))),
        "unmet_in_targets": compute_unmet_demand(on_target),
        "unmet_with_organs": compute_unmet_demand(on_target + on_organs),
        "unmet_with_tissue": compute_unmet_demand(energy),
        "organ_strain": sum_aperture(organ_strain, 1e-4),
        "tissue_strain": sum_aperture(tissue_strain, 1e-4),
        "demand_through_organs": sum_aperture(demand * on_organs / energy, 3e-3),
        "demand_through_tissue": sum_aperture(demand * on_tissue / energy, 3e-3),
        "organ_strain_in_target_rays": sum_aperture(organ_strain * on_target / energy, 1e-4),
    }
    for blur, gradient in zip(BLURS, gradients, strict=True):
        # From the objective's gradient at the guessed dose: the gain from raising, lowering or sharpening each ray.
        edge = gradient - ndimage.uniform_filter1d(gradient, 5, axis=1)
        statistics[f"{blur}_raising_gain"] = sum_aperture(np.minimum(gradient, 0) ** 2 / energy)
        statistics[f"{blur}_lowering_gain"] = sum_aperture(np.maximum(gradient, 0) ** 2 / energy)
        statistics[f"{blur}_edge_gain"] = sum_aperture(edge**2 / energy)
        statistics[f"{blur}_gradient"] = sum_aperture(np.abs(gradient))
    return statistics


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _project_points(
    across: np.ndarray, up: np.ndarray, dose: np.ndarray, values: np.ndarray, powers: np.ndarray, image: np.ndarray
) -> None:
    """Add each point's `values`, times `powers` of its `dose`, to `image` at the position `across`, `up`."""
    for p in range(len(dose)):
        u, w = across[p] + image.shape[0] / 2 - 0.5, up[p] + image.shape[1] / 2
        if 0 <= u < image.shape[0] - 1 and 0 <= w < image.shape[1]:
            i, j = int(u), int(w)
            for field in range(len(powers)):
                value = values[p, field] * (np.float64(1), dose[p], dose[p] ** 2)[powers[field]]
                image[i, j, field] += value * (i + 1 - u)
                image[i + 1, j, field] += value * (u - i)
