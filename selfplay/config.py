"""Settings of a training run."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from beamzero.errors import InputError
from beamzero.fmo.config import FmoConfig
from beamzero.mcts.config import TreeConfig
from beamzero.networks.config import NetworkConfig
from beamzero.planning.config import ProblemConfig
from beamzero.runtime.config import RuntimeConfig, WorkerResources, require_positive

MIN_TRAINED_BEAMS, MAX_TRAINED_BEAMS = 3, 12
DEVICE_DEFAULTS = {"cpu": (1, 1, 1), "cuda": (256, 16, 4)}  # concurrent, tasks_per_anatomy and batch_factor


@dataclass
class GameConfig:
    games: int = 0  # per episode, which is one task; 0 means 1, or 12 for a network of release 0.2.0
    # For these two, 0 selects the solving device's value in DEVICE_DEFAULTS.
    concurrent: int = 0  # episodes, each of another task, that one actor advances in lockstep
    tasks_per_anatomy: int = 0  # consecutive tasks that share one generated and traced anatomy
    iterations: int = 8  # of the solver in each round of sequential halving; 0 solves every set to the end
    opening_share: float = 0.0  # of the games, in which both players start from full sets that the network proposes
    verified: int = 3  # sets that the search for an added beam solves
    exchanges: int = 8  # turns that each player has once its set is full
    opponent: str = "average"  # or latest: the best-response policy itself
    vary_anatomy: bool = True  # and the isocentre and the voxel sample
    vary_weights: bool = True  # and the prescription, the goals and the forbidden sectors
    noncoplanar_share: float = 0.4  # of the tasks, under geometry=noncoplanar
    other_beams: list[int] = field(default_factory=list)  # set sizes played besides `beams`
    other_beams_share: float = 0.3

    def __post_init__(self) -> None:
        require_positive("game.", self, "verified", "exchanges")
        for name in ("noncoplanar_share", "opening_share"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"game.{name} must lie between 0 and 1, not {getattr(self, name)}")
        for name in ("games", "concurrent", "tasks_per_anatomy", "iterations"):
            if getattr(self, name) < 0:
                raise InputError(f"game.{name} must not be negative, not {getattr(self, name)}")
        if self.opponent not in ("average", "latest"):
            raise InputError(f"game.opponent must be average or latest, not {self.opponent!r}")


@dataclass
class GameLogConfig:
    megabytes: float = 500.0  # beyond which the oldest games are dropped; 0 logs none

    def __post_init__(self) -> None:
        if not self.megabytes >= 0:
            raise InputError("game_log.megabytes must not be negative")


@dataclass
class LearnerConfig:
    learning_rate: float | None = None  # by default 0.003 from random weights, and a tenth of it with `start_from`
    warmup_steps: int = 50
    halving_steps: int = 4000  # the rate is halved by this step, a third by twice as many, and so on
    weight_decay: float = 0.05
    averaging: float = 0.995  # actors and checkpoints get this moving average of the weights
    steps_per_episode: int = 8
    batch_episodes: int = 16  # per learner and step, from the reservoir; half as many come from the window
    # Multiplies the batch and the reservoir. Its square divides the steps, and multiplies `window`, `lag_episodes` and
    # `validate_every`. 0 selects the solving device's value in DEVICE_DEFAULTS.
    batch_factor: int = 0
    window: int = 200  # recent episodes, which a third of each batch comes from
    reservoir: int = 3000  # a uniform sample of all episodes, which alone trains the average policy
    reservoir_mb: float = 2000.0  # beyond which the reservoir holds fewer episodes
    lag_episodes: int = 16  # play waits when learning is this far behind
    inverse_weight: float = 0.0  # of AC-State's multi-step inverse loss

    def __post_init__(self) -> None:
        sizes = ("steps_per_episode", "batch_episodes", "window", "reservoir", "lag_episodes")
        require_positive("learner.", self, "reservoir_mb", "warmup_steps", "halving_steps", *sizes)
        if self.learning_rate is not None:
            require_positive("learner.", self, "learning_rate")
        if not 0 <= self.averaging < 1 or self.weight_decay < 0:
            raise InputError("learner.averaging must be at least 0 and below 1, and weight_decay not negative")
        if not 0 <= self.inverse_weight < math.inf:
            raise InputError(f"learner.inverse_weight must be 0 or more, not {self.inverse_weight}")
        if self.batch_factor < 0:
            raise InputError(f"learner.batch_factor must not be negative, not {self.batch_factor}")

    @property
    def batch_size(self) -> int:
        """The number of episodes that a step draws from the reservoir."""
        return self.batch_episodes * (self.batch_factor or 1)

    @property
    def episode_period(self) -> int:
        """The number of episodes that earn `steps_per_episode` steps."""
        return (self.batch_factor or 1) ** 2

    def count_steps(self, episode_count: int) -> int:
        """Return the number of steps that `episode_count` episodes earn."""
        return episode_count * self.steps_per_episode // self.episode_period

    def count_episodes(self, step_count: int) -> float:
        """Return the number of episodes that earn `step_count` steps."""
        return step_count * self.episode_period / self.steps_per_episode


@dataclass
class TrainConfig(ProblemConfig):
    run_dir: str = "runs/train"
    cases: str = "synthetic"
    count: int | None = None  # use only the first so many
    generated: int = 0  # patients that join `cases`
    generated_sites: list[str] = field(default_factory=list)  # which those take in turn; by default all
    val_cases: str | None = None  # by default, every eighth of `cases` is held out
    val_count: int | None = None
    val_tasks: int = 24  # the minimum number of tasks on which checkpoints are compared
    val_budget: int = 16  # solves of `search` on each of those tasks; 0 validates the cheaper `dual_policy` instead
    beams: int | None = None  # by default 3 to 12
    minutes: float = 60.0  # of this command; running it again trains for as long again
    episodes: int | None = None  # of the whole run
    extra_steps: int = 0  # of the whole run, learnt from the games that it has once `episodes` are played
    algorithm: str = "self_play"  # or fitted_q, which learns from `log` and plays no games
    log: str | None = None  # the run_dir of the run whose games fitted_q learns from
    teacher: str = "self_play"  # or column_generation, which is what `pretrain` sets
    start_from: str | None = None  # a checkpoint whose weights a new run begins with
    validate_every: int = 100  # episodes
    save_every_s: float = 60.0
    # The network's error dwarfs what planning's finer leaves resolve, so rewards are cheaper.
    fmo: FmoConfig = field(default_factory=lambda: FmoConfig(replace(FmoConfig().search, leaf_mm=15.0)))
    search: TreeConfig = field(default_factory=lambda: TreeConfig(simulations=6, considered=3, value_scale=0.5))
    network: NetworkConfig = field(default_factory=NetworkConfig)
    game: GameConfig = field(default_factory=GameConfig)
    game_log: GameLogConfig = field(default_factory=GameLogConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("", self, "validate_every")
        if self.val_tasks < 2:
            raise InputError(f"val_tasks must be at least 2 for a paired comparison, not {self.val_tasks}")
        if self.val_budget and self.val_budget < 8:
            raise InputError(f"val_budget must be 0 or at least 8, not {self.val_budget}")
        if not self.cases:
            raise InputError("cases= is required: the directory of training patients")
        if not self.minutes >= 0 or min(self.episodes or 0, self.extra_steps, self.generated) < 0:
            raise InputError("minutes, episodes, extra_steps and generated must not be negative")
        if self.algorithm not in ("self_play", "fitted_q"):
            raise InputError(f"algorithm must be self_play or fitted_q, not {self.algorithm!r}")
        if (self.algorithm == "fitted_q") != bool(self.log):
            raise InputError("algorithm=fitted_q and log=RUN_DIR go together")
        if self.log and Path(self.log).expanduser().resolve() == Path(self.run_dir).expanduser().resolve():
            raise InputError(f"{self.log} is the run that is learnt from, so give another run_dir=")
        if self.teacher not in ("self_play", "column_generation"):
            raise InputError(f"teacher must be self_play or column_generation, not {self.teacher!r}")

    @property
    def solver_resources(self) -> WorkerResources:
        """The resources of the workers that solve: the FMO workers if there are any, or else the actors."""
        return self.runtime.fmo_workers if self.runtime.fmo_workers.count else self.runtime.actors

    @property
    def solver_device(self) -> str:
        return "cuda" if self.solver_resources.gpus else self.fmo.device

    def resolve_device_defaults(self) -> Self:
        """Return a copy in which the settings that are 0 have their values for the solving device."""
        concurrent, tasks_per_anatomy, batch_factor = DEVICE_DEFAULTS[self.solver_device]
        game, learner = self.game, replace(self.learner, batch_factor=self.learner.batch_factor or batch_factor)
        game = replace(
            game,
            concurrent=game.concurrent or concurrent,
            tasks_per_anatomy=game.tasks_per_anatomy or tasks_per_anatomy,
        )
        return replace(self, game=game, learner=learner)
