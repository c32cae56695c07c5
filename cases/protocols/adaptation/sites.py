"""Infers a case's treatment site from its organs and the location of its targets."""

from __future__ import annotations

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.protocols.adaptation.regions import build_union_mask, compute_overlap_fraction, find_organ_parts
from beamzero.cases.protocols.matching import list_drawn_names
from beamzero.cases.protocols.name_dose import parse_name_dose_gy
from beamzero.cases.protocols.names import find_organs_in_name, list_substituted_organs, unsided
from beamzero.cases.protocols.structure_roles import get_base_name, get_organ, get_role, get_target_type

GENERIC = "generic"
BENCHMARKS = ("head_and_neck", "prostate")  # the shipped protocols with written penalties
# The shipped protocols of each site. The first is for conventional fractionation, or the only one.
SITES = {
    "head_and_neck": ("head_and_neck",),
    "prostate": ("prostate", "prostate_conventional", "prostate_moderate", "prostate_sbrt"),
    "lung": ("lung", "lung_sbrt"),
    "oesophagus": ("oesophagus",),
    "liver": ("liver_sbrt",),
    "brain": ("brain", "brain_srs"),
    "breast": ("breast", "chest_wall", "breast_five_fractions"),
    "gynaecological": ("gynaecological",),
}
STEREOTACTIC_PROTOCOLS = ("prostate_sbrt", "lung_sbrt", "liver_sbrt", "brain_srs")
CRANIAL = {"brainstem", "optic_chiasm", "optic_nerve", "cochlea", "hippocampus", "pituitary"}
NECK = {"parotid", "submandibular", "mandible", "oral_cavity", "pharynx", "larynx", "glottis", "lips"}
PELVIS = {"rectum", "rectal_wall", "bladder", "bladder_wall", "penile_bulb", "prostate", "prostate_bed"}
FEMALE = {"uterus", "cervix", "vagina", "ovary"}
TRUNK = {"heart", "liver", "stomach", "kidney"}
MIN_OVERLAP = 0.6
MIDLINE_MM, MAX_SAMPLE_POINTS = 20.0, 4000


def get_protocol_site(protocol_name: str) -> str:
    """Return the site of the shipped protocol `protocol_name`."""
    name = protocol_name.removesuffix("_goals")
    return next((site for site, names in SITES.items() if name in names), GENERIC)


def infer_site(case: Case, targets: list[str] | None = None) -> str | None:
    """Return the key of `SITES` for `case`, or None without clear evidence.

    `targets` defaults to the PTVs, or to all targets if there is no PTV.
    """
    drawn = list_drawn_names(case)
    if not targets:
        targets = [name for name in drawn if get_role(case, name) == "target"]
        targets = [name for name in targets if get_target_type(case, name) == "ptv"] or targets
    named = {organ for name in targets for organ in find_organs_in_name(get_base_name(case, name))}
    others = [name for name in drawn if name not in targets]
    organs = {unsided(get_organ(case, name)) for name in others}
    organs |= {unsided(organ) for name in others for organ in list_substituted_organs(get_base_name(case, name))}
    organs.discard("")

    def get_overlap(organ: str) -> float:
        return compute_overlap_fraction(case, find_organ_parts(case, organ), targets)

    if organs & (PELVIS | FEMALE):
        if organs & NECK:
            return None
        if named & {"rectum", "bladder", "anal_canal"} or get_overlap("rectum") > 0.8 or get_overlap("bladder") > 0.8:
            return None
        return "gynaecological" if (organs | named) & FEMALE else "prostate"
    for organ in ("brain", "liver"):
        if organ in named or compute_overlap_fraction(case, targets, find_organ_parts(case, organ)) > MIN_OVERLAP:
            return organ
    if (
        named & {"breast", "chest_wall"}
        or compute_overlap_fraction(case, targets, find_organ_parts(case, "breast")) > MIN_OVERLAP
    ):
        return "breast"
    if "lung" in named or (targets and _compute_fraction_in_lung(case, targets) > MIN_OVERLAP):
        return "lung"
    if "lung" in organs and ("esophagus" in named or get_overlap("esophagus") > MIN_OVERLAP):
        return "oesophagus"
    if organs & TRUNK or ("lung" in organs and not organs & (NECK - {"larynx", "glottis"})):
        return None
    # The spinal cord alone identifies no site, unless a target is named for the head-and-neck dose of 70 Gy.
    has_neck_dose = any(abs((parse_name_dose_gy(get_base_name(case, name)) or 0) - 70) < 0.5 for name in targets)
    only_shared = organs and organs <= {"spinal_cord", "spinal_canal", "brainstem", "esophagus"}
    if organs & NECK or (has_neck_dose and only_shared):
        return "head_and_neck"
    return "brain" if organs & CRANIAL and not organs & {"brain", "esophagus"} and not has_neck_dose else None


def _compute_fraction_in_lung(case: Case, targets: list[str]) -> float:
    """Return the fraction of `targets` inside the convex hull of either lung.

    The hull is used because a lung's contour often excludes its tumour.
    """
    lungs_mm = case.grid.compute_points_mm(np.flatnonzero(build_union_mask(case, find_organ_parts(case, "lung"))))
    if not len(lungs_mm):
        return 0.0
    from scipy.spatial import ConvexHull  # slow to load

    target_mm = case.grid.compute_points_mm(np.flatnonzero(build_union_mask(case, targets)))
    target_mm = target_mm[:: len(target_mm) // MAX_SAMPLE_POINTS + 1]
    midline_mm = case.grid.compute_points_mm(np.flatnonzero(case.body)[::97])[:, 0].mean()
    inside = np.zeros(len(target_mm), dtype=bool)
    for sign in (-1, 1):
        side_mm = lungs_mm[sign * (lungs_mm[:, 0] - midline_mm) > MIDLINE_MM]
        if len(side_mm) > 10:
            faces = ConvexHull(side_mm[:: len(side_mm) // MAX_SAMPLE_POINTS + 1], qhull_options="QJ").equations
            inside |= (target_mm @ faces[:, :3].T + faces[:, 3] <= 0).all(axis=1)
    return float(inside.mean())
