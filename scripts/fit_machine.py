"""`beamzero fit-machine`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import numpy as np
import yaml

from beamzero.dose.geometry.constraints import has_only_number_pairs
from beamzero.dose.machine.fit import BUILDUP_MM, compute_output_factor, fit_machine
from beamzero.dose.machine.scans import read_scans
from beamzero.errors import InputError
from beamzero.output import OutputDirectory
from beamzero.scripts.cli.options import parse_options
from beamzero.scripts.cli.schemas import FitMachineCommand
from beamzero.scripts.cli.terminal import print_table


def run(options: list[str]) -> None:
    """Fit a machine to the scans in the command-line `options`, write it as YAML and print the residuals."""
    config = parse_options(FitMachineCommand, options)
    if (
        not has_only_number_pairs(config.output_factors)
        or not min([config.sad_mm, *np.ravel(config.output_factors)]) > 0
    ):
        raise InputError("sad_mm must be positive, and output_factors be pairs of field side and factor: [[50,0.906]]")
    scans = read_scans(Path(config.scans).expanduser(), config.source)
    out = Path(config.out).expanduser()
    directory = OutputDirectory(out.parent, "fit-machine")
    directory.check_writable([out.name])
    factors = {pair[0]: pair[1] for pair in config.output_factors}
    machine = fit_machine(scans, factors, config.name, config.sad_mm)
    directory.write_text(out.name, yaml.safe_dump(asdict(machine), sort_keys=False))
    rows = []
    for scan in scans:
        misfit = (scan.predict_percent(machine) - scan.percent)[scan.is_profile | (scan.depth_mm >= BUILDUP_MM)]
        curve = f"profile at {scan.depth_mm[0]:g} mm" if scan.is_profile else "depth dose beyond build-up"
        rows.append([curve, f"{scan.field_mm:g}", f"{np.sqrt(np.mean(misfit**2)):.2f} points"])
    rows += [
        ["output factor", f"{s:g}", f"{compute_output_factor(machine, s) / f - 1:+.1%}"] for s, f in factors.items()
    ]
    print_table(f"Wrote {config.out}", ["curve", "field (mm)", "misfit (RMS)"], rows)
