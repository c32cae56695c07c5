"""Prints the result of `beamzero plan` in the terminal."""

from __future__ import annotations

from beamzero.planning.methods import has_fixed_dose
from beamzero.planning.plan import PlanResult
from beamzero.scripts.cli.terminal import print_table


def print_plan_summary(plan: PlanResult) -> None:
    """Print the goals, conformity, delivery, robustness and angles of `plan`."""
    if plan.goals or plan.checks.unrecognised_gy:
        rows = [[goal.label, goal.reading, goal.verdict] for goal in plan.goals]
        synthetic = ", synthetic patient" if plan.patient.case.synthetic else ""
        kind = "Delivered dose" if plan.delivered_objective is not None else "Ideal fluence"
        print_table(f"{kind}{synthetic}: {plan.verdict}", ["goal", "plan", "result"], rows)
    rows = [
        [name, f"{indices.paddick_conformity:.2f}", f"{indices.gradient_index:.2f}" if indices.gradient_index else "–"]
        for name, indices in plan.checks.targets.items()
    ]
    print_table("Conformity", ["target", "Paddick conformity", "gradient index"], rows)
    print("\n".join(plan.checks.describe()))
    doses = plan.structure_doses
    if rows := [[name, *(f"{doses[name][key]:.1f}" for key in ("mean_gy", "d0_03cc_gy"))] for name in plan.unplanned]:
        print_table("Structures with no goal or penalty of their own", ["structure", "mean (Gy)", "D0.03cc (Gy)"], rows)
    for arc in plan.arc_records:
        print(
            f"Arc from {arc['start_deg']:g}° to {arc['stop_deg']:g}° {arc['direction']}, collimator "
            f"{arc['collimator_deg']:g}°: {arc['monitor_units']:.0f} MU, {arc['beam_on_s']:.0f} s"
        )
    if plan.arcs:
        print(
            f"Dose {plan.dose_kind}: {plan.monitor_units:.0f} MU and {plan.beam_on_s:.0f} s of beam a fraction "
            f"(J = {plan.objective:.5g} before final tuning, {plan.delivered_objective:.5g} after)"
        )
    elif delivery := plan.final.delivery:
        print(
            f"Sliding window, {delivery.linac.mlc.name}: {plan.monitor_units:.0f} MU and {plan.beam_on_s:.0f} s "
            f"of beam a fraction (J of the final fluence: {delivery.ideal_objective:.5g} ideal, "
            f"{delivery.objective:.5g} delivered)"
        )
    if time_s := plan.treatment_time_s:
        print(f"Treatment time, with gantry and couch moves: {time_s:.0f} s")
    if plan.goals and (shifted := plan.robustness):
        assessed = sum(goal.met is not None for goal in plan.goals)
        print(
            f"Goals met under every {shifted.shift_mm:g} mm shift: {shifted.robust_goal_count} of {assessed} assessed"
        )
    if has_fixed_dose(plan.method):
        delivered = f", {plan.monitor_units:.0f} MU a fraction" if plan.monitor_units else ""
        print(f"Dose by {plan.method}: {plan.dose_kind} (J = {plan.objective:.5g}{delivered})")
        return
    if not plan.beams:
        return
    heading = "Gantry and couch angles" if any(plan.couch_deg) else "Gantry angles"
    chosen = "as given" if plan.method == "given" else f"by {plan.method}"
    stage = " before final tuning" if plan.patient.protocol.has_weighted_goals else ""
    print(f"{heading} {chosen}: {' '.join(plan.labels)} (J = {plan.objective:.5g}{stage})")
