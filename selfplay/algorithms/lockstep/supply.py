"""Generates and traces the tasks that an actor is assigned, in its own process or ahead of play in a pool of others."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from beamzero.agent.observations import find_neighbours, select_cover
from beamzero.agent.solves.solvers import BankGroup, GroupSolver, ResidentTask, ScorerGroup
from beamzero.dose.bank import TracedAnatomy
from beamzero.dose.geometry.beams import BeamRules
from beamzero.dose.pencil import PencilBeam
from beamzero.fmo.bank import BankObjective
from beamzero.fmo.config import FmoConfig
from beamzero.fmo.objectives.smooth import SmoothObjective
from beamzero.fmo.scorer import Scorer, Setup
from beamzero.fmo.solvers.factory import LbfgsSolver
from beamzero.game.beam_game import BeamGame
from beamzero.networks.feature_sources import blur_prescription
from beamzero.planning.task import Task
from beamzero.runtime.executors import create_process_pool
from beamzero.selfplay.records.games import LoggedTask
from beamzero.selfplay.solvers import COVER_FRACTION
from beamzero.selfplay.tasks import EpisodeAssignment, PackedCase, TaskSampler

MIN_BANK_TASK_COUNT, MAX_BANK_COUNT = 32, 4  # in the groups of one call
AnatomyKey = tuple[PackedCase, int]  # a case, and the number of its variation


@dataclass(frozen=True)
class TaskDescription:
    """What the players and the game log need of a task."""

    logged: LoggedTask
    rules: BeamRules
    cover: np.ndarray  # of `select_cover`
    neighbours: np.ndarray  # of `find_neighbours`


@dataclass
class PreparedAnatomy:
    """The tasks of one anatomy, in the order of their numbers."""

    descriptions: list[TaskDescription]
    tasks: Sequence[Setup | ResidentTask]
    traced: Scorer | None = None  # whose beams the scorers of `tasks` share


class TaskGroup(NamedTuple):
    """Episodes that can be played in lockstep."""

    numbers: list[int]
    tasks: list[TaskDescription]
    solver: GroupSolver


def prepare_anatomy(sampler: TaskSampler, key: AnatomyKey) -> PreparedAnatomy:
    """Generate the tasks of the anatomy `key`, and trace what their solves on the device of `sampler` will need."""
    (case, anatomy_number), count = key, sampler.tasks_per_anatomy
    family = sampler.to_device("cpu").sample_family(case.load_case(), anatomy_number)
    numbers, device = range(anatomy_number * count, (anatomy_number + 1) * count), sampler.config.fmo.device
    tasks, rules = [sampler.select_task(family, number) for number in numbers], family.first.rules
    cover = select_cover(rules, COVER_FRACTION, family.first.setup.sample_seed)
    neighbours, _ = find_neighbours(rules), (rules.candidates.sides, rules.candidates.neighbours)  # which are cached
    logged = [LoggedTask.from_task(case, *pair) for pair in zip(numbers, tasks, strict=True)]
    descriptions = [
        TaskDescription(each, task.rules, cover, neighbours) for each, task in zip(logged, tasks, strict=True)
    ]
    traced = Scorer(family.first.setup)
    if device != "cpu":
        fmo = replace(family.first.setup.config, device=device)
        return PreparedAnatomy(
            descriptions, _prepare_residents(tasks, traced) or [replace(t.setup, config=fmo) for t in tasks]
        )
    if isinstance(traced.influence, PencilBeam):
        traced.influence.load_beams(cover[: traced.influence.capacity].tolist())
    return PreparedAnatomy(descriptions, [task.setup for task in tasks], traced)


def _prepare_residents(tasks: list[Task], traced: Scorer) -> list[ResidentTask]:
    """Return `tasks` for a bank, or none unless they use the pencil beam and L-BFGS, without structure terms."""
    if not isinstance(traced.solver, LbfgsSolver) or not isinstance(traced.influence, PencilBeam):
        return []
    anatomy, residents = TracedAnatomy.from_engine(traced.influence, np.flatnonzero(tasks[0].rules.allowed)), []
    for task in tasks:
        scorer = Scorer(task.setup, traced=traced)
        if not isinstance(objective := scorer.solver.objective, SmoothObjective) or objective.terms:
            return []
        residents.append(ResidentTask(anatomy, BankObjective.from_objective(objective), blur_prescription(scorer)))
    return residents


def open_banks(
    residents: Sequence[tuple[int, TaskDescription, ResidentTask]], config: FmoConfig
) -> Iterator[TaskGroup]:
    """Yield groups of `residents`, each of which has its episode's number first, with banks on the device of `config`.

    A bank pads every task to its largest, so tasks with fields of similar size share one.
    """
    order = np.argsort([task.anatomy.grid.size for _, _, task in residents], kind="stable")
    for rows in (
        np.array_split(order, np.clip(len(order) // MIN_BANK_TASK_COUNT, 1, MAX_BANK_COUNT)) if residents else ()
    ):
        numbers, tasks, parts = map(list, zip(*(residents[row] for row in rows), strict=True))
        game = BeamGame([task.rules for task in tasks])
        yield TaskGroup(numbers, tasks, BankGroup(game, parts, [task.cover for task in tasks], config))


class TaskSupply:
    """Prepares the tasks of `sampler` with `worker_count` processes, if any. No result depends on that count."""

    def __init__(self, sampler: TaskSampler, worker_count: int = 0) -> None:
        self._sampler, self._worker_count = sampler, worker_count
        self._pool: Executor | None = None
        self._pending: dict[AnatomyKey, Future[PreparedAnatomy]] = {}
        self._anatomies: dict[AnatomyKey, PreparedAnatomy] = {}

    def open_groups(
        self, assignments: Sequence[EpisodeAssignment], upcoming: Sequence[EpisodeAssignment] = ()
    ) -> list[TaskGroup]:
        """Return `assignments` as groups for banks and one for scorers, if any. The pool starts on `upcoming`."""
        count, residents, scored = self._sampler.tasks_per_anatomy, [], []
        keys, next_keys = ([(case, number // count) for case, number in each] for each in (assignments, upcoming))
        self._load_anatomies(keys, next_keys)
        for (_, number), anatomy in zip(assignments, map(self._anatomies.__getitem__, keys), strict=True):
            description, task = anatomy.descriptions[number % count], anatomy.tasks[number % count]
            if isinstance(task, ResidentTask):
                residents.append((number, description, task))
            else:
                anatomy.traced = Scorer(task, traced=anatomy.traced)
                scored.append((number, description, anatomy.traced))
        groups = [*open_banks(residents, self._sampler.config.fmo)]
        if scored:
            numbers, tasks, scorers = map(list, zip(*scored, strict=True))
            groups.append(TaskGroup(numbers, tasks, ScorerGroup(scorers, [task.cover for task in tasks])))
        return groups

    def call_functions(self, functions: Sequence[Callable[..., Any]], *arguments: Any) -> list[Any]:
        """Return each of `functions` applied to `arguments`, computed in the pool if there is one."""
        futures = [self._submit_call(function, *arguments) for function in functions]
        return [self._get_result(*pair, *arguments) for pair in zip(futures, functions, strict=True)]

    def close(self) -> None:
        """End the pool's processes. A later call starts others."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._pending = None, {}

    def _load_anatomies(self, keys: list[AnatomyKey], next_keys: list[AnatomyKey]) -> None:
        """Wait for the anatomies `keys`, let the pool start on `next_keys`, and drop all others."""
        self._anatomies = {key: each for key, each in self._anatomies.items() if key in keys}
        prepare = partial(prepare_anatomy, self._sampler)
        missing = [key for key in dict.fromkeys(keys + next_keys) if key not in self._anatomies]
        futures = {key: self._pending.get(key) or self._submit_call(prepare, key) for key in missing}
        self._anatomies |= {key: self._get_result(futures.pop(key), prepare, key) for key in missing if key in keys}
        self._pending = {key: future for key, future in futures.items() if future}

    def _submit_call(self, function: Callable[..., Any], *arguments: Any) -> Future[Any] | None:
        if not self._worker_count:
            return None
        self._pool = self._pool or create_process_pool(self._worker_count)
        try:
            return self._pool.submit(function, *arguments)
        except BrokenProcessPool:
            self.close()
            return None

    @staticmethod
    def _get_result(future: Future[Any] | None, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the result of `future`, or else compute it here, as when the pool has lost a process."""
        with suppress(BrokenProcessPool):
            if future:
                return future.result()
        return function(*arguments)
