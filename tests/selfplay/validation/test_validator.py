"""Validation during a run: its schedule, its curves and its checkpoints."""

from types import SimpleNamespace

import torch
from small import make_train_config
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from beamzero.networks.checkpoint import DEFAULT_CHECKPOINT, Checkpoint
from beamzero.selfplay import loop
from beamzero.selfplay.config import LearnerConfig
from beamzero.selfplay.records.metrics_writer import VALIDATION_TAGS
from beamzero.selfplay.records.run_dir import RunDirectory
from beamzero.selfplay.training import train


def test_harmful_fine_tuning_leaves_the_start_as_best_and_every_curve_begins_at_game_0(tmp_path):
    learner = LearnerConfig(learning_rate=0.1, warmup_steps=1, steps_per_episode=2, batch_episodes=2)
    settings = {"start_from": DEFAULT_CHECKPOINT, "val_tasks": 4, "val_budget": 8, "validate_every": 1}
    status = train(make_train_config(tmp_path, episodes=2, learner=learner, **settings))
    assert "95% interval" in status.findings[0] and "still the network of step 0" in status.findings[-1]
    start = Checkpoint.load(DEFAULT_CHECKPOINT)
    for name, expected in (("best", start), ("step_00000004", Checkpoint.load(tmp_path / "checkpoints" / "latest.pt"))):
        actual = Checkpoint.load(tmp_path / "checkpoints" / f"{name}.pt")
        torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0)
    assert len(list(tmp_path.glob("checkpoints/step_*.pt"))) == 3
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    tags = (VALIDATION_TAGS[0], "held_out_loss/score", "gap_percent/008_solves", "strength/win_rate")
    assert [[event.step for event in events.Scalars(tag)] for tag in tags] == [[0, 2, 4]] * 4
    losses = [event.value for event in events.Scalars("held_out_loss/score")]
    assert losses[0] < losses[-1] and events.Scalars("learner/gradient_norm")[0].value > 0


def test_a_timed_run_has_five_validations_however_long_the_first_takes(tmp_path, monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.now_s))

    def advance_clock(status):
        """Take 100 s for each job of the first validation, and then 30 s for each episode and its steps."""
        is_started = status.counters.validated_step >= 0
        clock.now_s = clock.started_s + 15 * status.steps if is_started else clock.now_s + 100
        clock.started_s = clock.started_s if is_started else clock.now_s

    train(make_train_config(tmp_path, episodes=None, minutes=2), report_status=advance_clock)
    assert RunDirectory(tmp_path).load_state(print).validation.steps == [0, 2, 4, 6, 8]
