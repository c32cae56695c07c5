"""Runs searches on sets of tasks, and appends their J at full fidelity and their CPU seconds to a CSV file.

    python -m beamzero.benchmarks.agent_gaps OUT.csv validation search@32 bayesian@32 --cases openkbp/validation
    python -m beamzero.benchmarks.agent_gaps OUT.csv weights search@32 no_tree@32 --cases openkbp/validation --count 33
    python -m beamzero.benchmarks.agent_gaps OUT.csv sphere search@32 mcts@32 --count 60
    python -m beamzero.benchmarks.agent_gaps OUT.csv real search@32 --plans 'case=lung prescription=60 fractions=30'

An arm is a method or one of `ablations`, with its budget. Its seconds include tracing but not the finalists, which cost
every arm the same. Rows that the file has are not run again. Run as a file with PYTHONPATH set to an earlier tree, it
measures that tree's methods; `--suffix` then tells their rows apart.
"""

import argparse
import csv
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import count, islice, product
from pathlib import Path

import numpy as np

from beamzero.benchmarks.timing import use_one_core
from beamzero.cases.cohort import get_case_name, list_cases, load_case
from beamzero.fmo.scorer import Scorer
from beamzero.networks.checkpoint import DEFAULT_CHECKPOINT, Checkpoint
from beamzero.planning.attempt import Attempt
from beamzero.planning.config import GEOMETRIES, PlanConfig
from beamzero.planning.methods import METHODS
from beamzero.planning.random_tasks import Variety, draw_task
from beamzero.planning.selection import select_finalists
from beamzero.planning.task import PlanningInputs, Task

COLUMNS = ("set", "task", "arm", "objective", "search_objective", "seconds")
DRAW_COUNT, MAX_WEIGHT_FACTOR = 5, 5.0  # of the set `weights`: each weight is scaled by a log-uniform factor
FIRST_SPHERE_SEED, SPHERE_BEAM_COUNTS = 3_000_000, ((5, 9), (12, 16))
NamedTask = tuple[str, partial[Task]]


def load_task(source: str, config: PlanConfig, draw: int | None = None) -> Task:
    """Return the task of the case `source` under `config`, with the random weights numbered `draw` if it is set."""
    task = PlanningInputs.from_case(load_case(source), config).build_task(config)
    if draw is None:
        return task
    names = sorted(task.setup.patient.protocol.structures)
    factors = dict(zip(names, MAX_WEIGHT_FACTOR ** np.random.default_rng(draw).uniform(-1, 1, len(names)), strict=True))
    return replace(task, setup=replace(task.setup, weights={n: w * factors[n] for n, w in task.setup.weights.items()}))


def draw_sphere_task(index: int) -> Task:
    variety = Variety(beams=SPHERE_BEAM_COUNTS[index % 2], noncoplanar=1.0)
    return draw_task(load_case(f"synthetic:mixed:{FIRST_SPHERE_SEED + index}"), index, variety=variety)


def list_tasks(name: str, cases: str, plans: Sequence[str]) -> Iterator[NamedTask]:
    """Yield the tasks of the set `name`, each with its loader. A prefix of them is a fair sample."""
    if name == "sphere":
        yield from ((str(index), partial(draw_sphere_task, index)) for index in count())
    elif name == "real":
        for plan, geometry in product(plans, GEOMETRIES):
            source, *options = shlex.split(plan.removeprefix("case="))
            values = {key: float(value) for key, value in (option.split("=") for option in options)}
            fractions = int(values["fractions"]) if "fractions" in values else None
            config = PlanConfig(geometry=geometry, prescription=values.get("prescription"), fractions=fractions)
            yield f"{get_case_name(source)} {geometry}", partial(load_task, source, config)
    else:
        sources = list_cases(cases, None, "test")
        for offset, (index, source) in product(range(DRAW_COUNT if name == "weights" else 1), enumerate(sources)):
            draw = (index + offset) % DRAW_COUNT if name == "weights" else None
            label = get_case_name(source) + ("" if draw is None else f" {draw}")
            yield label, partial(load_task, source, PlanConfig(), draw)


def measure_arm(arm: str, task: Task, checkpoint: Checkpoint, full: Scorer) -> tuple[float, float, float]:
    """Return the last three `COLUMNS` of `arm` on `task`. `full` scores the finalists."""
    name, _, budget = arm.partition("@")
    method = METHODS.get(name)
    selector = method.load_selector() if method else import_module("beamzero.benchmarks.ablations").SELECTORS[name]
    attempt, start_s = (
        Attempt(task, PlanConfig(budget=int(budget or PlanConfig.budget)), checkpoint),
        time.process_time(),
    )
    beams = selector(attempt)
    seconds, has_finalists = time.process_time() - start_s, attempt.calls and (not method or method.finalists)
    best = full.find_best(select_finalists(attempt)) if has_finalists else beams
    return full.score([best])[0], attempt.scorer.score([beams])[0], round(seconds, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("set", choices=("validation", "weights", "sphere", "real"))
    parser.add_argument("arms", nargs="+")
    parser.add_argument("--cases", default="")
    parser.add_argument("--plans", nargs="+", default=[], help="each a case, with any prescription= and fractions=")
    parser.add_argument("--count", type=int, default=60, help="of the tasks")
    parser.add_argument("--checkpoint", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--suffix", default="")
    arguments = parser.parse_args()
    checkpoint = Checkpoint.load(arguments.checkpoint)
    with arguments.out.open("a+", newline="", encoding="utf-8", buffering=1) as file, use_one_core():
        file.seek(0)
        finished, writer = {tuple(row[:3]) for row in csv.reader(file)}, csv.writer(file, lineterminator="\n")
        writer.writerows([] if finished else [COLUMNS])
        for arm in {arm.partition("@")[0] for arm in arguments.arms}:  # loads compiled code
            measure_arm(
                f"{arm}@12", task := load_task("synthetic:0", PlanConfig(beams=3)), checkpoint, Scorer(task.setup)
            )
        for name, load in islice(list_tasks(arguments.set, arguments.cases, arguments.plans), arguments.count):
            if arms := [arm for arm in arguments.arms if (arguments.set, name, arm + arguments.suffix) not in finished]:
                full = Scorer((task := load()).setup, full=True)
                for arm in arms:
                    writer.writerow(
                        [arguments.set, name, arm + arguments.suffix, *measure_arm(arm, task, checkpoint, full)]
                    )


if __name__ == "__main__":
    main()
