"""Assembles the data and the script of the viewer."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps

from beamzero.cases.patient import Patient
from beamzero.reports.figures_dose import PLANES, WASH_COLOUR_MAP, WASH_MAX, WASH_MIN, WINDOW_HU
from beamzero.reports.render import read_template
from beamzero.reports.viewer.structures import encode_structures
from beamzero.reports.viewer.volumes import encode_volumes

# Concatenated into one module, so each may use the declarations of those before it.
SCRIPT_NAMES = ("viewer_data.js", "viewer_slices.js", "viewer_dvh.js", "viewer_main.js")
CT_WINDOWS_HU = {"Soft tissue": WINDOW_HU, "Brain": (-20, 100), "Lung": (-1000, 200), "Bone": (-450, 1500)}
DIFFERENCE_COLOUR_MAP = "RdBu_r"


@dataclass(frozen=True)
class Viewer:
    """The variables of the template viewer.html."""

    data: dict[str, object]  # JSON
    script: str

    @property
    def script_hash(self) -> str:
        """The Content Security Policy source that permits `script` and no other."""
        return f"sha256-{base64.b64encode(hashlib.sha256(self.script.encode()).digest()).decode()}"


def build_viewer(patient: Patient, doses_gy: Mapping[str, np.ndarray], colours: Mapping[str, str]) -> Viewer:
    """Return the viewer of `doses_gy`, which are volumes [x, y, z] by label. It starts with the first of them.

    `colours` holds the colour of each planned structure, by protocol name.
    """
    grid, prescription_gy = patient.grid, max(patient.targets.values())
    maximum_gy = max(float(dose_gy.max()) for dose_gy in doses_gy.values())
    data = {
        "shape": np.array(grid.shape).tolist(),
        "spacingMm": np.array(grid.spacing_mm).tolist(),
        "originMm": np.array(grid.origin_mm).tolist(),
        "planes": [{"name": p.name, "axes": p.axes, "normal": p.normal, "sides": p.sides} for p in PLANES],
        "ctWindows": list(CT_WINDOWS_HU.items()),
        "prescriptionGy": float(prescription_gy),
        "washRangeGy": [WASH_MIN * prescription_gy, max(WASH_MAX * prescription_gy, maximum_gy)],
        "washColours": _sample_colour_map(WASH_COLOUR_MAP),
        "differenceColours": _sample_colour_map(DIFFERENCE_COLOUR_MAP),
        **encode_volumes(patient, doses_gy),
        **encode_structures(patient, list(doses_gy.values()), colours),
    }
    return Viewer(data, "\n".join(map(read_template, SCRIPT_NAMES)))


def _sample_colour_map(name: str) -> list[list[int]]:
    """Return the 8-bit RGB colours [256, 3] of the Matplotlib colour map `name`."""
    return colormaps[name](np.linspace(0, 1, 256), bytes=True)[:, :3].tolist()
