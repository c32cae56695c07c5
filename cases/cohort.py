"""Cohorts, on disk or synthetic, as lists of references that any process can load."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.dose_grid import build_grid, choose_spacing_mm, find_named_targets, resample_case
from beamzero.cases.geometry.body import fill_slices, find_bounding_box, segment_body
from beamzero.cases.geometry.region import Region
from beamzero.cases.options import check_dose_grid_mm
from beamzero.cases.readers import find_cases, read_case
from beamzero.cases.readers.assemble import AIR_MARGIN_VOXELS, compute_anatomy_digest, find_body_contour
from beamzero.cases.synthetic.prostate import COHORT_SEEDS, generate_benchmark_prostate
from beamzero.cases.synthetic.sites import GENERATORS, generate_site_case
from beamzero.errors import InputError

SYNTHETIC = re.compile(r"synthetic(?::(?P<site>[A-Za-z_]+))?(?::(?P<seed>\d+))?")
MIXED = "mixed"  # selects the site by the seed, cycling through all sites
SITE_NAMES = f"{', '.join(GENERATORS)} or {MIXED}"
MAX_CASE_COUNT = 100_000


def load_case(source: str | Path, dose_grid_mm: float | None = None) -> Case:
    """Read a case from a file or directory, or generate `synthetic:SEED` or `synthetic:SITE:SEED`.

    `dose_grid_mm` is the dose grid's spacing. By default it suits the smallest structure named as a target.
    """
    return load_case_for_targets(source, dose_grid_mm, find_named_targets)


def load_case_for_targets(
    source: str | Path, dose_grid_mm: float | None, find_targets: Callable[[Case], list[Region]]
) -> Case:
    """Load `source` as `load_case` does. `find_targets` returns the target regions of the case on its default grid."""
    check_dose_grid_mm(dose_grid_mm)
    case = _load_on_default_grid(source)
    spacing_mm = dose_grid_mm or choose_spacing_mm(case, find_targets(case))
    if spacing_mm is None or np.allclose(case.grid.spacing_mm, spacing_mm):
        return case
    if case.influence:
        raise InputError(f"{case.name}: dose_grid_mm cannot be set, as the supplied matrices fix the dose grid")
    grid = build_grid(case, float(spacing_mm))
    regridded = case if case.synthetic else read_case(_resolve_path(source), grid)
    if regridded.grid == case.grid:  # the source has no finer detail
        regridded = resample_case(case, grid)
    return replace(
        regridded, anatomy_digest=case.anatomy_digest or compute_anatomy_digest(case)
    )  # keeps the fingerprint


def _load_on_default_grid(source: str | Path) -> Case:
    if match := SYNTHETIC.fullmatch(str(source)):
        site, seed = _parse_site_and_seed(match)
        return generate_site_case(site, seed) if site else generate_benchmark_prostate(seed)
    return read_case(_resolve_path(source))


def _resolve_path(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if str(source).startswith("synthetic:") and not path.exists():
        raise InputError(
            f"{source}: write synthetic[:SITE][:SEED], with a seed of 0 or more and a site from {SITE_NAMES}"
        )
    return path


def get_case_name(source: str) -> str:
    """Return the name of the case `source` without loading the case."""
    if not (match := SYNTHETIC.fullmatch(source)):
        return Path(source).name
    return (_format_reference(*_parse_site_and_seed(match)) if match["site"] else source).replace(":", "_")


def _parse_site_and_seed(match: re.Match[str], default_seed: int = COHORT_SEEDS["test"]) -> tuple[str | None, int]:
    """Return the site, or None for the synthetic prostate, and the seed in a `match` of `SYNTHETIC`."""
    site, seed = match["site"], int(match["seed"] or default_seed)
    if site == MIXED:
        return list(GENERATORS)[seed % len(GENERATORS)], seed
    if site and site not in GENERATORS:
        raise InputError(f"{match[0]}: no such site; choose from {SITE_NAMES}")
    return site, seed


def _format_reference(site: str | None, seed: int) -> str:
    return f"synthetic:{site}:{seed}" if site else f"synthetic:{seed}"


def list_cases(source: str, count: int | None, cohort: str) -> list[str]:
    """Return the first `count` cases of `source`, a directory or a synthetic reference.

    For a synthetic reference, `cohort` (`train`, `validation` or `test`) selects the seeds and the default count.
    """
    if count is not None and not 1 <= count <= MAX_CASE_COUNT:
        raise InputError(f"a number of cases must be 1 to {MAX_CASE_COUNT}, not {count}")
    if match := SYNTHETIC.fullmatch(source):
        size = 1 if match["seed"] else count or {"train": 400, "validation": 8, "test": 10}[cohort]
        return [_format_reference(*_parse_site_and_seed(match, COHORT_SEEDS[cohort] + i)) for i in range(size)]
    return [str(path) for path in find_cases(_resolve_path(source).absolute())[:count]]


def compute_fingerprint(case: Case) -> str:
    """Return an anonymous identifier of `case` that does not depend on file names or structures.

    Cases that share an image, or have none and share a body contour, are one patient.
    """
    return case.name if case.synthetic else (case.anatomy_digest or compute_anatomy_digest(case))[:16]


def compute_all_fingerprints(case: Case) -> set[str]:
    """Return every fingerprint under which a checkpoint or a run may list `case`, including those of release 0.2.0.

    Release 0.2.0 hashed its own body mask, on a grid that it may have cropped to the structures.
    """
    if case.synthetic:
        return {compute_fingerprint(case)}
    bodies, drawn = [case.body], np.zeros_like(case.body)
    if name := find_body_contour(case.structures):
        bodies.append(fill_slices(case.grid.build_mask(case.structures[name].voxels)))
    elif case.anatomy_digest and case.hu is not None:
        bodies.append(segment_body(case.hu, case.grid.spacing_mm))
    for structure in case.structures.values():
        drawn.reshape(-1)[structure.voxels] = True
    return {compute_fingerprint(case)} | {
        _compute_fingerprint_0_2_0(case, body, box)
        for body in bodies
        if body.any()
        for box in ((slice(None),), find_bounding_box(body | drawn, AIR_MARGIN_VOXELS))
    }


def _compute_fingerprint_0_2_0(case: Case, body: np.ndarray, box: tuple[slice, ...]) -> str:
    sha = hashlib.sha256(repr((body[box].shape, np.round(case.grid.spacing_mm, 3).tolist())).encode())
    sha.update(np.packbits(body[box]).tobytes())
    if case.hu is None:
        sha.update(repr(sorted(len(structure.voxels) for structure in case.structures.values())).encode())
    else:
        sha.update(case.hu[box][::2, ::2, ::2].tobytes())
    return sha.hexdigest()[:16]
