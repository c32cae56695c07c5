"""Cache directories for Numba and Matplotlib when the home directory is read-only, as in many containers."""

import atexit
import os
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path


def ensure_cache_directories() -> None:
    """Move each cache that is not writable to the temporary directory. Worker processes inherit the setting."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for variable, name in (("NUMBA_CACHE_DIR", "numba"), ("MPLCONFIGDIR", "matplotlib")):
        configured = os.environ.get(variable)
        if not _is_writable(Path(configured).absolute() if configured else Path(user_cache, name)):
            with suppress(OSError):  # with no temporary directory either, the libraries report the error
                os.environ[variable] = str(_create_private_directory() / name)
    if config := sys.modules.get("numba.core.config"):
        config.reload_config()


def _is_writable(directory: Path) -> bool:
    """Return whether `directory` can be written or created. A relative path means that the user has no home."""
    nearest = next((path for path in (directory, *directory.parents) if os.path.exists(path)), directory)
    return directory.is_absolute() and os.path.isdir(nearest) and os.access(nearest, os.W_OK)


def _create_private_directory() -> Path:
    """Return a temporary directory that no other user can write to, because Numba executes its cache files."""
    if hasattr(os, "getuid"):
        directory = Path(tempfile.gettempdir(), f"beamzero-cache-{os.getuid()}")
        with suppress(FileExistsError):
            directory.mkdir(mode=0o700)
        status = directory.lstat()
        if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
            return directory
    directory = Path(tempfile.mkdtemp(prefix="beamzero-cache-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
