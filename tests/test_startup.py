import gc

import pytest
from numba import njit

from beamzero import startup


def make_kernel(module):
    def multiply_by_two(number):
        return 2 * number

    multiply_by_two.__module__ = module
    return njit(multiply_by_two)


def test_compiling_is_announced_once_and_only_for_our_kernels(capsys):
    startup._print_notice.cache_clear()
    ready = make_kernel("beamzero.threads")
    ready(1)
    with startup.report_compilation():
        ready(1), make_kernel(__name__)(1)
        assert not capsys.readouterr().err
        make_kernel("beamzero.threads")(1), make_kernel("beamzero.threads")(1)
    assert capsys.readouterr().err == startup.COMPILATION_NOTICE + "\n"


def test_a_worker_process_announces_nothing(capsys, monkeypatch):
    startup._print_notice.cache_clear()
    monkeypatch.setattr("multiprocessing.parent_process", object)
    with startup.report_compilation():
        make_kernel("beamzero.threads")(1)
    assert not capsys.readouterr().err


def test_the_collector_runs_again_after_an_import_that_fails():
    with pytest.raises(ImportError), startup.pause_garbage_collection():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()
