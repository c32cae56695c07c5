"""Generated chests and abdomens, with a target in the lung, oesophagus, breast or liver. z is 0 at the carina."""

import numpy as np

from beamzero.cases.synthetic.phantom import BONE_HU, FAT_HU, GAS_HU, MARROW_HU, SIDES, Phantom

# Arguments of `Phantom.build_column`: rows of z, the centre's x and y, and the radii in x and y, in mm.
MUSCLE = [
    (-420, 0, 5, 145, 95), (-290, 0, 3, 138, 97), (-150, 0, 0, 150, 104), (0, 0, 3, 153, 101), (70, 0, 17, 168, 82),
    (115, 0, 30, 150, 60), (145, 0, 28, 58, 52), (260, 0, 15, 52, 52),
]  # fmt: skip
CAVITY = [
    (-420, 0, -5, 115, 70), (-290, 0, -2, 120, 80), (-130, 0, 2, 129, 85), (0, 0, 7, 114, 77), (60, 0, 20, 88, 54),
    (100, 0, 30, 52, 24),
]  # fmt: skip
SPINE = np.array([(-420, 0, 50, 0, 0), (-250, 0, 62, 0, 0), (-40, 0, 73, 0, 0), (60, 0, 64, 0, 0), (260, 0, 25, 0, 0)])
OESOPHAGUS = np.array(
    [(-150, 20, 0, 0, 0), (-100, 5, 20, 0, 0), (0, 2, 22, 0, 0), (80, 4, 20, 0, 0), (150, 0, 10, 0, 0)]
)
SECTION_EXPONENT = 2.5  # the superellipse exponent of the trunk's sections


