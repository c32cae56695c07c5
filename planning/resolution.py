"""Fits the beamlets to the collimator's leaves, to the size of the targets, and to skin flash."""

from __future__ import annotations

from dataclasses import replace

from scipy import ndimage

from beamzero.cases.patient import Patient
from beamzero.cases.protocols.adaptation.sites import BENCHMARKS, get_protocol_site
from beamzero.dose.fidelity import Fidelity
from beamzero.dose.machine.linac import MILLENNIUM_120, Mlc
from beamzero.fmo.config import FmoConfig
from beamzero.fmo.scorer import Setup

SMALL_LESION_CC, SMALL_TOTAL_CC = 15.0, 100.0  # upper limits of small targets: mean volume of a lesion, and total
SMALL_BEAMLET_FACTOR, SMALL_RAY_FACTOR = 1 / 2, 2 / 3
MIN_ROW_MM = 2.0
BREAST_FLASH_MM = 20.0


def fit_beamlets(setup: Setup, mlc: Mlc) -> Setup:
    """Return `setup` with rows of beamlets that follow the leaves of `mlc`, and finer beamlets for small targets.

    A fidelity whose sizes the user has changed keeps them, rounded up to whole leaves. The benchmark protocols keep
    equal rows on the default leaves, which define their J; only their delivered fluence follows the leaves.
    """
    patient, default = setup.patient, FmoConfig()
    setup = replace(setup, flash_mm=get_flash_mm(patient))
    if not setup.engine.has_beamlet_grid or (
        patient.protocol.name in BENCHMARKS and mlc.leaves == MILLENNIUM_120.leaves
    ):
        return setup
    search, full, is_small = setup.config.search, setup.config.full, has_small_targets(patient)
    if is_small and _get_sizes(search) == _get_sizes(default.search):
        search = _refine_fidelity(search)
    if _get_sizes(full) == _get_sizes(default.full):
        row_mm = max(min(width_mm for _, width_mm in mlc.leaves), MIN_ROW_MM)
        full = replace(_refine_fidelity(full) if is_small else full, leaf_mm=row_mm)
    return replace(setup, config=replace(setup.config, search=search, full=full), mlc=mlc)


def get_flash_mm(patient: Patient) -> float:
    """Return the protocol's `skin_flash_mm`, or else the default of the site that the protocol or the case shows."""
    if patient.protocol.skin_flash_mm is not None:
        return patient.protocol.skin_flash_mm
    sites = {get_protocol_site(patient.protocol.name), patient.intent and patient.intent.anatomy}
    return BREAST_FLASH_MM if "breast" in sites else 0.0


def has_small_targets(patient: Patient) -> bool:
    """Return whether the lesions, which are the connected components of the targets' union, are small."""
    volume_cc = len(patient.target_voxels) * patient.grid.voxel_cc
    if volume_cc > SMALL_TOTAL_CC:
        return False
    mask = patient.grid.build_mask(patient.target_voxels)[patient.find_bounding_box(patient.target_voxels, 0)]
    lesion_count = ndimage.label(mask, ndimage.generate_binary_structure(3, 3))[1]
    return bool(volume_cc <= SMALL_LESION_CC * lesion_count)


def _get_sizes(fidelity: Fidelity) -> tuple[float, float | None, float]:
    return fidelity.beamlet_mm, fidelity.leaf_mm, fidelity.ray_mm


def _refine_fidelity(fidelity: Fidelity) -> Fidelity:
    return replace(
        fidelity,
        beamlet_mm=SMALL_BEAMLET_FACTOR * fidelity.beamlet_mm,
        leaf_mm=fidelity.leaf_mm and SMALL_BEAMLET_FACTOR * fidelity.leaf_mm,
        ray_mm=SMALL_RAY_FACTOR * fidelity.ray_mm,
    )
