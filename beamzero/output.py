"""Write results atomically, and never over a file that a user created or modified.

Each output directory has a manifest, which lists the files that BeamZero wrote there with their digests. A file is
managed while it matches its entry, and only managed files are replaced or deleted.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, mkdtemp

from beamzero.errors import InputError
from beamzero.staging import (
    NEW,
    STAGING_PREFIX,
    clean_directory,
    lock_directory,
    remove_staging_directory,
    switch_files,
)

MANIFEST_NAME = ".beamzero-files.json"
HASHED_BYTE_COUNT = 2**26  # at a file's end. Larger files are archives, which end with checksums of the rest.

Manifest = dict[str, list[str]]  # file name -> versions, oldest first, each as "digest" or "digest case_key"


@dataclass(frozen=True)
class StagedFiles:
    """The new files of `output_directory`, held in `path` until all of them are complete."""

    output_directory: Path
    path: Path

    @contextmanager
    def create_file(self, name: str) -> Iterator[Path]:
        """Yield the path at which to write the file `name`, and flush that file to the disk afterwards."""
        with _describe_write_error(self.output_directory / name):
            yield self.path / name
            _flush_file(self.path / name)

    def write_bytes(self, name: str, content: bytes | memoryview) -> None:
        with self.create_file(name) as path:
            path.write_bytes(content)

    def write_text(self, name: str, text: str) -> None:
        self.write_bytes(name, text.encode(errors="replace"))  # names from files need not be valid Unicode


class OutputDirectory:
    """The files directly in `path`. A subdirectory is an `OutputDirectory` of its own.

    `command` keeps commands whose file names can coincide from replacing each other's files.
    `notes` collects messages for the user about results that were archived.
    """

    def __init__(self, path: Path, command: str = "") -> None:
        self.path, self._command = path, command
        self.notes: list[str] = []

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise `InputError` if the files `names` could not be written later. Nothing is created."""
        self._reject_unmanaged(self.find_unmanaged_files(names))
        try:
            TemporaryFile(dir=find_nearest_existing(self.path)).close()
        except OSError as error:
            raise InputError(f"cannot write to the directory {self.path}: {error.strerror}") from None

    def create_directory(self) -> None:
        """Create the directory and its parents. Each gets a manifest, so that no cohort reads it as a patient."""
        if not self.path.is_dir():
            OutputDirectory(self.path.parent).create_directory()
            self.path.mkdir(exist_ok=True)
            with self._lock_manifest() as manifest:
                self._save_manifest(manifest)

    def find_unmanaged_files(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that exist but do not match the manifest."""
        with self._lock_manifest() as manifest:
            return [
                name
                for name in names
                if name == MANIFEST_NAME
                or (os.path.lexists(self.path / name) and not self._find_version(name, manifest))
            ]

    @contextmanager
    def stage_files(
        self, obsolete_names: Collection[str] = (), case_key: str = "", case_names: Collection[str] = ()
    ) -> Iterator[StagedFiles]:
        """Yield `StagedFiles` to write to. If the block succeeds, they replace the directory's files in one step.

        Managed files among `obsolete_names` are deleted in that step. `case_key` identifies the patient of the new
        files. If the managed files among `case_names` were written under another key, they move to an archive
        directory instead of being replaced or deleted.
        """
        with ExitStack() as stack:
            with _describe_write_error(self.path):
                self.create_directory()
                with self._lock_manifest():  # an unlocked staging directory counts as abandoned
                    staging_directory = Path(mkdtemp(prefix=STAGING_PREFIX, dir=self.path))
                    stack.enter_context(lock_directory(staging_directory))
                    stack.callback(remove_staging_directory, staging_directory)
                (staging_directory / NEW).mkdir()
            yield StagedFiles(self.path, staging_directory / NEW)
            with _describe_write_error(self.path):
                self._publish_files(staging_directory, obsolete_names, case_key, case_names)

    def write_bytes(self, name: str, content: bytes | memoryview) -> None:
        with self.stage_files() as staged_files:
            staged_files.write_bytes(name, content)

    def write_text(self, name: str, text: str) -> None:
        with self.stage_files() as staged_files:
            staged_files.write_text(name, text)

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete the managed files among `names`."""
        if obsolete_names := list(names):
            with self.stage_files(obsolete_names):
                pass

    def rename_file(self, name: str, new_name: str) -> None:
        """Move the managed file `name`, if it exists, over `new_name`."""
        if os.path.lexists(self.path / name):
            with self._lock_manifest() as manifest:
                if not (version := self._find_version(name, manifest)):
                    return self._reject_unmanaged([name])
                self._register_versions({new_name: version}, manifest)
                (self.path / name).replace(self.path / new_name)

    def move_to_backup(self, name: str) -> Path:
        """Rename the file `name` from `a.pt` to the first unused of `a.old.pt`, `a.old2.pt`, …, and return that."""
        path = self.path / name
        return path.rename(_find_backup_path(self.path, path.stem, path.suffix))

    def register_files(self, names: Iterable[str]) -> None:
        """Add the existing files among `names` to the manifest, unless they have an entry already."""
        with self._lock_manifest() as manifest:
            if unlisted := [name for name in names if name not in manifest and _is_regular_file(self.path / name)]:
                self._save_manifest(manifest, {name: [self._compute_digest(self.path / name)] for name in unlisted})

    def _publish_files(
        self, staging_directory: Path, obsolete_names: Collection[str], case_key: str, case_names: Collection[str]
    ) -> None:
        """Publish the files in `staging_directory`. The other parameters are those of `stage_files`."""
        new_versions = {
            path.name: f"{self._compute_digest(path)} {case_key}".rstrip()
            for path in (staging_directory / NEW).iterdir()
        }
        with self._lock_manifest() as manifest:
            old_versions = {
                name: version
                for name in {*obsolete_names, *case_names}
                if (version := self._find_version(name, manifest))
            }
            self._register_versions(new_versions, manifest)
            if any(version.partition(" ")[2] != case_key for version in old_versions.values()) and case_names:
                self._copy_to_archive(old_versions, staging_directory)
                obsolete_names = old_versions
            switch_files(staging_directory, deleted_names := old_versions.keys() & obsolete_names)
            if deleted_names:
                with suppress(OSError):  # the result is complete, and the next write also drops their entries
                    self._save_manifest(self._read_manifest())

    def _register_versions(self, new_versions: dict[str, str], manifest: Manifest) -> None:
        """Save `new_versions` in `manifest` beside the current ones, so that either is managed after an interrupt."""
        entries = {}
        for name, version in new_versions.items():
            old_version = self._find_version(name, manifest)
            if os.path.lexists(self.path / name) and not (old_version or self._find_version(name, {name: [version]})):
                self._reject_unmanaged([name])
            entries[name] = [old_version, version] if old_version else [version]
        self._save_manifest(manifest, entries)

    def _copy_to_archive(self, versions: dict[str, str], staging_directory: Path) -> None:
        """Copy the files that `versions` names to a new directory, which appears complete or not at all.

        It lies beside the output directory, so that sharing that directory discloses no other patient. It lies inside
        only if the parent is read-only or on another file system.
        """
        (archive := staging_directory / "archive").mkdir()
        for name in versions:
            try:
                os.link(self.path / name, archive / name)
            except OSError:
                shutil.copy2(self.path / name, archive / name)
                _flush_file(archive / name)
        OutputDirectory(archive)._save_manifest({name: [version] for name, version in versions.items()})
        with suppress(PermissionError):  # some file systems have no modes
            shutil.copymode(self.path, archive)
        directory = self.path.resolve()
        try:
            archive = archive.rename(_find_backup_path(directory.parent, directory.name))
        except OSError:
            archive = archive.rename(_find_backup_path(directory, directory.name))
        self.notes.append(f"{self.path} held results of another case or an earlier release; they are now in {archive}")

    def _reject_unmanaged(self, names: list[str]) -> None:
        if names:
            raise InputError(
                f"{self.path} holds {', '.join(names)}, which BeamZero did not write for this command or which changed "
                "since; move that away or write somewhere else"
            )

    def _find_version(self, name: str, manifest: Manifest) -> str | None:
        """Return the newest version in `manifest` that the file `name` matches, or None if it is not managed."""
        if name not in manifest or not _is_regular_file(self.path / name):
            return None
        digest = self._compute_digest(self.path / name)
        return next((version for version in reversed(manifest[name]) if version.partition(" ")[0] == digest), None)

    def _compute_digest(self, path: Path) -> str:
        size = path.stat().st_size
        with path.open("rb") as file:
            file.seek(max(size - HASHED_BYTE_COUNT, 0))
            return f"{self._command}{size}:{hashlib.file_digest(file, 'sha256').hexdigest()}"

    @contextmanager
    def _lock_manifest(self) -> Iterator[Manifest]:
        """Lock the directory against other writers, clean up after killed ones, and yield the manifest."""
        with lock_directory(self.path):
            clean_directory(self.path)
            yield self._read_manifest()

    def _read_manifest(self) -> Manifest:
        try:
            entries = dict(json.loads((self.path / MANIFEST_NAME).read_bytes()))
            return {name: list(map(str, versions)) for name, versions in entries.items()}
        except (OSError, ValueError, TypeError):
            return {}

    def _save_manifest(self, manifest: Manifest, new_entries: Manifest | None = None) -> None:
        """Write the entries of `manifest` whose files exist, and `new_entries`."""
        existing_names = set(os.listdir(self.path))
        entries = {name: manifest[name] for name in manifest if name in existing_names} | (new_entries or {})
        with TemporaryDirectory(prefix=STAGING_PREFIX, dir=self.path) as staging_directory:
            (path := Path(staging_directory, MANIFEST_NAME)).write_text(json.dumps(entries))
            _flush_file(path)
            path.replace(self.path / MANIFEST_NAME)


def find_nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest existing ancestor."""
    return next(filter(os.path.lexists, (path.absolute(), *path.absolute().parents)))


def _find_backup_path(directory: Path, stem: str, suffix: str = "") -> Path:
    """Return the first unused path in `directory` among `stem`.old`suffix`, `stem`.old2`suffix`, …"""
    paths = (directory / f"{stem}.old{number if number > 1 else ''}{suffix}" for number in itertools.count(1))
    return next(itertools.filterfalse(os.path.lexists, paths))


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _flush_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _describe_write_error(path: Path) -> Iterator[None]:
    """Re-raise an `OSError` as one line with `path` and the system's message, which libraries wrap in their own."""
    try:
        yield
    except OSError as error:
        cause = error
        while not cause.strerror and isinstance(cause.__cause__, OSError):
            cause = cause.__cause__
        raise OSError(f"cannot write {path}: {cause.strerror or cause}") from error
