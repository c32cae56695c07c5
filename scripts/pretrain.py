"""`beamzero pretrain`: the training loop with column generation as the teacher."""

from beamzero.scripts import train


def run(options: list[str]) -> int:
    """Run `beamzero train` with pretraining defaults, which `options` override, and return the exit status."""
    return train.run(["teacher=column_generation", "run_dir=runs/pretrain", *options])
