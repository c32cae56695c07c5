"""A small study from Python: your own protocol, penalty and selector, compared with built-in methods.

    python examples/own_method.py runs/example

It uses generated patients and few beams, so that it takes seconds.
"""

import sys
from pathlib import Path

import numpy as np
from torch import Tensor

import beamzero


def compute_cubic_overdose(dose_gy: Tensor, volume_fraction: Tensor, limit_gy: float) -> Tensor:
    """Return the mean cubed excess of `dose_gy` over `limit_gy`, which penalises hot spots more than a square does."""
    return (dose_gy - limit_gy).relu() ** 3 @ volume_fraction


def select_best_rotation(attempt: beamzero.Attempt) -> tuple[int, ...]:
    """Return the rotation of evenly spaced beams that gives the lowest J within the budget of `attempt`."""
    rules = attempt.rules
    even_deg = np.arange(rules.beams) * 360 / rules.beams
    starts_deg = np.linspace(0, 360 / rules.beams, attempt.calls_left, endpoint=False)
    attempt.score([rules.nearest(start_deg + even_deg) for start_deg in starts_deg])
    return attempt.best()


def main(out: Path) -> None:
    beamzero.register_penalty("cubic_overdose", compute_cubic_overdose)
    beamzero.register_selector("best_rotation", select_best_rotation, deterministic=True)
    protocol = beamzero.read_protocol("prostate")
    protocol["structures"]["Rectum"]["penalties"] += [{"type": "cubic_overdose", "dose_gy": 50, "weight": 0.01}]
    options = {"protocol": protocol, "beams": 3, "budget": 3, "finalists": 1}

    plan = beamzero.choose_beams("synthetic:7", method="best_rotation", **options)
    print("Angles:", plan.angles_deg)
    print("Report:", beamzero.write_report(plan, out / "plan", export=["dvh"]))

    evaluation = beamzero.evaluate("synthetic", count=1, methods=["best_rotation", "equispaced"], **options)
    for row in evaluation.dose_records():  # or pandas.DataFrame(evaluation.dose_records())
        if (row["structure"], row["metric"]) == ("Rectum", "mean"):
            print(f"{row['case']}, {row['method']}: the rectum's mean dose is {row['value']:.1f} {row['unit']}")
    print("Report:", beamzero.write_report(evaluation, out / "cohort"))


if __name__ == "__main__":  # needed as soon as `evaluate` is given workers
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/example"))
