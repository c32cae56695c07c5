"""The images that validation sends to TensorBoard."""

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from beamzero.dose.geometry.beams import BeamSet
from beamzero.fmo.scorer import Scorer
from beamzero.planning.goals.metrics import compute_normalisation

LINE_STYLES = {"policy": "-", "equispaced": "--", "column generation": ":"}


def render_validation_images(
    scorer: Scorer, sets: dict[str, BeamSet], probabilities: np.ndarray
) -> dict[str, np.ndarray]:
    """Return RGB images [height, width, 3] by tag, of `sets` by method and the first action's `probabilities`."""
    label = "synthetic patient" if scorer.setup.patient.case.synthetic else "validation patient"
    figures = {"policy": _plot_policy(scorer, sets["policy"], probabilities), "dvh": _plot_dvhs(scorer, sets)}
    images = {}
    for tag, figure in figures.items():
        figure.suptitle(label, fontsize=9)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        images[f"validation/{tag}"] = np.array(canvas.buffer_rgba())[..., :3]
    return images


def _plot_policy(scorer: Scorer, beams: BeamSet, probabilities: np.ndarray) -> Figure:
    """Plot the first action's `probabilities` [candidates] and the chosen `beams` around the isocentre's slice."""
    patient, grid = scorer.setup.patient, scorer.setup.patient.grid
    first_mm = np.subtract(grid.origin_mm, patient.isocentre_mm)
    x, y, z = (first_mm[axis] + grid.spacing_mm[axis] * np.arange(grid.shape[axis]) for axis in range(3))
    slice_index = int(np.abs(z).argmin())
    figure = Figure(figsize=(5, 5), dpi=90, layout="constrained")
    axes = figure.subplots()
    axes.pcolormesh(x, y, patient.density[:, :, slice_index].T, cmap="gray", vmin=0.5, vmax=1.5)
    for index, voxels in enumerate(patient.drawn.values()):
        if (mask := grid.build_mask(voxels)[:, :, slice_index]).any():
            axes.contour(x, y, mask.T, [0.5], colors=f"C{index}", linewidths=1)
    inner = 10 + np.hypot(x[:, None], y)[patient.case.body[:, :, slice_index]].max(initial=100)
    outer = inner * (1 + 0.3 * probabilities / probabilities.max())
    directions = scorer.setup.candidates.directions[:, :2].T  # a beam that leaves the slice is foreshortened
    axes.plot(*np.stack([inner * directions, outer * directions], axis=1), color="deepskyblue", linewidth=1.5)
    axes.plot(*np.stack([0 * directions, inner * directions], axis=1)[..., list(beams)], color="gold", linewidth=1)
    limit = 1.35 * inner
    axes.set(xlim=(-limit, limit), ylim=(limit, -limit), aspect="equal", facecolor="black", xticks=[], yticks=[])
    return figure


def _plot_dvhs(scorer: Scorer, sets: dict[str, BeamSet]) -> Figure:
    patient = scorer.setup.patient
    levels_gy = np.linspace(0, 1.15 * max(patient.targets.values()), 120)
    figure = Figure(figsize=(7, 4.5), dpi=90, layout="constrained")
    axes = figure.subplots()
    for method, style in LINE_STYLES.items():
        dose = scorer.compute_dose_gy(sets[method])
        dose = dose * compute_normalisation(patient, dose)
        for index, name in enumerate(patient.drawn):
            label = name if method == "policy" else None
            percent = patient.sample_dose(dose, name).compute_dvh(levels_gy)
            axes.plot(levels_gy, percent, style, color=f"C{index}", label=label)
        axes.plot([], [], style, color="black", label=method)
    axes.set(xlabel="Dose (Gy, ideal fluence at search fidelity)", ylabel="Volume (%)")
    figure.legend(loc="outside right center", fontsize=8)
    return figure
