"""Generated pelvises, with a prostate or a gynaecological target. z is 0 at the centres of the femoral heads."""

import numpy as np

from beamzero.cases.synthetic.phantom import BONE_HU, GAS_HU, MARROW_HU, SIDES, Phantom

# Arguments of `Phantom.build_column`: rows of z, the centre's x and y, and the radii in x and y, in mm.
MUSCLE = [(-75, 0, 8, 160, 85), (-10, 0, 5, 165, 97), (90, 0, 0, 150, 97), (180, 0, -5, 136, 95), (300, 0, -5, 140, 98)]
ABDOMEN = [(35, 0, -15, 35, 35), (80, 0, -25, 68, 48), (150, 0, -35, 100, 48), (300, 0, -35, 108, 50)]
SACRUM = [(5, 0, 80, 7, 5), (60, 0, 82, 28, 9), (115, 0, 58, 50, 17), (145, 0, 36, 25, 20), (300, 0, 36, 22, 20)]
SECTION_EXPONENT = 2.5  # the superellipse exponent of the body's sections


def _build_pelvis(rng: np.random.Generator) -> Phantom:
    """Return a phantom with the pelvic body outline and bones."""
    fat_mm = rng.triangular(4, 12, 42)
    half_mm, scan_mm = np.array([168, 105]) + fat_mm, (rng.uniform(-170, -115), rng.uniform(210, 290))
    p = Phantom(rng, [*np.outer(half_mm, [-1, 1]), scan_mm], 4.0, 0.07)
    p.body, bones = p.build_column(MUSCLE, fat_mm, SECTION_EXPONENT), p.build_column(SACRUM)
    hip_mm, head_mm = p.uniform(83, 93), p.uniform(21, 26)
    for suffix, sign in SIDES:
        p.body |= p.build_column([(-170, sign * 88, 5, 68, 72), (-70, sign * 80, 8, 80, 85)], fat_mm / 1.5)
        hip = (sign * hip_mm, 0, 0)
        p.add_organ(f"Femur_Head_{suffix}", p.build_ellipsoid(hip, head_mm), 350)
        p.fill_tissue(p.build_tube([hip, (sign * 128, 10, -38), (sign * 110, 5, -180)], 15), BONE_HU)
        bones |= p.build_tube([(0, -48, -18), (sign * 62, -26, 2), (sign * 66, 32, -12), (sign * 56, 32, -58)], 11, 2)
        bones |= p.build_ellipsoid((sign * (hip_mm - 5), 2, 12), (28, 33, 30))
        for edge in ((122, -32, 112), (118, 0, 132), (95, 34, 142), (58, 62, 125)):  # the iliac wing
            bones |= p.build_tube([(sign * (hip_mm - 8), 12, 38), np.multiply(edge, (sign, 1, 1))], 12)
    p.add_organ("BoneMarrow", bones & (p.z < 185), MARROW_HU + 100)
    p.fill_tissue(bones, MARROW_HU)
    return p


def _add_hollow_organs(p: Phantom, front_mm: float, back_mm: float, floor_mm: float) -> None:
    """Add the bladder around y = `front_mm` above z = `floor_mm`, the rectum behind y = `back_mm`, and the bowel."""
    radius_mm = p.uniform(12, 21)
    y_mm, sway_mm = back_mm + radius_mm, p.uniform(-8, 8)
    lower = [(-62, 0, y_mm - 4, 11, 11), (-25, 0, y_mm, radius_mm, radius_mm)]
    upper = [(20, sway_mm, y_mm + 12, 1.2 * radius_mm, radius_mm), (p.uniform(45, 65), 2 * sway_mm, y_mm + 8, 14, 13)]
    rectum = p.add_organ("Rectum", p.build_column([*lower, *upper]))
    p.hu[rectum & p.build_ellipsoid((0, y_mm + 4, p.uniform(-25, 45)), p.uniform(4, 20))] = GAS_HU
    radii_mm = np.array([38, 34, 30]) * p.uniform(0.8, 1.35)
    p.add_organ("Bladder", p.sample_ellipsoid((0, front_mm, floor_mm + 0.8 * radii_mm[2]), radii_mm), 10)
    bowel = p.add_organ(
        "Bag_Bowel", p.build_column(ABDOMEN, p.uniform(-8, 3)) & p.select_slices(p.uniform(40, 80), 215), -10
    )
    for _ in range(p.rng.integers(2, 8)):
        p.hu[bowel & p.sample_ellipsoid(p.uniform((-80, -70, 70), (80, -15, 210)), p.uniform(8, 18), 0.4)] = GAS_HU
    p.fill_tissue(p.build_column(MUSCLE, 0, SECTION_EXPONENT) | ((p.z < -70) & p.body))


