"""Ray's temporary directory is removed however its driver ends, and never while the driver runs. Ray is not started."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

from beamzero.runtime.temporary_directory import PREFIX, create_ray_directory, remove_abandoned_directories

DRIVER = """
import sys
from beamzero.runtime.temporary_directory import create_ray_directory
with create_ray_directory(sys.argv[1]) as directory:
    (directory / "spilled").write_text("patient data")
    print(directory, flush=True)
    sys.stdin.read()
"""


@contextmanager
def start_driver(parent):
    """Yield a process that holds a directory in `parent`, its cleaner process, and the directory."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DRIVER, parent], start_new_session=True, **pipes) as driver:
        directory = Path(driver.stdout.readline().strip())
        (cleaner,) = psutil.Process(driver.pid).children()
        yield driver, cleaner, directory


def test_a_normal_exit_leaves_no_directory_and_no_process(tmp_path):
    children = psutil.Process().children()
    with create_ray_directory(tmp_path) as directory:
        assert directory.is_dir() and directory.parent.stat().st_mode & 0o777 == 0o700
    assert not any(tmp_path.iterdir()) and psutil.Process().children() == children


def test_sigkill_of_the_process_group_leaves_no_directory(tmp_path):
    with start_driver(tmp_path) as (driver, cleaner, directory):
        assert (directory / "spilled").exists()
        os.killpg(driver.pid, signal.SIGKILL)
    while directory.parent.exists():
        assert cleaner.status() != psutil.STATUS_ZOMBIE
        psutil.wait_procs([cleaner], timeout=0.1)


def test_the_next_start_removes_only_this_users_abandoned_directories(tmp_path, monkeypatch):
    (tmp_path / "unrelated" / "r").mkdir(parents=True)
    (tmp_path / f"{PREFIX}link").symlink_to(tmp_path / "unrelated")
    (tmp_path / f"{PREFIX}starting").mkdir()
    with start_driver(tmp_path) as (_, _, live):
        expected = set(tmp_path.rglob("*"))
        with start_driver(tmp_path) as (driver, cleaner, abandoned):
            cleaner.kill()
            driver.kill()
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            remove_abandoned_directories(tmp_path)
        assert (abandoned / "spilled").exists()
        remove_abandoned_directories(tmp_path)
        assert set(tmp_path.rglob("*")) == expected and live / "spilled" in expected
