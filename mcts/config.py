"""The search's settings."""

import math
from dataclasses import dataclass
from numbers import Integral

ALGORITHMS = ("gumbel", "puct")


@dataclass
class TreeConfig:
    """Settings of one search. Mutable and plainly typed, so that it can serve as a Hydra schema."""

    algorithm: str = "gumbel"  # or "puct"
    simulations: int = 16

    # Gumbel. Values rescaled to [0, 1] join the logits, times value_scale · (visit_offset + most visits).
    considered: int = 8  # root candidates
    value_scale: float = 0.1
    visit_offset: float = 50.0
    gumbel_scale: float = 1.0  # 0 makes the search deterministic

    # PUCT
    c_puct: float = 1.25
    dirichlet_alpha: float = 0.3
    dirichlet_fraction: float = 0.25  # 0 makes the search deterministic

    def __post_init__(self) -> None:
        self.check_values()

    def check_values(self) -> None:
        """Raise ValueError, naming the field, if a setting is out of range."""
        if self.algorithm not in ALGORITHMS:
            raise ValueError(f"algorithm must be one of {', '.join(ALGORITHMS)}, not {self.algorithm!r}")
        for name in ("simulations", "considered"):
            count = getattr(self, name)
            if not isinstance(count, Integral) or int(count) < 1:
                raise ValueError(f"{name} must be a positive integer, not {count!r}")
        for name in ("value_scale", "visit_offset", "gumbel_scale", "c_puct"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {getattr(self, name)!r}")
        if not 0 < self.dirichlet_alpha < math.inf:
            raise ValueError(f"dirichlet_alpha must be finite and positive, not {self.dirichlet_alpha!r}")
        if not 0 <= self.dirichlet_fraction <= 1:
            raise ValueError(f"dirichlet_fraction must lie in [0, 1], not {self.dirichlet_fraction!r}")
