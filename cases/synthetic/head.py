"""Generated heads, with a tumour of the brain or of the pharynx and larynx. z is 0 at the level of the eyes."""

import numpy as np

from beamzero.cases.synthetic.phantom import BONE_HU, GAS_HU, MARROW_HU, SIDES, Phantom

# Arguments of `Phantom.build_column`: rows of z, the centre's x and y, and the radii in x and y, in mm.
FACE_AND_NECK = [
    (-330, 0, 20, 165, 100), (-235, 0, 30, 185, 80), (-200, 0, 35, 150, 64), (-170, 0, 28, 66, 58),
    (-125, 0, 18, 54, 58), (-105, 0, -5, 58, 80), (-50, 0, -8, 68, 87), (15, 0, 0, 75, 96),
]  # fmt: skip
SPINE = np.array([(-330, 0, 70, 0, 0), (-200, 0, 48, 0, 0), (-120, 0, 30, 0, 0), (-38, 0, 24, 0, 0)])
CRANIUM_MM, BRAIN_RADII_MM = (0, 3, 35), np.array([65, 84, 65])
AIRWAY = [(-330, 0, 15, 8, 8), (-165, 0, -10, 8, 8), (-125, 0, -16, 5, 8), (-85, 0, -14, 11, 6), (-30, 0, -16, 12, 8)]


def _add_head(p: Phantom) -> np.ndarray:
    """Add the anatomy that both head sites share to `p`, and return the mask of the cranial cavity."""
    fat_mm = p.uniform(0, 7)
    p.body = p.build_column(FACE_AND_NECK, fat_mm, 2.3) | p.build_ellipsoid(CRANIUM_MM, BRAIN_RADII_MM + 12)
    p.body |= p.sample_ellipsoid((0, -96, -28), (13, 18, 24))  # the nose
    p.add_organ("SpinalCord", p.build_column(SPINE, p.uniform(4.5, 6)))
    p.add_organ(
        "Brainstem", p.build_column([(-38, 0, 24, 7, 7), (-12, 0, 14, 15, 13), (20, 0, 12, 12, 11)], p.uniform(-1, 1))
    )
    p.fill_tissue(p.build_column(SPINE, 9))
    p.fill_tissue(p.build_column(SPINE, 15) | p.build_column(SPINE - (0, 0, 17, 0, 0), 11), 450)
    p.fill_tissue(p.build_column(AIRWAY, p.uniform(-1, 2)) | p.sample_ellipsoid((0, -62, -25), (8, 30, 14)), GAS_HU)
    for _, sign in SIDES:
        p.fill_tissue(p.sample_ellipsoid((sign * 26, -62, -32), (13, 16, 14), 0.2), GAS_HU)  # a maxillary sinus
    return p.build_ellipsoid(CRANIUM_MM, BRAIN_RADII_MM) & (p.z > -10 - 0.35 * p.y)


def _add_skull(p: Phantom) -> None:
    """Add the skull to `p`, then the remaining soft tissue of the face and neck."""
    p.fill_tissue(p.build_ellipsoid(CRANIUM_MM, BRAIN_RADII_MM + p.uniform(5, 8)) & (p.z > -18 - 0.35 * p.y), BONE_HU)
    p.fill_tissue(p.build_column(FACE_AND_NECK, -5, 2.3))


def generate_brain(rng: np.random.Generator) -> Phantom:
    """Return a phantom with one to three brain lesions, with or without a wider target at a lower dose."""
    bottom_mm = rng.uniform(-165, -110)
    p = Phantom(rng, [(-85, 85), (-115, 105), (bottom_mm, 130)], 2.7, 0.05)
    cranial_cavity = _add_head(p)
    p.add_organ("OpticChiasm", p.sample_ellipsoid((0, -20, 6), (9, 4, 3)))
    p.add_organ("Pituitary", p.sample_ellipsoid((0, -20, -5), (6, 5, 4)))
    for suffix, sign in SIDES:
        eye = np.array([sign * p.uniform(29, 33), -73, -3])
        p.add_organ(f"Lens_{suffix}", p.build_ellipsoid(eye - (0, 8, 0), (4.5, 2.5, 4.5)))
        p.add_organ(f"Eye_{suffix}", p.build_ellipsoid(eye, 12))
        p.add_organ(f"OpticNrv_{suffix}", p.build_tube([eye, (sign * 15, -40, 1), (sign * 6, -23, 5)], 2.6))
        p.add_organ(f"Cochlea_{suffix}", p.sample_ellipsoid((sign * 35, 4, -20), 4), BONE_HU)
    tissue = p.add_organ("Brain", cranial_cavity)
    _add_skull(p)

    gtv, count = p.create_mask(), rng.choice([1, 2, 3], p=[0.75, 0.15, 0.1])
    for _ in range(count):
        gtv |= p.sample_tumour(
            0.8 * p.sample_point(tissue) + 0.2 * np.array(CRANIUM_MM), p.uniform(10, 27) / count**0.5
        )
    gtv = p.add_gtv(gtv & tissue)
    ctv = p.add_margin(gtv, 3, 15) & cranial_cavity
    fractions, high_gy, low_gy = (15, 40.05, 34.5) if p.sample_bool(0.2) else (30, 60 if p.sample_bool(0.7) else 54, 50)
    levels = [
        (high_gy, p.add_margin(ctv, 3, 5)),
        (low_gy, p.add_margin(p.add_margin(ctv, 6, 14) & cranial_cavity, 3, 5)),
    ]
    p.add_targets("Brain", fractions, levels[: 1 + p.sample_bool(0.35)])
    return p


