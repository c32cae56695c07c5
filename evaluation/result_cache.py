"""Results on disk, as JSON files named by a digest of everything that they depend on, the source code included."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from beamzero.cases.case import Case
from beamzero.cases.digest import compute_digest
from beamzero.evaluation.results import Result
from beamzero.networks.checkpoint import Checkpoint
from beamzero.output import OutputDirectory
from beamzero.planning.config import PlanConfig, get_field_values
from beamzero.planning.methods import METHODS
from beamzero.planning.task import PlanningInputs

FILE_SETTINGS = ("protocol", "machine", "checkpoint")  # keyed by the content of the file, not by its name
# No result depends on these packages. Any other counts, so a new one cannot be forgotten.
EXCLUDED_PACKAGES = ("beamzero", "benchmarks", "exports", "reports", "scripts", "selfplay", "tests")
SOURCE_SUFFIXES = (".py", ".yaml", ".json", ".csv", ".txt", ".npy", ".npz")  # a network counts through its weights
LIBRARIES = ("numba", "numpy", "scipy", "torch")


@cache
def compute_source_digest(root: Path = Path(__file__).parents[1]) -> str:
    """Return a digest of the code and data files in the packages under `root`, and of the libraries' versions."""
    packages = [path.parent for path in root.glob("*/__init__.py") if path.parent.name not in EXCLUDED_PACKAGES]
    paths = sorted(path for package in packages for path in package.rglob("[!.]*") if path.suffix in SOURCE_SUFFIXES)
    contents = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    return compute_digest(contents, [version(library) for library in LIBRARIES])


class CaseKeys:
    """Computes the cache keys of the results of one case."""

    def __init__(self, inputs: PlanningInputs, equal_coverage: bool = False) -> None:
        # Only some methods depend on the class solutions and the checkpoint, so `compute_key` adds those.
        self._class_solutions_deg = inputs.protocol.class_solutions_deg
        self._registered_penalties = inputs.protocol.has_registered_penalties
        content = _get_case_content(inputs.case), inputs.protocol.dump_terms()
        self._problem = compute_digest(compute_source_digest(), *content, equal_coverage)

    def compute_key(self, method: str, config: PlanConfig, inputs: PlanningInputs) -> str | None:
        """Return the key of `method` with `config` and `inputs`, or None if it runs a user's registered code."""
        if METHODS[method].registered or self._registered_penalties:
            return None
        settings = {
            name: value for name, value in get_field_values(config, PlanConfig).items() if name not in FILE_SETTINGS
        }
        machines = get_field_values(inputs, PlanningInputs) | dict.fromkeys(["case", "protocol", "checkpoint"])
        parts: list[object] = [self._problem, method, settings, machines]
        if METHODS[method].uses_class_solution:
            parts.append(self._class_solutions_deg)
        if METHODS[method].reads_checkpoint:
            checkpoint = inputs.checkpoint
            weights = {name: value.numpy() for name, value in checkpoint.network.export_weights().items()}
            parts.append(get_field_values(checkpoint, Checkpoint) | {"network": (checkpoint.network.config, weights)})
        return compute_digest(*parts)


def _get_case_content(case: Case) -> dict[str, object]:
    """Return the fields of `case`, except those that only locate its files."""
    content = get_field_values(case, Case) | {"name": None, "dicom_source": None}
    if supplied := case.influence:
        matrices = map(supplied.load, range(len(supplied.gantry_deg)))
        loaded = [compute_digest(matrix.shape, matrix.data, matrix.indices, matrix.indptr) for matrix in matrices]
        content["influence"] = get_field_values(supplied, type(supplied)) | {"load": loaded}
    return content


class ResultCache:
    """A directory of results, which several evaluations may share at once."""

    def __init__(self, path: Path) -> None:
        self._directory = OutputDirectory(path)
        self._directory.check_writable([])

    def read(self, key: str) -> Result | None:
        """Return the result stored under `key`, or None if it is missing, damaged or edited."""
        path = self._directory.path / f"{key}.json"
        if not path.exists() or self._directory.find_unmanaged_files([path.name]):
            return None
        return Result(**json.loads(path.read_bytes()) | {"cached": True})

    def write(self, key: str, result: Result) -> None:
        """Store `result` under `key`, moving an edited file of that name to a backup."""
        name = f"{key}.json"
        if self._directory.find_unmanaged_files([name]):
            self._directory.move_to_backup(name)
        self._directory.write_text(name, json.dumps(asdict(replace(result, case=""))))
