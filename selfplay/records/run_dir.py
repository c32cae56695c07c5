"""A run's directory: its lock, its saved state and the paths of its checkpoints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import filelock
import yaml

from beamzero.cases.protocols.adaptation.sites import GENERIC
from beamzero.cases.protocols.protocol import Protocol
from beamzero.cases.protocols.protocol_file import is_shipped
from beamzero.dose.machine.model import Machine
from beamzero.errors import InputError
from beamzero.networks import storage
from beamzero.networks.storage import from_record, load_record, store_as, to_record
from beamzero.output import OutputDirectory
from beamzero.selfplay.cohorts import Cohorts, list_patients
from beamzero.selfplay.records.migration import migrate_state
from beamzero.selfplay.records.validation_history import ValidationHistory

FORMAT_VERSION, OLDER_VERSIONS = 6, (3, 4, 5)
# A resumed run may change these settings and sections.
MUTABLE_SETTINGS = {"run_dir", "minutes", "episodes", "extra_steps", "validate_every", "save_every_s", "runtime"}
MUTABLE_SETTINGS |= {"search", "game_log", "learner.reservoir_mb"}
MUTABLE_SETTINGS |= {f"fmo.{name}" for name in ("device", "cache_mb", "cuda_graphs", "compiled")}
MUTABLE_SETTINGS |= {f"game.{name}" for name in ("games", "concurrent", "tasks_per_anatomy")}
MUTABLE_SETTINGS |= {f"game.{name}" for name in ("iterations", "exchanges", "opening_share")}
# The content that these name is compared, and not the path.
PATH_SETTINGS = {"cases", "count", "val_cases", "val_count", "protocol", "machine", "start_from", "log"}


@dataclass
class Counters:
    """With the seed, these are the run's whole random state: every draw is seeded by a count."""

    next_episode: int = store_as("next_episode", default=0)
    episodes: int = store_as("episodes", default=0)
    games: int = store_as("games", default=0)
    solves: int = store_as("solves", default=0)
    extra_steps: int = store_as("extra_steps", default=0)  # scheduled beyond `steps_per_episode` for each episode
    validated_episodes: int = store_as("validated_episodes", default=0)
    validated_step: int = store_as("validated_step", default=-1)
    best_step: int = store_as("best_step", default=0)


@dataclass
class RunState:
    """All that a resume needs."""

    identity: dict[str, Any] = store_as("identity")  # from `compute_identity`
    learner: dict[str, Any] = store_as("learner")
    best_weights: dict[str, Any] = store_as("best_weights")
    inherited_patients: list[str] = store_as("inherited")  # fingerprints of those that `start_from` was trained on
    replay: dict[str, Any] | None = store_as("replay", default=None)
    is_legacy: bool = store_as("ring", default=False)  # the argument of `select_class`
    counters: Counters = store_as("counters", default_factory=Counters)
    validation: ValidationHistory = store_as("validation", default_factory=ValidationHistory)

    def migrate_identity(self, cohorts: Cohorts) -> list[str]:
        """Update `identity` where only `cohorts` shows how, and return notes for the user. Subclasses need this."""
        return []


