"""`beamzero crossval`: trains once per fold, and evaluates each patient with the run that held the patient out."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from beamzero.api.evaluation import check_results_writable
from beamzero.cases.cohort import SYNTHETIC, compute_fingerprint, list_cases, load_case
from beamzero.errors import InputError
from beamzero.evaluation.config import EvaluateConfig
from beamzero.evaluation.output_directory import get_results_directory
from beamzero.evaluation.results import Evaluation
from beamzero.planning.config import ProblemConfig, get_field_values
from beamzero.scripts.cli.options import parse_options
from beamzero.scripts.cli.schemas import CROSSVAL_RUN_DIR, CrossvalCommand
from beamzero.scripts.evaluate import evaluate_with_progress, write_and_print_results
from beamzero.scripts.train import train_with_progress


def run(options: list[str]) -> int:
    """Cross-validate with the command-line `options`, and return the exit status."""
    config = parse_options(CrossvalCommand, [f"run_dir={CROSSVAL_RUN_DIR}", *options])
    sources = list_cases(config.cases, config.count or (20 if SYNTHETIC.fullmatch(config.cases) else None), "train")
    problem = get_field_values(config, ProblemConfig)
    settings = EvaluateConfig(
        **problem, beams=config.beams, methods=config.methods, budget=config.budget, out=config.run_dir
    )
    out = Path(config.run_dir).expanduser()
    check_results_writable(out)
    case_folds = assign_folds(sources, config.folds, config.seed)
    get_results_directory(out).create_directory()
    merged = Evaluation()
    for fold in range(config.folds):
        fold_dir = out / f"fold_{fold}"
        trained, held_out = (np.array(sources)[chosen].tolist() for chosen in (case_folds != fold, case_folds == fold))
        if signal := train_with_progress(replace(config, run_dir=str(fold_dir)), trained).signal:
            return 128 + signal
        part = evaluate_with_progress(replace(settings, checkpoint=str(fold_dir / "checkpoints" / "best.pt")), held_out)
        merged = Evaluation(
            merged.results + part.results,
            merged.left_out | part.left_out,
            merged.failures | part.failures,
            merged.notes + part.notes,
            merged.copies | part.copies,
        )
    return write_and_print_results(merged, out)


def assign_folds(sources: list[str], fold_count: int, seed: int) -> np.ndarray:
    """Return the fold index [cases] of each of `sources`, shuffled by `seed`.

    Cases of one patient share a fold, so that no held-out patient is in the training data.
    """
    patient_indices: dict[str, int] = {}
    patients = [patient_indices.setdefault(_get_patient_key(source), len(patient_indices)) for source in sources]
    if not 2 <= fold_count <= len(patient_indices):
        raise InputError(f"folds must be at least 2 and at most the {len(patient_indices)} patients")
    return (np.random.default_rng(seed).permutation(len(patient_indices)) % fold_count)[patients]


def _get_patient_key(source: str) -> str:
    """Return a key that is equal for all cases of one patient."""
    try:
        return source if SYNTHETIC.fullmatch(source) else compute_fingerprint(load_case(source))
    except InputError:  # training and evaluation will report the case and its error
        return source