class Trunk(Phantom):
    """A phantom with all organs from the neck to the waist that lie within the scan."""

    def __init__(
        self, rng: np.random.Generator, scan_mm: tuple[float, float], spacing_mm: float, arms_down_probability: float
    ) -> None:
        """Build a trunk over the z range `scan_mm`.

        Its arms lie by its sides with probability `arms_down_probability`, else overhead.
        """
        self.fat_mm, arms_down = rng.triangular(3, 8, 35), rng.random() < arms_down_probability
        half_mm = (245 if arms_down else 205) + self.fat_mm
        super().__init__(rng, [(-half_mm, half_mm), (-160, 105 + self.fat_mm), scan_mm], spacing_mm, 0.08)
        self.body = self.build_column(MUSCLE, self.fat_mm, SECTION_EXPONENT)
        self.cavity = self.build_column(CAVITY, 0, SECTION_EXPONENT)
        for _, sign in SIDES:
            elbow_mm = (sign * (190 + self.fat_mm), 35, -300) if arms_down else (sign * 170, self.uniform(-60, 10), 330)
            arm = [(sign * 160, 28, 75), elbow_mm]
            self.body |= self.build_tube(arm, 38 + self.fat_mm / 4)
            self.fill_tissue(self.build_tube(arm, 12) | self.build_ellipsoid(arm[0], 23), 500)
        self.diaphragm_shift_mm = self.uniform(-15, 30)  # how far the diaphragm is raised
        self._add_midline_organs()
        self._add_chest(self._add_abdomen())
        wall = self.build_column(CAVITY, 8, SECTION_EXPONENT) & ~self.cavity & (self.z > -250)
        self.fill_tissue(wall & ((self.z - 0.4 * self.y) % 27 < 12), 450)  # ribs
        self.fill_tissue(self.build_column(MUSCLE, 0, SECTION_EXPONENT))

    def select_organs(self, *names: str) -> None:
        """Keep only the structures whose names start with one of `names`, as clinics contour only organs near the
        target.
        """
        self.masks = {name: mask for name, mask in self.masks.items() if name.startswith(names)}

    def _add_midline_organs(self) -> None:
        """Add the spine and the mediastinal organs."""
        self.add_organ("SpinalCord", self.build_column(SPINE, self.uniform(4.5, 6.5)) & (self.z > -290))
        self.fill_tissue(self.build_column(SPINE, 9))
        self.fill_tissue(self.build_column(SPINE - (0, 0, 26, 0, 0), 17), MARROW_HU)
        self.fill_tissue(
            self.build_column(SPINE, 15) | self.build_column([(-110, 0, -95, 13, 6), (60, 0, -50, 20, 7)]), BONE_HU
        )
        self.add_organ("Esophagus", self.build_column(OESOPHAGUS, self.uniform(6, 9)))
        self.add_organ(
            "Trachea", self.build_tube([(0, 0, 20), (0, -3, 80), (0, -12, 170)], self.uniform(8, 10)), GAS_HU
        )
        self.add_organ("Bronchus", self.build_tube([(-42, 8, -32), (0, 0, 8), (48, 10, -30)], 7, 3), GAS_HU)
        self.add_organ(
            "Heart",
            self.sample_ellipsoid((22, -30, self.diaphragm_shift_mm / 2 - 72), (62, 50, 52), 0.09) & self.cavity,
        )
        aorta = [(-6, -32, -25), (-4, -28, 25), (24, 12, 36), (28, 42, 0), (20, 32, -130), (8, 10, -330)]
        self.add_organ("GreatVes", self.build_tube(aorta, self.uniform(11, 15), 3))

    def _add_abdomen(self) -> np.ndarray:
        """Add the abdominal organs, and return the mask of the cavity below the diaphragm."""
        lift = self.diaphragm_shift_mm
        below = self.build_ellipsoid((-50, -8, lift - 205), (112, 112, 105)) | self.build_ellipsoid(
            (55, -8, lift - 220), (108, 108, 100)
        )
        below = (below | (self.z < lift - 200)) & self.cavity
        for suffix, sign in SIDES:
            self.add_organ(
                f"Kidney_{suffix}", self.sample_ellipsoid((sign * 64, 42, lift + 8 * sign - 265), (27, 26, 54))
            )
        stomach = self.add_organ("Stomach", self.sample_ellipsoid((58, -22, lift - 190), (40, 38, 50), 0.2) & below)
        self.hu[stomach & (self.y < self.uniform(-65, -30))] = GAS_HU
        loop = [(22, -35, -220), (-25, -18, -222), (-36, 0, -255), (-25, -2, -292), (25, -12, -280)]
        self.add_organ("Duodenum", self.build_tube(np.add(loop, (0, 0, lift)), self.uniform(10, 13), 6))
        path = [(-92, 5, -400), (-85, -25, -272), (0, -58, -300), (95, -15, -250), (98, 20, -400)]
        colon = self.add_organ("Colon", self.build_tube(np.add(path, (0, 0, lift)), self.uniform(16, 24), 10) & below)
        self.hu[colon & (np.sin(self.x / 19 + self.uniform(0, 6)) > self.uniform(0, 1))] = GAS_HU
        lobes = self.sample_ellipsoid((-68, 0, lift - 178), (62, 72, 76), 0.08) | self.sample_ellipsoid(
            (5, -42, lift - 160), (60, 34, 35)
        )
        self.add_organ("Liver", lobes & below, 60)
        self.add_organ("Spleen", self.sample_ellipsoid((98, 42, lift - 180), (27, 38, 48)) & below)
        self.add_organ("Bowel_Small", self.sample_ellipsoid((20, -28, lift - 350), (70, 40, 62)) & below)
        self.fill_tissue(below, -40)
        return below

    def _add_chest(self, abdomen: np.ndarray) -> None:
        """Add the lungs above the mask `abdomen`, and the brachial plexuses."""
        mediastinum = self.build_column([(-130, 8, -20, 45, 75), (0, 3, -12, 36, 70), (105, 0, 20, 20, 40)], 0, 4)
        lungs = self.cavity & ~abdomen & ~mediastinum & (np.abs(self.x) > 12)
        hu = self.uniform(-860, -680)
        for suffix, sign in SIDES:
            self.add_organ(f"Lung_{suffix}", lungs & (sign * self.x > 0), hu)
            plexus = [(sign * 22, 25, 150), (sign * 60, 18, 112), (sign * 125, 8, 70)]
            self.add_organ(f"BrachialPlex_{suffix}", self.build_tube(plexus, 5, 3))

    def sample_lung_tumour(self, side: int, radius_mm: float) -> np.ndarray:
        """Return the mask of a tumour of about `radius_mm` in the lung on `side`, which is the sign of x."""
        lung = self.masks["Lung_L" if side > 0 else "Lung_R"]
        return self.sample_tumour(self.sample_point(lung & self.select_slices(-120, 85)), radius_mm) & lung


def generate_lung(rng: np.random.Generator) -> Phantom:
    """Return a phantom with a large lung primary, usually with hilar and mediastinal nodes."""
    p = Trunk(rng, (rng.uniform(-300, -230), rng.uniform(140, 220)), 4.2, 0.15)
    side = p.sample_side()
    gtv = p.sample_lung_tumour(side, p.uniform(16, 38))
    for _ in range(rng.integers(4)):
        gtv |= p.sample_tumour((side * p.uniform(-15, 45), p.uniform(-18, 15), p.uniform(-35, 55)), p.uniform(8, 16))
    p.select_organs("SpinalCord", "Lung", "Heart", "Esophagus", "BrachialPlex")
    ctv = p.add_margin(p.add_gtv(gtv), 5, 8) & p.cavity
    if p.sample_bool(0.25):
        p.add_targets("Lung", 30, [(66, p.add_margin(gtv, 4.5, 6)), (54, p.add_margin(ctv, 6, 10))])
    else:
        p.add_targets("Lung", 30, [(60, p.add_margin(ctv, 5, 8))])
    return p


def generate_lung_sbrt(rng: np.random.Generator) -> Phantom:
    """Return a phantom with a small central or peripheral lung tumour, and sometimes a second in the same lung."""
    p = Trunk(rng, (rng.uniform(-230, -200), rng.uniform(120, 160)), 3.6, 0.2)
    side = p.sample_side()
    gtv = p.sample_lung_tumour(side, p.uniform(7, 19))
    if p.sample_bool(0.1):
        gtv |= p.sample_lung_tumour(side, p.uniform(7, 11))
    p.select_organs("SpinalCord", "Lung", "Heart", "Esophagus", "BrachialPlex", "Trachea", "Bronchus", "GreatVes")
    p.add_targets("Lung", 5, [(rng.choice([50, 55, 60]), p.add_margin(p.add_gtv(gtv), 5, 8))])
    return p


