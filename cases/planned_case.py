"""Loads a case on the dose grid that suits the targets which the user's options select."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.cohort import load_case_for_targets
from beamzero.cases.dose_grid import find_named_targets
from beamzero.cases.geometry.region import Region
from beamzero.cases.options import Options, check_dose_grid_mm
from beamzero.cases.protocols.adaptation.adapt import AdaptationRequest, adapt_protocol, load_site_protocol
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.errors import InputError


def load_planned_case(source: Case | str | Path, options: Options, dose_grid_mm: float | None) -> Case:
    """Load `source` on the dose grid for the targets that `options` select. A loaded `Case` keeps its grid."""
    if not isinstance(source, Case):
        return load_case_for_targets(source, dose_grid_mm, lambda case: _find_planned_targets(case, options))
    check_dose_grid_mm(dose_grid_mm)
    if dose_grid_mm and not np.allclose(source.grid.spacing_mm, dose_grid_mm):
        raise InputError(
            f"dose_grid_mm={dose_grid_mm:g} differs from the grid of the loaded case; "
            "pass it to load_case, or pass the case's path"
        )
    return source


def _find_planned_targets(case: Case, options: Options) -> list[Region]:
    if all(structure.partial_volumes is None for structure in case.structures.values()):
        return []  # exact masks keep their grid
    try:
        protocol = load_protocol(options.protocol) if options.protocol else load_site_protocol(case, options)
        adapted = adapt_protocol(case, protocol, AdaptationRequest.from_options(protocol, options))
    except InputError:  # the caller adapts the protocol again, and reports the error
        return find_named_targets(case)
    names = [adapted.matched[name] for name in adapted.protocol.targets if name in adapted.matched]
    return [adapted.case.structures[name].region for name in names]