def _build_nodes(p: Phantom, top_mm: float) -> np.ndarray:
    """Return the mask of the iliac and presacral nodes below z = `top_mm`, which is concave around the bowel."""
    nodes, radius_mm = p.build_tube([(0, 58, 75), (0, 22, 135)], 9), p.uniform(9, 13)
    for _, sign in SIDES:
        fork = (sign * 44, 12, 100)
        nodes |= p.build_tube([(sign * 60, -25, 28), fork, (sign * 14, 4, 155), (sign * 10, 4, 200)], radius_mm, 4)
        nodes |= p.build_tube([(sign * 52, -4, 12), (sign * 50, 28, 48), fork], radius_mm, 4)
    return nodes & (p.z < top_mm) & ~p.masks["BoneMarrow"]


def generate_prostate(rng: np.random.Generator) -> Phantom:
    """Return a phantom with a prostate target, at random with the seminal vesicles and the pelvic nodes.

    The course is conventional, moderately hypofractionated or stereotactic.
    """
    p = _build_pelvis(rng)
    radii_mm, y_mm = np.array([23, 18, 20]) * p.uniform(0.8, 1.3) * p.uniform(0.9, 1.1, 3), p.uniform(-8, 4)
    gland = p.fill_tissue(p.build_ellipsoid((p.uniform(-3, 3), y_mm, -18), radii_mm))
    vesicles, top_mm, back_mm = p.create_mask(), radii_mm[2] - 18, y_mm + radii_mm[1]
    for _, sign in SIDES:
        path = [
            (sign * 6, back_mm - 6, top_mm - 4),
            (sign * p.uniform(18, 32), back_mm + p.uniform(2, 14), top_mm + 16),
        ]
        vesicles |= p.fill_tissue(p.build_tube(path, p.uniform(6, 9)))
    p.add_organ("PenileBulb", p.sample_ellipsoid((0, y_mm, -36 - radii_mm[2]), (10, 14, 8)))
    _add_hollow_organs(p, y_mm - 14, back_mm + p.uniform(0, 5), top_mm)

    courses = (39, 78, 65, 54.6), (34, 68, 61.2, 56), (20, 60, 52, 44), (5, 36.25, 30, 25)
    fractions, high_gy, middle_gy, low_gy = courses[rng.integers(4)]
    margin_mm, has_vesicle_level = (4.5, 6) if fractions == 5 else (5, 10), p.sample_bool(0.3)
    levels = [
        (high_gy, p.add_margin(gland if has_vesicle_level or p.sample_bool(0.3) else gland | vesicles, *margin_mm))
    ]
    if has_vesicle_level:
        levels.append((middle_gy, p.add_margin(gland | vesicles, 8, 11)))
    if p.sample_bool(0.1 if fractions == 5 else 0.45):
        levels.append((low_gy, p.add_margin(_build_nodes(p, p.uniform(110, 160)), 5, 7)))
    else:
        del p.masks["Bag_Bowel"]
    del p.masks["BoneMarrow"]
    p.add_targets("Prostate", fractions, levels)
    return p


def generate_gynaecological(rng: np.random.Generator) -> Phantom:
    """Return a phantom whose target is the cervix and uterus, or the postoperative vault, with the pelvic nodes.

    Some phantoms have a boost to involved nodes.
    """
    p = _build_pelvis(rng)
    y_mm = p.uniform(8, 18)
    central = p.build_tube([(0, y_mm - 10, p.uniform(-40, -15)), (0, y_mm, 15)], 12) | p.sample_ellipsoid(
        (0, y_mm, 20), (22, 16, 18)
    )
    if p.sample_bool(0.6):
        central |= p.build_tube(
            [(0, y_mm, 30), (p.uniform(-15, 15), p.uniform(-35, 15), p.uniform(62, 85))], p.uniform(17, 26)
        )
    central = p.fill_tissue(central)
    _add_hollow_organs(p, y_mm - 42, y_mm + 13, -14)
    parametria = p.sample_ellipsoid((0, y_mm, 22), (50, 13, 18))
    nodes = _build_nodes(p, p.uniform(140, 190))
    levels = [(45.0, p.add_margin(central | parametria, 7, 13) | p.add_margin(nodes, 5, 8))]
    if p.sample_bool(0.3):
        involved = p.create_mask()
        for _ in range(rng.integers(1, 4)):
            involved |= p.sample_tumour(p.sample_point(nodes), p.uniform(7, 12))
        levels.insert(0, (55.0, p.add_margin(p.add_gtv(involved), 5, 7)))
    p.add_targets("Cervix", 25, levels)
    return p
