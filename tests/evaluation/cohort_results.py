"""Hand-made results for the tests of cohort statistics."""

from beamzero.evaluation.doses import DVH_PERCENT
from beamzero.evaluation.results import Result


def make_dose(mean_gy, prescription_gy=None):
    """Return a dose that is uniform on [0, 2 * `mean_gy`]: a target's if `prescription_gy` is given."""
    return {
        "role": "target" if prescription_gy else "organ",
        "prescription_gy": prescription_gy,
        "readings": {"mean": {"value": mean_gy, "unit": "Gy", "is_reported": True, "higher_is_better": False}},
        "dvh_gy": list(2 * mean_gy * (1 - DVH_PERCENT / 100)),
    }


def make_result(case, method, mean_gy, organ="Rectum", seed=0, objective=1, targets=None, fractions=None):
    """Return a result with `mean_gy` in `organ`, a goal of 25 Gy on that, and `targets` (name -> Gy)."""
    doses = {organ: make_dose(mean_gy)} | {name: make_dose(gy, gy) for name, gy in (targets or {}).items()}
    goals = {f"{organ} mean ≤ 25 Gy": mean_gy <= 25}
    return Result(
        case, method, seed, [0.0], objective, objective, 0, 0.0, goals, [], None, True, [], doses=doses,
        fractions=fractions,
    )  # fmt: skip
