"""Parts of the GPU check that go wrong, in a module that a new process imports quickly."""

import os
import time


def raises(case, record):
    record({"case": case})
    raise RuntimeError("an illegal memory access")


def dies(case, record):
    record({"case": case})
    os._exit(7)


def hangs(case, record):
    time.sleep(60)


def passes(case, record):
    record({"rows": [1]})
    record({"rows": [1, 2]})
