"""Writes metrics to TensorBoard, against the number of games played."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

VALIDATION_TAGS = ("validation/objective_over_equispaced", "validation/objective_over_column_generation")
FIRST_GROUP = "at_a_glance"  # TensorBoard opens on the group that sorts first, so those are repeated there
PATIENT_PATHS = ("cases", "val_cases")  # not logged, as a directory can be named after a patient


class MetricsWriter:
    """Buffers metrics, and writes their means to event files in `directory`."""

    def __init__(self, directory: Path, games: int, settings: dict[str, Any]) -> None:
        """Log `settings` as hyperparameters. Events after `games`, which is -1 for a new run, are hidden."""
        self._writer = SummaryWriter(str(directory), purge_step=games + 1, flush_secs=10)
        self.flush, self.close = self._writer.flush, self._writer.close
        self._pending: defaultdict[str, list[float]] = defaultdict(list)
        self._written: defaultdict[str, int] = defaultdict(lambda: games)
        self.latest: dict[str, float] = {}
        # `add_hparams` would start a second run in a subdirectory, apart from the curves.
        scalars = {key: v if isinstance(v, int | float | str) else str(v) for key, v in settings.items()}
        hyperparameters = {key: value for key, value in scalars.items() if key not in PATIENT_PATHS}
        for summary in hparams(hyperparameters, dict.fromkeys(VALIDATION_TAGS, 0.0)):
            self._writer._get_file_writer().add_summary(summary, games + 1)

    def record_metrics(self, values: dict[str, float]) -> None:
        """Buffer the scalars `values`, by tag."""
        for tag, value in values.items():
            self._pending[tag].append(value)
        self.latest.update(values)

    def write_metrics(self, games: int) -> None:
        """Write the means of the buffered metrics at the step `games`, except for tags that already have that step."""
        for tag in [tag for tag in self._pending if self._written[tag] < games]:
            self._written[tag] = games
            self._writer.add_scalar(tag, np.mean(self._pending.pop(tag)), games)

    def write_validation(self, games: int, values: dict[str, float], images: dict[str, np.ndarray]) -> None:
        """Write the scalars `values` and the RGB `images`, both by tag, of the network after `games` games."""
        repeated = {tag.replace("validation", FIRST_GROUP): values[tag] for tag in VALIDATION_TAGS}
        for tag, value in (values | repeated).items():
            self._writer.add_scalar(tag, value, games)
        for tag, image in images.items():
            self._writer.add_image(tag, image, games, dataformats="HWC")
        self.latest.update(values)
