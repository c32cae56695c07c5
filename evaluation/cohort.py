"""Runs methods and arms over a cohort, on an executor that the caller supplies."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from beamzero.agent.search_state import MethodNotApplicableError
from beamzero.cases.case import Case
from beamzero.cases.cohort import compute_all_fingerprints, compute_fingerprint, get_case_name
from beamzero.cases.digest import compute_digest
from beamzero.cases.patient import Patient
from beamzero.cases.planned_case import load_planned_case
from beamzero.dose.machine.linac import load_linac
from beamzero.dose.machine.model import load_machine
from beamzero.errors import InputError
from beamzero.evaluation.arms import Arm
from beamzero.evaluation.config import EvaluateConfig
from beamzero.evaluation.measurement import measure_method
from beamzero.evaluation.result_cache import CaseKeys, ResultCache
from beamzero.evaluation.results import Evaluation, Result
from beamzero.networks.checkpoint import Checkpoint
from beamzero.planning.attempt import ProgressCallback, ignore_progress
from beamzero.planning.config import PlanConfig
from beamzero.planning.methods import LEARNED, METHODS
from beamzero.planning.task import PlanningInputs

WORKER_DIED_MESSAGE = (
    "a worker died, perhaps for lack of memory; run again with fewer workers "
    '(a script of your own must also start its work under `if __name__ == "__main__":`)'
)


@dataclass(frozen=True)
class _Run:
    """One arm on one case with one seed."""

    order: tuple[int, int, int]  # case index, arm index and seed
    case: str
    label: str  # the name of the arm, with that of a compared checkpoint
    method: str
    inputs: PlanningInputs
    config: PlanConfig
    key: str | None  # in the cache; None for a run that is never cached
    seen_in_training: bool


def evaluate(
    config: EvaluateConfig,
    sources: list[str],
    executor: Executor,
    workers: int,
    progress: ProgressCallback = ignore_progress,
    threads: int = 1,
) -> Evaluation:
    """Run the arms of `config` on each case in `sources`, and return the results.

    `executor` runs `workers` calls at once, each on `threads` threads, and `progress` is called after each. Results are
    cached as they arrive, so an interrupted evaluation resumes where it stopped.
    """
    arms = config.build_arms()
    for machine in {arm.config.machine for arm in arms} | {config.machine}:
        load_machine(machine)
    for checkpoint in filter(None, {arm.config.checkpoint for arm in arms} | {config.checkpoint}):
        Checkpoint.load(checkpoint)
    if repeated := [name for name, count in Counter(map(get_case_name, sources)).items() if count > 1]:
        raise InputError(f"two cases are called {repeated[0]}, and results go by name")
    cache_directory = Path(config.cache or Path(config.out) / "cache").expanduser()
    result_cache = ResultCache(cache_directory) if config.uses_cache else None
    descriptions = {arm.name: arm.description for arm in arms if arm.description}
    evaluation = Evaluation(arms=descriptions, reference=config.reference)
    results = {}
    running: dict[Future[Result], _Run] = {}

    def record_result(run: _Run, result: Result) -> None:
        arm, method = (run.label, run.method) if run.label.partition(":")[0] in config.arms else (None, run.label)
        results[run.order] = replace(
            result, case=run.case, method=method, arm=arm, seen_in_training=run.seen_in_training
        )
        progress(f"{run.case}: {evaluation.get_label(run.label)}", run.order[0], len(sources))

    def collect_finished_runs() -> None:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            run = running.pop(future)
            try:
                result = future.result()
            except MethodNotApplicableError as reason:
                evaluation.left_out[run.label] = str(reason)
            except BrokenExecutor:
                raise InputError(WORKER_DIED_MESSAGE) from None
            except Exception as error:  # an error on one patient must not discard the other results
                kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                evaluation.failures[f"{run.case}, {run.label}"] = f"{kind}{error}"
            else:
                if result_cache and run.key:
                    result_cache.write(run.key, result)
                record_result(run, result)

    for run in _generate_runs(config, sources, evaluation):
        if result_cache and run.key and (cached := result_cache.read(run.key)):
            record_result(run, cached)
            continue
        future = executor.submit(
            measure_method, run.inputs, run.config, run.method, METHODS[run.method], threads, bool(config.arms)
        )
        running[future] = run
        if future.done() or len(running) >= 2 * workers:  # bounds the number of cases in memory
            collect_finished_runs()
    while running:
        collect_finished_runs()
    evaluation = replace(evaluation, results=[results[order] for order in sorted(results)])
    evaluation.notes += _list_result_notes(evaluation)
    if not results:
        raise InputError(next(iter((evaluation.failures or evaluation.left_out).values())))
    return evaluation


def _list_result_notes(evaluation: Evaluation) -> list[str]:
    """Return each case's distinct notes. With named arms, a note that only some arms have names them."""
    labels_by_note: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    labels_by_case = defaultdict(set)
    for result in evaluation.results:
        labels_by_case[result.case].add(result.label)
        for note in result.notes:
            labels_by_note[result.case, note][result.label] = None
    return [
        f"{case}: {note}"
        + (f" (arm {', '.join(labels)})" if evaluation.arms and labels.keys() != labels_by_case[case] else "")
        for (case, note), labels in labels_by_note.items()
    ]


