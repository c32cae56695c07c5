"""Settings of the dose and fluence optimisation layer."""

from dataclasses import dataclass, field, replace
from typing import Self

from beamzero.dose.fidelity import Fidelity
from beamzero.errors import InputError

FAMILIES = ("penalty", "least_squares", "linear")
SOLVERS = ("auto", "chambolle_pock", "admm")
SPHERE_VOXEL_FACTOR = 2
GPU_WIDTH = 32


@dataclass
class FmoConfig:
    """The two fidelities, the solver, and where and within what limits it runs."""

    # How beamlets line up with the target's edges decides between near-best sets, and only their width across
    # the gantry's plane changes that from one angle to the next. So search coarsens the leaves alone.
    search: Fidelity = field(default_factory=lambda: Fidelity(5.0, 10_000, 6.0, 2e-3, leaf_mm=10.0))
    full: Fidelity = field(default_factory=lambda: Fidelity(5.0, None, 3.0, 1e-4))
    solver: str = "auto"
    device: str = "cpu"
    cache_mb: int = 400  # of beam influence, per patient and fidelity
    max_iterations: int = 20_000  # a solve that reaches this count raises an error
    cuda_graphs: bool = False  # true replays an iteration's kernels from a graph
    compiled: bool = False  # true fuses the dose operator of a bank of tasks with torch.compile

    def __post_init__(self) -> None:
        if self.solver not in SOLVERS:
            raise InputError(f"fmo.solver must be one of {', '.join(SOLVERS)}, not {self.solver!r}")
        if self.device not in ("cpu", "cuda"):
            raise InputError(f"fmo.device must be cpu or cuda, not {self.device!r}")
        for name, fidelity in (("search", self.search), ("full", self.full)):
            sizes = (fidelity.beamlet_mm, fidelity.beamlet_mm if fidelity.leaf_mm is None else fidelity.leaf_mm)
            if not (all(2 <= size <= 50 for size in sizes) and 1 <= fidelity.ray_mm <= 20):
                raise InputError(f"fmo.{name}: beamlet_mm and leaf_mm must be 2 to 50, and ray_mm 1 to 20")
            if not 0 < fidelity.tolerance < 1 or (fidelity.voxels is not None and fidelity.voxels < 100):
                raise InputError(f"fmo.{name}: tolerance must lie between 0 and 1, and voxels be 100 or more")

    @property
    def width(self) -> int:
        """The number of sets that a method should submit at once to keep the device busy."""
        return GPU_WIDTH if self.device == "cuda" else 1

    def adapt_to_sphere(self) -> Self:
        """Return a copy with the search fidelity that ranks oblique beams as accurately as coplanar ones.

        Oblique beams rotate their view of the target about both axes, so beamlets are square. They also cross more
        tissue, so more voxels are sampled.
        """
        voxels = self.search.voxels and SPHERE_VOXEL_FACTOR * self.search.voxels
        return replace(self, search=replace(self.search, leaf_mm=None, voxels=voxels))