def generate_head_and_neck(rng: np.random.Generator) -> Phantom:
    """Return a phantom with a primary between nasopharynx and larynx, involved nodes, and one or both neck sides."""
    p = Phantom(rng, [(-195, 195), (-115, 125), (rng.uniform(-300, -240), rng.uniform(60, 150))], 3.6, 0.06)
    cranial_cavity = _add_head(p)
    jaw = [(46, -12, -42), (43, -20, -84), (27, -60, -96), (0, -76, -99)]
    p.add_organ(
        "Bone_Mandible", p.build_tube([*jaw, *np.multiply(jaw[-2::-1], (-1, 1, 1))], p.uniform(7.5, 9.5), 2), BONE_HU
    )
    p.add_organ("Larynx", p.sample_ellipsoid((0, -16, -132), (18, 17, 24)))
    p.add_organ(
        "Esophagus", p.build_column([(-330, 4, 34, 9, 7), (-200, 3, 12, 9, 6), (-155, 0, 5, 9, 5)], p.uniform(-1, 1))
    )
    for suffix, sign in SIDES:
        p.add_organ(f"Parotid_{suffix}", p.sample_ellipsoid((sign * 54, 2, -54), (14, 18, 28)))
    spared = p.masks["SpinalCord"] | p.masks["Brainstem"] | cranial_cavity
    optional_organs = {f"Glnd_Submand_{suffix}": ((sign * 28, -28, -104), (11, 14, 14)) for suffix, sign in SIDES}
    if p.sample_bool(0.5):  # clinics differ in how much they contour
        for name, shape in (optional_organs | {"Cavity_Oral": ((0, -48, -70), (28, 30, 24))}).items():
            p.add_organ(name, p.sample_ellipsoid(*shape))
    p.fill_tissue(cranial_cavity)
    for _, sign in SIDES:
        p.fill_tissue(p.sample_ellipsoid((sign * 68, 30, -320), (55, 62, 100)), p.uniform(-820, -680))  # a lung's apex
        p.fill_tissue(
            p.build_tube([(sign * 18, -25, -228), (sign * 140, 25, -205)], 8)
            | p.build_ellipsoid((sign * 155, 32, -240), 23),
            MARROW_HU,
        )
    _add_skull(p)

    side, height_mm = p.sample_side(), p.uniform(-135, -35)
    gtv = p.sample_tumour((side * p.uniform(0, 24), p.uniform(-34, -12), height_mm), p.uniform(11, 23))
    high_risk, elective = p.create_mask(), p.create_mask()
    for sign in (side, -side)[: 1 + p.sample_bool(0.75)]:
        rows = [(-205, sign * 48, 12, 25, 17), (-150, sign * 36, 10, 13, 21), (-85, sign * 38, 4, 14, 22)]
        chain = p.build_column([*rows, (-30, sign * 30, 4, 9, 10)], p.uniform(-2, 3)) & p.select_slices(
            p.uniform(-205, -150), p.uniform(-65, -30)
        )
        elective |= chain
        if p.sample_bool(0.85 if sign == side else 0.3):
            node_mm = p.uniform(-135, -65)
            gtv |= p.sample_tumour((sign * p.uniform(33, 42), p.uniform(-5, 14), node_mm), p.uniform(7, 16))
            high_risk |= chain & p.select_slices(node_mm - 35, node_mm + 35)
    allowed = ~p.add_margin(spared, 6, 10)
    gtv = p.add_gtv(gtv & allowed)
    high_risk |= p.add_margin(gtv, 8, 13)
    fractions, *doses_gy = ((35, 70, 63, 56), (33, 69.96, 59.4, 54.12), (30, 66, 60, 54))[
        rng.choice(3, p=[0.6, 0.2, 0.2])
    ]
    masks = p.add_margin(gtv, 4, 8), p.add_margin(high_risk & allowed, 3, 5), p.add_margin(elective & allowed, 3, 5)
    level_indices = ([0, 1, 2], [0, 2], [0])[rng.choice(3, p=[0.55, 0.35, 0.1])]
    p.add_targets("Neck", fractions, [(doses_gy[level], masks[level]) for level in level_indices])
    return p
