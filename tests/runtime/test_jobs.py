"""The driver's bookkeeping, against workers whose calls end when and how the test says."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from beamzero.runtime import jobs as jobs_module
from beamzero.runtime.config import RuntimeConfig
from beamzero.runtime.jobs import JobTracker
from beamzero.runtime.workers import RunFailedError, WorkerLostError


class Ranks:
    """One job of two calls. Asking for a result that is not there, which would block, raises TimeoutError."""

    def __init__(self, monkeypatch):
        self.now, self.done, self.lost, self.calls = 0.0, [], [], [Future(), Future()]
        monkeypatch.setattr(jobs_module, "time", SimpleNamespace(monotonic=lambda: self.now))
        runtime = SimpleNamespace(wait=lambda pending, _: [future for future in pending if future.done()])
        worker = SimpleNamespace(get_result=lambda future: future.result(timeout=0))
        self.jobs = JobTracker(runtime, RuntimeConfig(), print)
        self.jobs.start("the learners", [(worker, call) for call in self.calls], self.done.append, self.lost.append)

    def advance_jobs(self):
        for _ in range(3):
            self.jobs.poll_jobs()
        return self.done, self.lost


@pytest.fixture
def ranks(monkeypatch):
    return Ranks(monkeypatch)


def test_a_job_waits_for_its_last_rank_without_blocking(ranks):
    ranks.calls[1].set_result("second")
    assert ranks.advance_jobs() == ([], [])
    ranks.calls[0].set_result("first")
    assert ranks.advance_jobs() == (["first"], [])


def test_a_rank_that_never_comes_is_a_stall(ranks):
    ranks.calls[0].set_result(None)
    ranks.advance_jobs()
    ranks.now += 16 * 60
    with pytest.raises(RunFailedError, match="waiting for the learners"):
        ranks.advance_jobs()


def test_a_death_counts_at_once_while_another_rank_waits(ranks):
    ranks.calls[1].set_exception(WorkerLostError("learner 1", "killed"))
    assert ranks.advance_jobs() == ([], ["learner 1"])


def test_a_death_explains_an_earlier_error(ranks):
    ranks.calls[0].set_exception(RunFailedError("connection reset"))
    assert ranks.advance_jobs() == ([], [])
    ranks.calls[1].set_exception(WorkerLostError("learner 1", "killed"))
    assert ranks.advance_jobs() == ([], ["learner 1"])


@pytest.mark.parametrize("other_ends", [True, False])
def test_an_error_that_no_death_explains_is_raised(ranks, other_ends):
    ranks.calls[0].set_exception(RunFailedError("out of memory"))
    ranks.advance_jobs()
    if other_ends:
        ranks.calls[1].set_result(None)
    else:
        ranks.now += 16 * 60
    with pytest.raises(RunFailedError, match="out of memory"):
        ranks.advance_jobs()