def _generate_runs(config: EvaluateConfig, sources: list[str], evaluation: Evaluation) -> Iterator[_Run]:
    """Load `sources` one at a time and yield their runs. Failures, notes and copies are added to `evaluation`."""
    compared = {name: Checkpoint.load(path) for name, path in config.compare.items()}
    name_by_problem: dict[str, str] = {}
    name_by_image: dict[str, str] = {}
    for case_index, source in enumerate(sources):
        name = get_case_name(source)
        try:
            inputs = PlanningInputs.from_case(load_planned_case(source, config, config.dose_grid_mm), config)
            problem = _hash_problem(inputs.build_task(config, tuned=False).setup.patient)
            if problem in name_by_problem:
                evaluation.copies[name] = name_by_problem[problem]
                continue
            entries = _prepare_arms(config, inputs, compared)
            checkpoints = {
                _describe_checkpoint(arm, config): arm_inputs.checkpoint
                for arm, arm_inputs in entries
                if arm.method in LEARNED
            }
            seen = bool(checkpoints) and _check_seen(inputs.case, checkpoints, config.allow_seen, evaluation.notes)
            keys = CaseKeys(inputs, equal_coverage=bool(config.arms))
        except InputError as error:
            evaluation.failures[name] = str(error)
            continue
        name_by_problem[problem] = name
        if (first_name := name_by_image.setdefault(compute_fingerprint(inputs.case), name)) != name:
            evaluation.notes.append(
                f"{name}: has the image of {first_name} but other targets or doses, so it counts as another patient"
            )
        for arm_index, (arm, arm_inputs) in enumerate(entries):
            seed_count = 1 if METHODS[arm.method].deterministic else config.seeds
            for seed in range(arm.config.seed, arm.config.seed + seed_count):
                run_config = replace(arm.config, seed=seed)
                key = keys.compute_key(arm.method, run_config, arm_inputs)
                yield _Run((case_index, arm_index, seed), name, arm.name, arm.method, arm_inputs, run_config, key, seen)


def _prepare_arms(
    config: EvaluateConfig, shared: PlanningInputs, compared: dict[str, Checkpoint]
) -> list[tuple[Arm, PlanningInputs]]:
    """Return each arm of one case with its inputs. A learned arm is repeated for each checkpoint in `compared`.

    All keep the protocol of `shared`, and tune its goal weights on its machine, so they have the same objective.
    """
    entries = []
    for arm in config.build_arms(has_clinic_angles=bool(shared.case.clinic_beams_deg)):
        inputs, machine = shared, arm.config.machine
        if machine != config.machine:
            tuning_machine = shared.machine, shared.linac
            inputs = replace(
                inputs, machine=load_machine(machine), linac=load_linac(machine), tuning_machine=tuning_machine
            )
        if arm.config.checkpoint and arm.config.checkpoint != config.checkpoint:
            inputs = replace(inputs, checkpoint=Checkpoint.load(arm.config.checkpoint))
        entries.append((arm, inputs))
        if arm.method in LEARNED:
            entries += [
                (replace(arm, name=f"{arm.name}:{tag}"), replace(inputs, checkpoint=checkpoint))
                for tag, checkpoint in compared.items()
            ]
    return entries


def _describe_checkpoint(arm: Arm, config: EvaluateConfig) -> str:
    """Return how messages refer to the checkpoint of `arm`."""
    if tag := arm.name.partition(":")[2]:
        return f"checkpoint {tag}"
    return "the checkpoint" if arm.config.checkpoint == config.checkpoint else f"arm {arm.name}'s checkpoint"


def _hash_problem(patient: Patient) -> str:
    """Return a digest of the image, target positions and prescription of `patient`. No name or organ affects it."""
    offsets = np.rint(10 * (patient.target_mm - patient.target_mm.min(axis=0))).astype(int)  # in 0.1 mm
    return compute_digest(
        compute_fingerprint(patient.case), offsets, sorted(patient.targets.values()), patient.protocol.fractions
    )


def _check_seen(case: Case, checkpoints: dict[str, Checkpoint], allow_seen: bool, notes: list[str]) -> bool:
    """Return whether any of `checkpoints` was trained on `case`, and add to `notes`. Raise unless `allow_seen`."""
    keys, seen = compute_all_fingerprints(case), False
    for checkpoint_name, checkpoint in checkpoints.items():
        if keys.intersection(checkpoint.provenance.trained_on):
            if not allow_seen:
                raise InputError(
                    f"{case.name} is one of {checkpoint_name}'s training patients "
                    "(allow_seen=true evaluates it, marked as seen)"
                )
            notes.append(f"{case.name}: NOT UNSEEN, {checkpoint_name} was trained on it")
            seen = True
        elif keys.intersection(checkpoint.provenance.chosen_on):
            notes.append(f"{case.name}: not trained on, but used to choose {checkpoint_name}")
    return seen
