import os
import signal
import subprocess
import sys

import pytest

from beamzero.runtime.signals import defer_signals

# A spawned worker runs its parent's main module first. There, before any initialiser, it signals the whole group.
INTERRUPTED_AT_START = """
import os, signal, sys, time
from beamzero.runtime.executors import open_executor

if __name__ == "__mp_main__":
    os.killpg(0, signal.SIGINT)
if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with open_executor(1) as (executor, _):
            for call in [executor.submit(time.sleep, 600) for _ in range(4)]:
                call.result()
    except KeyboardInterrupt:
        sys.exit(130)
"""


def test_ctrl_c_at_a_workers_start_reaches_the_parent_alone(tmp_path):
    (script := tmp_path / "script.py").write_text(INTERRUPTED_AT_START)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, start_new_session=True)
    assert (done.returncode, done.stderr) == (130, "")


def test_ctrl_c_waits_until_a_process_has_started_and_that_process_never_receives_it():
    child = "import os, signal; os.kill(os.getpid(), signal.SIGINT); print('alive')"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), defer_signals(signal.SIGINT):
            os.kill(os.getpid(), signal.SIGINT)
            output = subprocess.run([sys.executable, "-c", child], capture_output=True, text=True).stdout
    finally:
        signal.signal(signal.SIGINT, before)
    assert output == "alive\n"
