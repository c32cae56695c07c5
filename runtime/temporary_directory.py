"""A private temporary directory for Ray that is removed even if the driver is killed. It can hold patient data.

The driver holds a file lock on the directory, which the kernel releases however the driver ends. This file, run as a
script in a session of its own, waits for that lock and removes the directory. If the script is killed too, the next
start removes it. Only the standard library may be imported here.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PARENT_DIRECTORY = Path("/tmp")  # not TMPDIR, because the paths of Ray's sockets are limited to 107 bytes
PREFIX = "beamzero-ray-"
SUBDIRECTORY = "r"  # Ray opens its directory to all users, so that one goes inside the private one
CLEANUP_DURATION_S = 5  # Ray's processes outlive a killed driver briefly, and may create directories again


@contextmanager
def create_ray_directory(parent: Path = PARENT_DIRECTORY) -> Iterator[Path]:
    """Yield a new directory in `parent` that no other user can enter, and remove it when the block or process ends."""
    with ExitStack() as stack:
        private = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        stack.enter_context(_lock_directory(private, blocking=True))
        cleaner = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, private],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.callback(cleaner.wait)
        stack.callback(cleaner.kill)
        stack.callback(shutil.rmtree, private, ignore_errors=True)
        (private / SUBDIRECTORY).mkdir()
        yield private / SUBDIRECTORY


def remove_abandoned_directories(parent: Path = PARENT_DIRECTORY) -> None:
    """Remove this user's Ray directories in `parent` whose driver has ended."""
    for path in parent.glob(f"{PREFIX}*"):
        if os.path.isdir(path / SUBDIRECTORY):  # without it, a driver that is starting may not hold its lock yet
            _remove_if_unlocked(path, blocking=False)


def _remove_if_unlocked(path: Path, blocking: bool) -> None:
    """Remove `path` if it is this user's directory and is not locked. With `blocking`, wait for the lock."""
    with suppress(OSError), _lock_directory(path, blocking):
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _lock_directory(path: Path, blocking: bool) -> Iterator[None]:
    """Lock `path`. Raise `OSError` if it is a symlink or another user's, or is locked and `blocking` is false."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


if __name__ == "__main__":
    for _ in range(CLEANUP_DURATION_S):
        _remove_if_unlocked(Path(sys.argv[1]), blocking=True)
        time.sleep(1)
