"""Every method of choosing beams, with its traits. This module loads no torch, so that the help is instant."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from beamzero.errors import InputError

if TYPE_CHECKING:
    from beamzero.planning.attempt import Selector


@dataclass(frozen=True)
class SelectionMethod:
    """A way of choosing beams, and what the help, planning, evaluation and the result cache must know of it."""

    description: str  # one line of the help
    function: str | None  # as `module.name` in planning.selectors; None for those that `select_beams` resolves itself
    learned: bool = False  # it chooses with a checkpoint's trained weights
    uses_architecture: bool = False  # it reads only the shape of a checkpoint's network
    finalists: bool = True  # whether its best sets are solved again at full fidelity, to choose between them
    deterministic: bool = False  # the seed does not change its beams
    uses_class_solution: bool = False
    registered: Selector | None = None  # a user's own, in place of `function`
    # As `module.name` in planning: builds the result of a method that takes its dose from the case and selects nothing.
    result_function: str | None = None

    @property
    def reads_checkpoint(self) -> bool:
        return self.learned or self.uses_architecture

    def load_selector(self) -> Selector:
        """Import and return the function that runs the method."""
        if self.registered:
            return self.registered
        assert self.function, "select_beams resolves this method itself"
        return resolve_name(f"beamzero.planning.selectors.{self.function}")

    def load_result_builder(self) -> Callable[..., Any]:
        """Import and return the function that replaces `build_plan` if the method has a fixed dose."""
        return resolve_name(f"beamzero.planning.{self.result_function}")


_learned, _deterministic = partial(SelectionMethod, learned=True), partial(SelectionMethod, deterministic=True)
_from_class_solution = partial(SelectionMethod, uses_class_solution=True)
_learned_search = partial(_learned, uses_class_solution=True)
METHODS = {
    "auto": _learned_search("search, or bayesian where a checkpoint of release 0.2.0 does not suit the case", None),
    "search": _learned_search("tree search on a Gaussian process, guided by the network", "learned.run_search"),
    "policy": _learned("the network alone, without a solve", "learned.run_policy"),
    "dual_policy": _learned("the network with one solve for each beam", "learned.run_dual_policy", finalists=False),
    "untrained_policy": SelectionMethod(
        "policy with random weights", "learned.run_untrained_policy", uses_architecture=True
    ),
    "mcts": _learned("search without the Gaussian process: the network's exchanges alone", "learned.run_mcts"),
    "hierarchical": _learned("mcts from clusters of directions down to single ones", "learned.run_hierarchical"),
    "uniform_mcts": SelectionMethod("mcts without a network", "ablations.run_uniform_mcts"),
    "bayesian": _deterministic("search without a network", "ablations.run_bayesian", uses_class_solution=True),
    "equispaced": _deterministic("even spacing from 0°", "classical.select_equispaced"),
    "class_solution": _deterministic(
        "the protocol's fixed set", "classical.select_class_solution", uses_class_solution=True
    ),
    "random": SelectionMethod("the best of random sets", "classical.run_random_search"),
    "column_generation": _deterministic(
        "adds the beam that most violates the optimality conditions", "classical.run_column_generation"
    ),
    "greedy": _deterministic("adds the best beam, solving for every candidate", "classical.run_greedy"),
    "local_search": _from_class_solution("pattern search, one beam at a time", "classical.run_local_search"),
    "gradient_search": _from_class_solution("gradient descent on the beam angles", "classical.run_gradient_search"),
    "annealing": _from_class_solution("simulated annealing", "classical.run_annealing"),
    "exchange": _from_class_solution("replaces each beam with the best priced candidates", "exchange.run_exchange"),
    "group_sparsity": _deterministic(
        "optimises all beams at once, with a penalty on using each", "group_sparsity.run_group_sparsity"
    ),
    "arc_gradient": _deterministic(
        "for a hybrid: adds the beams with the largest gradient, as FusionArc does", "arc_gradient.run_arc_gradient"
    ),
    "exhaustive": _deterministic("solves every set", "classical.run_exhaustive"),
    "clinic": _deterministic("the angles of the case's own plan", None),
    "clinic_plan": _deterministic(
        "the case's own RTPLAN, with its leaves and monitor units, recomputed",
        None,
        result_function="clinic_result.build_recomputed_result",
    ),
    "clinic_dose": _deterministic(
        "the case's own RTDOSE, as it is", None, result_function="clinic_result.build_stored_result"
    ),
}
LEARNED = tuple(name for name, method in METHODS.items() if method.learned)
FALLBACK = "bayesian"  # of `auto` where no checkpoint suits: the best on training patients, in both geometries


def has_fixed_dose(name: str) -> bool:
    """Return whether the method called `name` takes its dose from the case. Any other label, like `given`, does not."""
    return name in METHODS and METHODS[name].result_function is not None


def get_method(name: str) -> SelectionMethod:
    """Return the method called `name`, or raise an `InputError` that lists the names."""
    if name not in METHODS:
        raise InputError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
    return METHODS[name]
