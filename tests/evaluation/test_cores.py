import pytest

from beamzero.evaluation.cores import allocate_cores
from beamzero.threads import use_thread_count


@pytest.mark.parametrize(
    ("cores", "patients", "threads", "expected"),
    [
        (8, 1, 8, (1, 8)),
        (8, 3, 8, (3, 2)),
        (8, 50, 8, (4, 2)),
        (2, 50, 2, (2, 1)),
        (8, 2, 1, (2, 1)),
        (1, 5, 4, (1, 1)),
    ],
)
def test_patients_get_processes_and_threads_get_the_other_cores(monkeypatch, cores, patients, threads, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    with use_thread_count(threads):
        assert allocate_cores(patients, 4) == expected
