"""Problems small enough to enumerate, and runs short enough to repeat."""

from beamzero.api.planning import Plan
from beamzero.cases.cohort import load_case
from beamzero.dose.fidelity import Fidelity
from beamzero.fmo.config import FmoConfig
from beamzero.networks.config import NetworkConfig
from beamzero.planning.config import PlanConfig
from beamzero.planning.plan import build_plan
from beamzero.planning.selection import select_angles, select_beams
from beamzero.planning.task import PlanningInputs
from beamzero.runtime.config import RuntimeConfig
from beamzero.selfplay.config import GameConfig, LearnerConfig, TrainConfig

COARSE = FmoConfig(Fidelity(15, 1500, 10, 1e-4), Fidelity(15, 3000, 10, 1e-4))
COARSE_OPTIONS = [
    *(
        f"fmo.{fidelity}.{option}"
        for fidelity in ("search", "full")
        for option in ("beamlet_mm=15", "voxels=1500", "ray_mm=10")
    ),
    "beams=3",
    "candidates=12",
]
TINY_RUN_OPTIONS = [
    *COARSE_OPTIONS,
    "minutes=1000",  # so that a run ends by its episodes, however slow the machine
    "count=2",
    "val_count=1",
    "val_tasks=2",
    "val_budget=0",
    "game.games=2",
    "game.exchanges=1",
    "learner.steps_per_episode=2",
    "learner.batch_episodes=2",
]


def make_plan_config(**changes):
    """Return a coarse three-beam prostate `PlanConfig`, with `changes` applied."""
    return PlanConfig(**{"beams": 3, "candidates": 12, "fmo": COARSE, "protocol": "prostate"} | changes)


def load_small_inputs(source="synthetic:7", **changes):
    """Return the planning inputs of the case `source`, with `changes` applied to the coarse configuration."""
    return PlanningInputs.from_case(load_case(source), make_plan_config(**changes))


def make_train_config(run_dir, **changes):
    """Return the `TrainConfig` of a six-episode inline run in `run_dir`, with `changes` applied."""
    settings = {
        "run_dir": str(run_dir),
        "beams": 3,
        "candidates": 12,
        "fmo": COARSE,
        "count": 2,
        "val_count": 1,
        "val_tasks": 2,
        "val_budget": 0,
        "episodes": 6,
        "minutes": 1000,
        "validate_every": 1000,
        "network": NetworkConfig(16, 2),
        "game": GameConfig(games=2, exchanges=1),
        "learner": LearnerConfig(steps_per_episode=2, batch_episodes=2, window=3, reservoir=4),
        "runtime": RuntimeConfig("inline"),
    }
    return TrainConfig(**settings | changes)


def plan_by_method(inputs, config, method="auto"):
    return Plan.from_result(build_plan(select_beams(inputs, config, method)))


def plan_at_angles(inputs, config, angles_deg):
    return Plan.from_result(build_plan(select_angles(inputs, config, angles_deg)))