def generate_oesophagus(rng: np.random.Generator) -> Phantom:
    """Return a phantom with a long target around part of the oesophagus, sometimes with a boost or coeliac nodes."""
    p = Trunk(rng, (rng.uniform(-350, -290), rng.uniform(170, 230)), 4.2, 0.15)
    middle_mm, half_mm, beyond_mm = p.uniform(-125, 70), p.uniform(15, 45), p.uniform(25, 40)
    gtv = p.build_column(OESOPHAGUS, p.uniform(11, 19)) & p.select_slices(middle_mm - half_mm, middle_mm + half_mm)
    ctv = p.build_column(OESOPHAGUS, p.uniform(19, 26)) & p.select_slices(
        middle_mm - half_mm - beyond_mm, middle_mm + half_mm + beyond_mm
    )
    if middle_mm < -80:
        ctv |= p.sample_tumour((p.uniform(5, 30), -5, -180), p.uniform(18, 28))
    elif p.sample_bool(0.5):
        ctv |= p.sample_tumour((p.sample_side() * p.uniform(15, 32), 0, middle_mm + 30), p.uniform(10, 18))
    p.select_organs("SpinalCord", "Lung", "Heart", "Liver", "Kidney")
    bone = p.build_column(SPINE - (0, 0, 20, 0, 0), 20)
    boost, ptv = p.add_margin(p.add_gtv(gtv & ~bone), 5, 8), p.add_margin(ctv & ~bone, 5, 9)
    p.add_targets("Esophagus", 28, [(58.8, boost), (50.4, ptv)] if p.sample_bool(0.25) else [(50.4, ptv)])
    return p


def generate_breast(rng: np.random.Generator) -> Phantom:
    """Return a phantom with a whole-breast or chest-wall target, sometimes with a boost or the regional nodes."""
    p = Trunk(rng, (rng.uniform(-280, -220), rng.uniform(150, 210)), 4.0, 0.0)
    side, size, is_mastectomy = p.sample_side(), p.uniform(0, 1), p.sample_bool(0.25)
    ribs, breasts = p.build_column(CAVITY, 9, SECTION_EXPONENT), {}
    for _, sign in SIDES:
        centre_mm = np.array([sign * (80 + 12 * size), -58 - p.fat_mm / 2, -55])
        breasts[sign] = (
            p.sample_ellipsoid(centre_mm, np.array([58, 46, 66]) + size * np.array([16, 20, 14]), 0.06) & ~ribs
        )
        if sign != side or not is_mastectomy:
            p.body |= breasts[sign]
            p.hu[breasts[sign]] = FAT_HU + 40
    p.select_organs("SpinalCord", "Lung", "Heart")
    p.masks["Breast_R" if side > 0 else "Breast_L"] = breasts[-side]
    ptv = p.add_margin(breasts[side] & p.body, 4.5, 7) & ~p.cavity
    if p.sample_bool(0.35):
        ptv |= (
            p.build_tube([(side * 40, -5, 100), (side * 75, -22, 70), (side * 118, -25, 25)], p.uniform(16, 22), 5)
            & ~p.cavity
        )
        if p.sample_bool(0.5):  # the internal mammary chain
            ptv |= p.build_tube([(side * 28, -58, 40), (side * 28, -82, -50)], 11)
    if is_mastectomy:
        p.add_targets("Chestwall", 25, [(50, ptv)])
    elif p.sample_bool(0.4):
        deep = breasts[side] & p.build_column(CAVITY, 25, SECTION_EXPONENT)
        bed = p.add_margin(p.sample_tumour(p.sample_point(deep), p.uniform(10, 18)), 8, 12) & ptv
        p.add_targets("Breast", 15, [(48, bed), (40.05, ptv)])
    else:
        p.add_targets("Breast", 15, [(40.05, ptv)])
    return p


def generate_liver(rng: np.random.Generator) -> Phantom:
    """Return a phantom with one to three lesions at random positions in the liver."""
    p = Trunk(rng, (rng.uniform(-410, -350), rng.uniform(-30, 50)), 3.7, 0.25)
    organ, gtv, count = p.masks["Liver"], p.create_mask(), rng.choice([1, 2, 3], p=[0.7, 0.2, 0.1])
    for _ in range(count):
        gtv |= p.sample_tumour(p.sample_point(organ), p.uniform(11, 34) / count**0.5) & organ
    p.select_organs("SpinalCord", "Liver", "Stomach", "Duodenum", "Colon", "Bowel", "Kidney", "Heart", "Esophagus")
    p.add_targets("Liver", 5, [(rng.choice([40, 45, 50]), p.add_margin(p.add_gtv(gtv), 5, 9))])
    return p
