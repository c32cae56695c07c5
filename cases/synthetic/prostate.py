"""A seeded generator of synthetic prostate patients."""

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.geometry.structure import Grid, Structure

GRID = Grid((116, 80, 44), (4.0, 4.0, 4.0), (-230.0, -158.0, -86.0))
# Disjoint seed ranges keep the three cohorts apart.
COHORT_SEEDS = {"train": 0, "validation": 1_000_000, "test": 2_000_000}
FAT_HU, MUSCLE_HU, MARROW_HU, BONE_HU, GAS_HU = -90, 40, 250, 700, -900


def generate_benchmark_prostate(seed: int) -> Case:
    """Return a pelvis whose size, tilt, organ shapes and organ positions all vary with `seed`."""
    rng = np.random.default_rng(seed)
    uniform = rng.uniform
    x0, y0, z = np.meshgrid(
        *(o + s * np.arange(n) for o, s, n in zip(GRID.origin_mm, GRID.spacing_mm, GRID.shape, strict=True)),
        indexing="ij",
        sparse=True,
    )
    roll = np.radians(rng.normal(0, 4))
    x, y = x0 * np.cos(roll) + y0 * np.sin(roll), y0 * np.cos(roll) - x0 * np.sin(roll)

    def build_ellipsoid(centre: np.ndarray | tuple[float, ...], radii: np.ndarray | tuple[float, ...]) -> np.ndarray:
        return sum(((a - c) / r) ** 2 for a, c, r in zip((x, y, z), centre, radii, strict=True)) <= np.ones(1)

    width, depth, squareness = uniform(155, 210), uniform(95, 130), uniform(2.2, 3.0)
    belly = 1 + uniform(0, 0.15) * (z / 86) * (y < 0)
    outline = np.abs(x / width) ** squareness + np.abs(y / (depth * belly)) ** squareness
    body = outline <= 1

    centre = np.array([rng.normal(0, 5), uniform(-8, 18), uniform(-18, -4)])
    gland = np.array([uniform(19, 30), uniform(15, 24), uniform(17, 28)])
    margin = uniform(5, 10)
    ptv = build_ellipsoid(centre, gland + margin)
    for side in (-1, 1):
        if rng.random() < 0.7:  # a seminal vesicle, which wraps the target round the rectum
            vesicle_offset = np.array(
                [side * uniform(12, 28), gland[1] * uniform(0.6, 1.1), gland[2] * uniform(0.6, 1.0)]
            )
            ptv |= build_ellipsoid(
                centre + vesicle_offset, np.array([uniform(8, 15), uniform(6, 11), uniform(7, 13)]) + margin
            )
    prostate = build_ellipsoid(centre, gland)

    height = (z - centre[2]) / 50
    radius = uniform(12, 21) * (1 + uniform(0, 0.25) * np.sin(uniform(1, 3) * height + uniform(0, 6)))
    rectum_x = centre[0] + rng.normal(0, 5) + rng.normal(0, 6) * height
    rectum_y = centre[1] + gland[1] + radius + uniform(-1, 4) + uniform(0, 10) * height**2
    lumen = ((x - rectum_x) / uniform(0.9, 1.3)) ** 2 + (y - rectum_y) ** 2
    rectum = (lumen <= radius**2) & (np.abs(height - 0.1) <= uniform(0.9, 1.2)) & ~prostate
    gas = rectum & (lumen <= (0.65 * radius) ** 2) & (np.abs(height - uniform(-0.3, 0.9)) < uniform(0.05, 0.4))

    bladder_radii = np.array([uniform(28, 50), uniform(25, 45), uniform(20, 38)])
    bladder_offset = np.array([rng.normal(0, 7), -uniform(8, 26), gland[2] + bladder_radii[2] * uniform(0.5, 0.85)])
    bladder = build_ellipsoid(centre + bladder_offset, bladder_radii) & ~prostate & ~rectum & (outline < 0.75)

    hu = np.where(outline < uniform(0.5, 0.8), MUSCLE_HU, FAT_HU).astype(np.int16)
    hip_x, hip_y, hip_z, head = (
        uniform(78, 100),
        centre[1] + uniform(-18, 8),
        centre[2] + uniform(4, 22),
        uniform(21, 27),
    )
    masks = {"PTV": ptv, "Bladder": bladder, "Rectum": rectum}
    for name, side in (("Femur_Head_L", 1), ("Femur_Head_R", -1)):
        hip = np.array([side * hip_x, hip_y, hip_z]) + rng.normal(0, 3, 3)
        hu[build_ellipsoid(hip + np.array([-6 * side, 0, 8]), (head + 5, head + 12, head + 12)) & ~ptv] = BONE_HU
        hu[build_ellipsoid(hip + np.array([32 * side, 8, -42]), (17, 17, 48))] = BONE_HU  # neck and shaft
        masks[name] = build_ellipsoid(hip, (head,) * 3) & ~ptv
        hu[masks[name]] = MARROW_HU + rng.integers(0, 150)
    hu[build_ellipsoid((0, centre[1] - gland[1] - uniform(20, 28), centre[2] - 8), (42, 9, 20))] = BONE_HU  # pubis
    hu[build_ellipsoid((0, 0.75 * depth, 60), (uniform(28, 42), 12, 55))] = BONE_HU  # sacrum
    hu[ptv | bladder | rectum] = MUSCLE_HU
    hu[gas] = GAS_HU
    hu[~body] = -1000

    masks["Body"] = body
    structures = {name: Structure.from_voxels(GRID, np.flatnonzero(m & body)) for name, m in masks.items()}
    return Case(f"synthetic_{seed}", GRID, structures, body, hu, synthetic=True)
