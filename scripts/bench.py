"""`beamzero bench`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from beamzero.benchmarks.release import suite as release
from beamzero.benchmarks.release.contestants import RELEASE
from beamzero.benchmarks.speed import commands, fidelity, fluence, self_play, tg119, tree_search
from beamzero.benchmarks.timing import Row, get_cpu_name, use_one_core
from beamzero.cases.cohort import list_cases, load_case
from beamzero.errors import InputError
from beamzero.fmo.config import FmoConfig
from beamzero.output import OutputDirectory
from beamzero.planning.config import PlanConfig
from beamzero.planning.task import PlanningInputs
from beamzero.scripts.cli.options import parse_options
from beamzero.scripts.cli.schemas import ROWS, SUITES, BenchCommand
from beamzero.scripts.cli.terminal import print_note, print_table, show_progress

PROSTATE = "synthetic"
FIDELITY_CASE_COUNT = 5  # the release suite takes `count` cases, and the other suites only the first


def run(options: list[str]) -> None:
    """Run the benchmark suites that the command-line `options` select, and write their rows as JSON."""
    config = parse_options(BenchCommand, options)
    if config.suite not in ("all", *SUITES):
        raise InputError(f"suite must be all or one of {', '.join(SUITES)}, not {config.suite!r}")
    if unknown := [name for name in config.rows if name not in ROWS]:
        raise InputError(f"rows must be among {', '.join(ROWS)}, not {unknown[0]!r}")
    for count in (config.count, config.search_count):
        list_cases(PROSTATE, count, "test")  # rejects an invalid count before any measurement
    suites = SUITES if config.suite == "all" else (config.suite,)
    out = Path(config.out).expanduser()
    directory = OutputDirectory(out.parent, "bench")
    directory.check_writable([out.name])
    rows: list[Row] = []
    with show_progress() as progress:
        for done, suite in enumerate(suites):
            progress(suite, done, len(suites))
            for row in _measure_suite(suite, config):
                rows.append(row | {"cpu": get_cpu_name()})
                directory.write_text(out.name, json.dumps(rows, indent=2))
                progress(f"{suite}: {row['name']} done", done, len(suites))
    directory.write_text(out.name, json.dumps(rows, indent=2))  # also if there is no row because no peer is installed
    table = [
        [r["name"], r["case"], f"{r['ours_s']:.3g}", r["baseline"] or ""]
        + ([f"{r['baseline_s']:.3g}", f"{r['baseline_s'] / r['ours_s']:.3g}×"] if r["baseline_s"] else [])
        for r in rows
    ]
    print_table(f"Wrote {config.out}", ["name", "case", "ours (s)", "baseline", "baseline (s)", "ratio"], table)


def _measure_suite(suite: str, config: BenchCommand) -> Iterator[Row]:
    """Yield the result rows of `suite`."""
    cohort = list_cases(config.cases or PROSTATE, FIDELITY_CASE_COUNT, "test")
    cases = {"prostate": PROSTATE} | ({"head and neck": cohort[0]} if config.cases else {})
    label, largest = list(cases.items())[-1]
    if suite == "release":
        yield from _measure_release(config)
    elif suite == "ray":
        yield from self_play.measure_ray_costs(PROSTATE)
    elif suite == "commands":
        yield from commands.measure_commands(largest, label)
    elif suite == "scaling":
        yield from commands.measure_scaling(largest, label)
    else:
        with use_one_core():
            if suite == "mcts":
                yield from tree_search.measure(_find_peer(config, "mctx"))
            elif suite == "selfplay":
                yield from self_play.measure_driving_rate()
            elif suite == "fidelity":
                yield from fidelity.measure_regret(cohort, label)
            elif suite == "influence" and (python := _find_peer(config, "pyradplan")):
                yield from tg119.measure_plan(python)
            for label, source in cases.items():
                if suite == "fmo":
                    settings = PlanConfig(fmo=FmoConfig(device=config.device))
                    yield from fluence.measure_solver(
                        PlanningInputs.from_case(load_case(source), settings).build_task(settings), label
                    )
                elif suite == "selfplay":
                    yield from self_play.measure_throughput(load_case(source), label, config.device)


def _measure_release(config: BenchCommand) -> Iterator[Row]:
    """Yield the release suite's rows in `config.rows`, skipping comparisons if the release is not unpacked."""
    tree, names = Path(config.peers, f"beamzero-{RELEASE}").expanduser(), config.rows or list(ROWS)
    if set(names) & set(release.AGAINST_RELEASE) and not (tree / "beamzero").is_dir():
        print_note(f"release {RELEASE} is not in {tree}, so it is not compared; `make peers` unpacks it")
        names = [name for name in names if name not in release.AGAINST_RELEASE]
    sources = {"prostate": PROSTATE} | ({"head and neck": config.cases} if config.cases else {})
    for name in names:
        cohorts = {label: list_cases(source, config.count, "test") for label, source in sources.items()}
        if name == "search" and config.search_count:
            cohorts[[*sources][-1]] = list_cases(config.cases or PROSTATE, config.search_count, "test")
        yield from release.measure_row(name, cohorts, tree)


def _find_peer(config: BenchCommand, name: str) -> Path | None:
    """Return the Python interpreter of the peer `name`, or warn and return None if it is not installed."""
    python = Path(config.peers, name, "bin", "python").expanduser()
    if not python.exists():
        print_note(f"{name} is not installed in {python.parents[1]}, so it is not compared; `make peers` installs it")
        return None
    return python
