"""Replace several files of one directory atomically, through a hidden staging directory inside it.

A rename is atomic for one file only. `switch_files` therefore turns each file into a symbolic link through
`STAGING/current`, which points to hard links of the old files, and commits by pointing `current` to the new files.
`resolve_links` then restores regular files. Wherever the process dies, the names read as all old or all new.
"""

from __future__ import annotations

import errno
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

STAGING_PREFIX = ".beamzero-staging-"
OLD, NEW, CURRENT = "old", "new", "current"  # entries of a staging directory


@contextmanager
def lock_directory(directory: Path, blocking: bool = True) -> Iterator[bool]:
    """Hold an exclusive lock on `directory` and yield whether it was acquired. Some file systems have no locks."""
    with ExitStack() as stack:
        acquired = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
                acquired = True
        yield acquired


def switch_files(staging_directory: Path, obsolete_names: Collection[str]) -> None:
    """Move the files of `staging_directory`/new to its parent directory, and delete `obsolete_names` from the parent.

    The caller holds the parent's lock. On a file system without links, the files are renamed one after another.
    """
    directory = staging_directory.parent
    names = sorted({*os.listdir(staging_directory / NEW), *obsolete_names})
    if len(names) > 1 and sys.platform != "win32" and _create_old_links(staging_directory, names):
        try:
            for name in names:
                _replace_with_link(directory / name, f"{staging_directory.name}/{CURRENT}/{name}", staging_directory)
            _replace_with_link(staging_directory / CURRENT, NEW, staging_directory)
        finally:
            resolve_links(staging_directory)
    else:
        for name in names:
            _move_or_delete(staging_directory / NEW / name, directory / name)


def resolve_links(staging_directory: Path) -> None:
    """Replace each link into `staging_directory` by its file: the old one before the commit, the new one after it."""
    if (staging_directory / CURRENT).is_symlink():
        for path in staging_directory.parent.iterdir():
            if path.is_symlink() and path.readlink() == Path(staging_directory.name, CURRENT, path.name):
                _move_or_delete(staging_directory / CURRENT / path.name, path)


def remove_staging_directory(staging_directory: Path) -> None:
    """Delete `staging_directory` once no link depends on it."""
    resolve_links(staging_directory)
    shutil.rmtree(staging_directory, ignore_errors=True)


def clean_directory(directory: Path) -> None:
    """Clean up after writers that were killed in `directory`, whose lock the caller holds."""
    for staging_directory in directory.glob(f"{STAGING_PREFIX}*"):
        with suppress(PermissionError), lock_directory(staging_directory, blocking=False) as abandoned:
            (remove_staging_directory if abandoned else resolve_links)(staging_directory)


def _create_old_links(staging_directory: Path, names: Collection[str]) -> bool:
    """Point `current` to hard links of the existing files among `names`. Return whether links are supported."""
    (staging_directory / OLD).mkdir()
    try:
        (staging_directory / CURRENT).symlink_to(OLD)
        for name in names:
            with suppress(FileNotFoundError):
                os.link(staging_directory.parent / name, staging_directory / OLD / name)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        return False
    return True


def _replace_with_link(path: Path, link_target: str, staging_directory: Path) -> None:
    (link := staging_directory / "link").symlink_to(link_target)
    link.replace(path)


def _move_or_delete(source: Path, destination: Path) -> None:
    if source.exists():
        source.replace(destination)
    else:
        destination.unlink(missing_ok=True)