NESTED_RECORDS = {"counters": Counters, "validation": ValidationHistory}  # of `RunState`, by stored key


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `settings` as one dictionary with dotted keys, each beginning with `prefix`."""
    flat = {}
    for key, value in settings.items():
        flat.update(flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def describe_machine(machine: Machine) -> dict[str, Any]:
    """Return the parameters of `machine` that affect training, by dotted key."""
    return flatten_settings(asdict(machine) | {"clearance": {}})  # training never reads that


def _parse_objective(protocol_json: str) -> dict[str, Any]:
    """Return the protocol in `protocol_json` without its unweighted goals, which are only reported."""
    protocol = Protocol.model_validate_json(protocol_json)
    rules = {
        name: vars(rule) | {"goals": [g for g in rule.goals if g.weight]} for name, rule in protocol.structures.items()
    }
    return vars(protocol) | {"structures": rules}


def _is_mutable(key: str) -> bool:
    return key in MUTABLE_SETTINGS or key.split(".")[0] in MUTABLE_SETTINGS | PATH_SETTINGS


def compute_identity(cohorts: Cohorts) -> dict[str, Any]:
    """Return what a resumed run must share with the run on `cohorts`, by the name under which a change is reported."""
    sampler = cohorts.sampler
    settings = flatten_settings(asdict(sampler.config))
    return {key: value for key, value in settings.items() if not _is_mutable(key)} | {
        "the protocol": sampler.protocol.model_dump_json(exclude_defaults=True, exclude={"class_solutions_deg"}),
        "the machine": describe_machine(sampler.machine),
        "the training patients": list_patients(cohorts.train),
        "the validation patients": list_patients(cohorts.validation),
        "the number of cases": [len(cohorts.train), len(cohorts.validation)],
    }


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.tensorboard_path = path, path / "tensorboard"
        self.latest_path, self.best_path = path / "checkpoints" / "latest.pt", path / "checkpoints" / "best.pt"
        self._state_path, self._previous_path = path / "state" / "current.pt", path / "state" / "previous.pt"

    def get_checkpoint_path(self, step: int) -> Path:
        """Return the path of the numbered checkpoint of `step`."""
        return self.latest_path.with_name(f"step_{step:08d}.pt")

    @contextmanager
    def acquire_lock(self) -> Iterator[Self]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".beamzero-run.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another run is using {self.path}") from None
        try:
            yield self
        finally:
            lock.release()

    def load_state(self, warn: Callable[[str], None]) -> RunState | None:
        """Return the newest valid state, or None if the run is new. A fallback to the previous one is reported to
        `warn`.
        """
        if not self._state_path.exists() and not self._previous_path.exists():
            if self.latest_path.exists() or self.best_path.exists():
                raise InputError(
                    f"{self.path} has checkpoints but no state to resume; use start_from= and a new run_dir"
                )
            return None
        try:
            record = load_record(self._state_path, "run state", FORMAT_VERSION, OLDER_VERSIONS)
        except InputError as error:
            if not self._previous_path.exists() or isinstance(error, storage.NewerFormatError):
                raise
            record = load_record(self._previous_path, "run state", FORMAT_VERSION, OLDER_VERSIONS)
            warn(f"{error}; resuming from the save before it")
            if self._state_path.exists():  # or the next save would rotate it over the valid one
                OutputDirectory(self._state_path.parent).move_to_backup(self._state_path.name)
        state = migrate_state(record["state"], record["format_version"])
        state |= {key: from_record(cls, state[key]) for key, cls in NESTED_RECORDS.items()}
        return from_record(storage.select_class(RunState, state["ring"]), state)

    def prepare_resume(self, state: RunState, cohorts: Cohorts, warn: Callable[[str], None]) -> None:
        """Raise `InputError` if `state` has other settings or patients than `cohorts`, or its files cannot be replaced.

        A saved setting that no longer exists counts as changed, so renaming an option needs a migration.
        """
        notes, expected = state.migrate_identity(cohorts), compute_identity(cohorts)
        saved, current = (_parse_objective(identity["the protocol"]) for identity in (state.identity, expected))
        # A run without `val_tasks` is of release 0.3.0 or earlier, whose generic protocol knew fewer organs.
        is_revised = "val_tasks" not in state.identity and saved["name"] == current["name"] == GENERIC
        if saved != current and is_revised and is_shipped(cohorts.sampler.protocol):
            saved = current
            notes.append(f"this run began with an earlier version of protocol={GENERIC}, which lists fewer organs")
        if saved == current:
            state.identity["the protocol"] = expected["the protocol"]
        for key, value in state.identity.items():
            if not _is_mutable(key) and (key not in expected or expected[key] != value):
                change = "" if key.startswith("the ") else f" from {value} to {expected.get(key, 'unset')}"
                raise InputError(f"cannot resume {self.path}: {key} changed{change}; restore that or use a new run_dir")
        state.identity = expected  # which adds the settings that an earlier release lacked
        for note in notes:
            warn(note)
        for paths in ((self._state_path, self._previous_path), (self.latest_path, self.best_path)):
            directory, names = OutputDirectory(paths[0].parent), [path.name for path in paths]
            directory.register_files(names)  # a copied run may lack its manifests
            directory.check_writable(names)

    def save_state(self, state: RunState) -> None:
        """Write `state`, and keep the current file as the previous one."""
        OutputDirectory(self._state_path.parent).rename_file(self._state_path.name, self._previous_path.name)
        record = to_record(state)
        record |= {key: to_record(record[key]) for key in NESTED_RECORDS}
        storage.save_record(self._state_path, "run state", FORMAT_VERSION, {"state": record})

    def write_config(self, settings: dict[str, Any], warn: Callable[[str], None]) -> None:
        """Write `settings` to config.yaml or, with a note to `warn`, beside it if that file is the user's."""
        directory, name = OutputDirectory(self.path, "train"), "config.yaml"
        if directory.find_unmanaged_files([name]):
            name = "config.beamzero.yaml"
            warn(f"{self.path / 'config.yaml'} is yours and is left alone; the run's settings are in {name}")
        directory.write_text(name, yaml.safe_dump(settings, sort_keys=False))
