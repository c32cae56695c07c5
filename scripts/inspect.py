"""`beamzero inspect`."""

from __future__ import annotations

import json
from pathlib import Path

from beamzero.cases.cohort import get_case_name, list_cases
from beamzero.cases.planned_case import load_planned_case
from beamzero.cases.protocols.adaptation.adapt import AdaptationRequest, adapt_protocol, load_site_protocol
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.cases.protocols.structure_roles import get_role
from beamzero.errors import InputError
from beamzero.output import OutputDirectory
from beamzero.scripts.cli.options import parse_options
from beamzero.scripts.cli.schemas import InspectCommand
from beamzero.scripts.cli.terminal import print_note, print_table, show_progress


def run(options: list[str]) -> int:
    """Inspect the case or cohort in the command-line `options`, and return the exit status."""
    config = parse_options(InspectCommand, options)
    if config.cases and not (config.case or config.out):
        return _inspect_cohort(list_cases(config.cases, config.count, "test"), config)
    if config.cases or not config.case:
        raise InputError("give case= for one patient, or cases= for a cohort; out= goes with case=")
    _inspect_case(config.case, config)
    return 0


def _inspect_cohort(sources: list[str], config: InspectCommand) -> int:
    """Print one row for each of `sources`. Return 1 if any is unreadable or does not fit the protocol, or else 0."""
    requested = load_protocol(config.protocol) if config.protocol else None
    rows, failures = [], []
    with show_progress() as progress:
        for done, source in enumerate(sources):
            progress("reading the cases", done, len(sources))
            try:
                case = load_planned_case(source, config, config.dose_grid_mm)
                protocol = requested or load_site_protocol(case, config)
                adapted = adapt_protocol(case, protocol, AdaptationRequest.from_options(protocol, config))
            except InputError as error:
                failures.append(f"{get_case_name(source)} FAILED: {error}")
                continue
            intent, matched = adapted.intent, adapted.matched
            schedule = f"{'/'.join(f'{dose:g}' for dose in intent.doses_gy.values())} Gy in {intent.fractions}"
            renamed = ", ".join(f"{drawn} as {name}" for name, drawn in matched.items() if drawn != name)
            absent = ", ".join(name for name in adapted.protocol.get_rules("target", "organ") if name not in matched)
            rows.append([get_case_name(source), case.position, adapted.protocol.name, schedule, renamed, absent])
    header = ["case", "position", "protocol", "prescription", "planned under another name", "not found"]
    print_table(f"{len(rows)} of {len(sources)} patients fit", header, rows)
    for failure in failures:
        print_note(failure)
    return 1 if failures else 0


def _inspect_case(source: str, config: InspectCommand) -> None:
    """Print the structures of the case `source`, and write them as JSON if `config.out` is set."""
    if config.out:
        out = Path(config.out).expanduser()
        directory = OutputDirectory(out.parent, "inspect")
        directory.check_writable([out.name])
    case = load_planned_case(source, config, config.dose_grid_mm)
    notes, planned_as = list(case.notes), {}
    protocol = load_protocol(config.protocol) if config.protocol else load_site_protocol(case, config)
    try:
        adapted = adapt_protocol(case, protocol, AdaptationRequest.from_options(protocol, config))
    except InputError as error:
        notes.append(f"protocol {protocol.name} does not fit yet: {error}")
    else:
        protocol, notes = adapted.protocol, [*notes, *adapted.notes]
        planned_as = {name: rule for rule, names in adapted.sources.items() for name in names}
        planned_as |= {name: rule for rule, name in adapted.matched.items()}
        print("\n".join(adapted.intent.format_lines()))
    structures = {
        name: {
            "role": get_role(case, name),
            "volume_cc": s.volume_cc,
            "centroid_mm": s.centroid_mm,
            "planned_as": planned_as.get(name),
        }
        for name, s in case.structures.items()
    }
    rows = [
        [
            name,
            get_role(case, name) or "",
            planned_as.get(name, ""),
            f"{s.volume_cc:.1f}",
            ", ".join(f"{c:.1f}" for c in s.centroid_mm or ()),
        ]
        for name, s in case.structures.items()
    ]
    size, spacing = ("×".join(f"{n:.3g}" for n in values) for values in (case.grid.shape, case.grid.spacing_mm))
    title = f"{case.position}, dose grid {size} at {spacing} mm, protocol {protocol.name}"
    print_table(
        f"Synthetic, {title}" if case.synthetic else title,
        ["structure", "role", "planned as", "cc", "centroid (LPS, mm)"],
        rows,
    )
    for note in notes:
        print_note(note)
    if config.out:
        record = {"format_version": 1, "structures": structures, "position": case.position, "synthetic": case.synthetic}
        record |= {"isocentre_mm": case.isocentre_mm, "clinic_angles_deg": case.clinic_angles_deg, "notes": notes}
        record["clinic_beams_deg"] = case.clinic_beams_deg
        directory.write_text(out.name, json.dumps(record, indent=2))
