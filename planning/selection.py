"""Run a beam selection method on a case."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from beamzero.agent.search_state import MethodNotApplicableError
from beamzero.cases.patient import Patient
from beamzero.delivery.arcs.layout import Arc
from beamzero.dose.geometry.beams import BeamSet
from beamzero.dose.geometry.candidates import Angles, parse_angle_pairs
from beamzero.dose.geometry.constraints import Constraints
from beamzero.dose.machine.linac import Linac
from beamzero.errors import InputError
from beamzero.fmo.scorer import Scorer
from beamzero.game.set_batch import select_diverse_sets
from beamzero.planning.arcs.couch_search import search_rotations
from beamzero.planning.arcs.geometry import build_arcs, check_target_coverage, choose_coplanar_rotation
from beamzero.planning.arcs.hybrid import HybridScorer
from beamzero.planning.attempt import Attempt, ProgressCallback, ignore_progress
from beamzero.planning.clinic import check_clinic_method, get_clinic_beams_deg
from beamzero.planning.config import PlanConfig
from beamzero.planning.methods import FALLBACK, METHODS, get_method, has_fixed_dose
from beamzero.planning.task import PlanningInputs, Task

SHORTLIST_SIZE, FINALIST_SEPARATION_DEG = 50, 5.0
HYBRID_SEPARATION_DEG = 30.0  # larger, as a search's J only approximates that of a hybrid


@dataclass(frozen=True)
class BeamSelection:
    """The beams that a method chose, with the inputs and the task that it chose them for."""

    inputs: PlanningInputs = field(repr=False)
    config: PlanConfig = field(repr=False)
    task: Task = field(repr=False)
    scorer: Scorer = field(repr=False)  # at full fidelity
    beams: BeamSet
    method: str
    fmo_calls: int = 0
    seconds: float = 0.0  # to choose the angles
    notes: tuple[str, ...] = ()
    trace: Sequence[tuple[int, float, float]] = field(default=(), repr=False)  # see `Attempt.trace`
    arcs: tuple[Arc, ...] = ()  # in delivery order

    @property
    def technique(self) -> str:
        return self.config.technique if self.arcs else "imrt"

    @property
    def patient(self) -> Patient:
        return self.task.setup.patient

    @property
    def angles_deg(self) -> list[float]:
        """Gantry angles, IEC 61217."""
        return [float(self.task.setup.candidates.gantry_deg[beam]) for beam in self.beams]

    @property
    def couch_deg(self) -> list[float]:
        return [float(self.task.setup.candidates.couch_deg[beam]) for beam in self.beams]

    @property
    def labels(self) -> list[str]:
        """The beams in the syntax of the option `angles=`."""
        return [self.task.setup.candidates.format_beam(beam) for beam in self.beams]


def select_beams(
    inputs: PlanningInputs, config: PlanConfig, method: str = "auto", progress: ProgressCallback = ignore_progress
) -> BeamSelection:
    """Run `method` on `inputs` with the settings of `config`, and re-score its finalists at full fidelity.

    The method `auto` is `search`, unless the checkpoint is one of release 0.2.0 that does not suit the case.
    A hybrid's static beams are scored on top of its arcs' dose, and its finalists are optimised with the arcs.
    """
    traits = get_method(method)
    if has_fixed_dose(method):
        check_clinic_method(inputs, config, method)
        task = inputs.build_task(config)
        return BeamSelection(inputs, config, task, Scorer(task.setup, full=True), (), method, notes=task.notes)
    if config.technique == "vmat":
        return _select_arcs(inputs, config, method, progress)
    if method == "clinic":
        return replace(select_angles(inputs, config, get_clinic_beams_deg(inputs, config)), method=method)
    start_s = time.perf_counter()
    task, checkpoint = inputs.build_task(config), inputs.checkpoint
    arcs, arc_notes = choose_arcs(task, inputs.linac, config)
    notes = task.notes + arc_notes
    if traits.learned:
        mismatch = checkpoint.find_mismatch(task.setup, task.rules.beams)
        if method == "auto":
            method = FALLBACK if mismatch else "search"
        if mismatch:
            outcome = "so these beams may be poor" if METHODS[method].learned else f"so {method} chose the beams"
            notes += (f"the checkpoint does not suit this case ({mismatch}), {outcome}",)
    attempt = Attempt(task, config, checkpoint, progress)
    if arcs:
        progress("optimising the arc", 0, 1)
        attempt.hybrid = HybridScorer(attempt.scorer, arcs, inputs.linac)
    try:
        beams = METHODS[method].load_selector()(attempt)
    except MethodNotApplicableError as reason:
        raise MethodNotApplicableError(f"{method} {reason}") from None
    scorer = None  # without finalists, building the full-fidelity scorer is not timed
    if len(attempt.rank_sets()) > 1 and METHODS[method].finalists:
        progress("re-scoring finalists", 0, 1)
        if attempt.hybrid:
            beams = attempt.hybrid.find_best(select_finalists(attempt, HYBRID_SEPARATION_DEG))
        else:
            attempt.scorer.release_influence()
            scorer = Scorer(task.setup, full=True)
            beams = scorer.find_best(select_finalists(attempt))
    seconds = time.perf_counter() - start_s
    scorer = scorer or Scorer(task.setup, full=True)
    return BeamSelection(
        inputs, config, task, scorer, beams, method, attempt.calls, seconds, notes, attempt.trace, arcs
    )


def _select_arcs(inputs: PlanningInputs, config: PlanConfig, method: str, progress: ProgressCallback) -> BeamSelection:
    """Return the arcs of `config`, without static beams."""
    if method != "auto":
        raise MethodNotApplicableError(f"method={method} chooses static beams, and technique=vmat has none")
    task, start_s = inputs.build_task(config), time.perf_counter()
    progress("choosing the arcs", 0, 1)
    arcs, notes = choose_arcs(task, inputs.linac, config)
    seconds, scorer = time.perf_counter() - start_s, Scorer(task.setup, full=True)
    return BeamSelection(inputs, config, task, scorer, (), "vmat", 0, seconds, task.notes + notes, arcs=arcs)


def choose_arcs(task: Task, linac: Linac, config: PlanConfig) -> tuple[tuple[Arc, ...], tuple[str, ...]]:
    """Return the arcs of `config` in delivery order and notes on them, or raise `InputError` if `task` allows none."""
    if not config.arc_count:
        return (), ()
    coplanar, notes = choose_coplanar_rotation(task.setup, config)
    rotations = [coplanar] * config.arc_count
    if config.technique == "vmat" and config.geometry == "noncoplanar":
        rotations = search_rotations(task.setup, linac, config, coplanar)
        if not any(rotation.couch_deg for rotation in rotations):
            reason = "no clear arc at another couch angle lowered J" if len(rotations) > 1 else "arcs=1"
            notes.append(f"every arc has the couch at 0°, as the first always does, because {reason}")
    arcs = build_arcs(task.setup, linac.mlc, config, rotations)
    if config.technique == "vmat":  # a hybrid's static beams cover the whole target
        check_target_coverage(task.setup, linac.mlc, arcs)
    return arcs, tuple(notes)


def select_angles(inputs: PlanningInputs, config: PlanConfig, angles_deg: Angles) -> BeamSelection:
    """Return the selection of the beams at `angles_deg`, which need not be candidates or obey the constraints."""
    if config.technique == "vmat":
        raise InputError("angles= sets static beams, and technique=vmat has none; arc_range= sets the arcs' angles")
    if not len(parse_angle_pairs(angles_deg)):
        raise InputError("angles must be one or more finite gantry angles")
    unconstrained = replace(config, beams=len(angles_deg), constraints=Constraints(avoid_artefacts=False))
    task = inputs.build_task(unconstrained, angles_deg)
    arcs, notes = choose_arcs(task, inputs.linac, config)
    beams = task.setup.candidates.index_of(angles_deg)
    return BeamSelection(
        inputs, config, task, Scorer(task.setup, full=True), beams, "given", notes=task.notes + notes, arcs=arcs
    )


def select_finalists(attempt: Attempt, separation_deg: float = FINALIST_SEPARATION_DEG) -> list[BeamSet]:
    """Return the best beam sets that `attempt` evaluated. Near-duplicates of a better set only fill remaining slots."""
    ranked = attempt.rank_sets()[:SHORTLIST_SIZE]
    chosen = select_diverse_sets(attempt.rules, ranked, attempt.config.finalists, separation_deg)
    return list(dict.fromkeys(chosen + ranked))[: attempt.config.finalists]
