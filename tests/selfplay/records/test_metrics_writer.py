from contextlib import closing

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from beamzero.selfplay.records.metrics_writer import VALIDATION_TAGS, MetricsWriter


def test_losses_are_averaged_but_a_validation_point_stays_at_its_own_step(tmp_path):
    with closing(MetricsWriter(tmp_path, -1, {})) as writer:
        writer.record_metrics({"loss/value": 1.0})
        writer.record_metrics({"loss/value": 0.5})
        writer.write_metrics(12)
        writer.write_validation(0, dict.fromkeys(VALIDATION_TAGS, 0.5), {})
    MetricsWriter(tmp_path, 12, {}).close()
    events = EventAccumulator(str(tmp_path)).Reload()
    points = [(event.step, event.value) for tag in ("loss/value", VALIDATION_TAGS[0]) for event in events.Scalars(tag)]
    assert points == [(12, 0.75), (0, 0.5)]


def test_the_patients_directories_are_not_logged(tmp_path):
    MetricsWriter(tmp_path, 0, {"cases": "Jane_Roe", "val_cases": "John_Roe", "game.opponent": "latest"}).close()
    (log,) = (path.read_bytes() for path in tmp_path.iterdir())
    assert b"latest" in log and b"_Roe" not in log
