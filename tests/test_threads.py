import threading

import pytest

from beamzero.threads import get_thread_count, map_in_parallel, use_thread_count


def test_jobs_run_concurrently_and_keep_their_order():
    barrier = threading.Barrier(3, timeout=30)

    def run_job(number):
        barrier.wait()
        return 2 * number

    with use_thread_count(3):
        assert map_in_parallel(run_job, range(6)) == [0, 2, 4, 6, 8, 10]


def test_nested_jobs_run_in_the_calling_thread():
    def run_job(_):
        return {threading.get_ident(), *map_in_parallel(lambda _: threading.get_ident(), range(4))}, get_thread_count()

    with use_thread_count(2):
        assert [(len(threads), count) for threads, count in map_in_parallel(run_job, range(4))] == [(1, 1)] * 4


def test_a_failing_job_raises_in_the_caller():
    with use_thread_count(2), pytest.raises(ZeroDivisionError):
        map_in_parallel(lambda number: 1 / number, [1, 0])
