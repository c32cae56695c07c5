"""Versioned files of tensors and plain values, written atomically and read without running pickled code.

The keys in a file are independent of Python names: a dataclass declares its keys with `store_as`, and a network in
`stored_keys`. Files of release 0.2.0 need the package `legacy`, which extends the others and so cannot be imported by
them. The loaders reach it through `load_record` and `select_class`, which load it by name when such a file is opened.
"""

import io
import pickle
from collections.abc import Collection, Mapping
from dataclasses import field, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from beamzero.errors import InputError
from beamzero.networks.config import NetworkConfig
from beamzero.output import OutputDirectory

LEGACY_MODULE, LEGACY_VERSION = "beamzero.legacy.loading", 1


class NewerFormatError(InputError):
    """The file is valid, but a later release wrote it."""


def save_record(path: Path, kind: str, version: int, record: dict[str, Any]) -> None:
    """Write `record` to `path`, labelled with its `kind` and format `version`."""
    buffer = io.BytesIO()
    torch.save({"kind": kind, "format_version": version, **record}, buffer)
    OutputDirectory(path.parent).write_bytes(path.name, buffer.getbuffer())


def load_record(path: Path, kind: str, version: int, older_versions: Collection[int] = ()) -> dict[str, Any]:
    """Read the record of this `kind` from `path`, in the format `version` or in `older_versions`.

    The caller migrates the latter. A record of release 0.2.0 is migrated to the format of release 0.3.0.
    """
    if not path.is_file():
        raise InputError(f"no such {kind}: {path}")
    try:
        record = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, LookupError):
        raise InputError(f"{path} is damaged or is not a BeamZero {kind}") from None
    if not isinstance(record, dict) or record.get("kind") != kind:
        raise InputError(f"{path} is not a BeamZero {kind}")
    if record["format_version"] == LEGACY_VERSION:
        return record | resolve_name(LEGACY_MODULE).migrate_record(record)
    if record["format_version"] not in older_versions:
        check_format_version(path, record["format_version"], version)
    return record


def check_format_version(path: Path, actual: int, expected: int) -> None:
    """Raise `InputError` unless the format version of the file at `path`, `actual`, equals `expected`."""
    if actual > expected:
        raise NewerFormatError(f"{path} has format {actual}, which needs a newer BeamZero")
    if actual < expected:
        raise InputError(f"{path} has format {actual}, which no release of BeamZero wrote")


def select_class(current: type, is_legacy: bool) -> Any:
    """Return the class `current` or, if `is_legacy`, the one that replaces it for a network of release 0.2.0."""
    return resolve_name(LEGACY_MODULE).REPLACEMENTS[current] if is_legacy else current


def store_as(key: str, **options: Any) -> Any:
    """Return a `dataclasses.field` with `options`, whose value files store under `key`."""
    return field(metadata={"key": key}, **options)


def to_record(instance: Any) -> dict[str, Any]:
    """Return the values of the dataclass `instance` by their stored keys."""
    return {entry.metadata["key"]: getattr(instance, entry.name) for entry in fields(instance)}


def from_record(cls: type, record: Mapping[str, Any]) -> Any:
    """Create the dataclass `cls` from `record`, which holds its values by their stored keys."""
    names = {entry.metadata["key"]: entry.name for entry in fields(cls)}
    return cls(**{names[key]: value for key, value in record.items()})


class StoredNetwork(nn.Module):
    """A network that checkpoints can hold. Run states also depend on the order of its parameters."""

    architecture: ClassVar[str]  # a change to the meaning of the weights needs a new name
    encoder: ClassVar[str]  # likewise, a change to the features
    stored_keys: ClassVar[dict[str, str]] = {}  # by attribute name at any depth, where the two differ

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def export_weights(self) -> dict[str, Tensor]:
        """Return CPU copies of the parameters and buffers, by their stored keys."""
        return {self._get_key(name): tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Set the parameters and buffers from `weights`, a result of `export_weights`."""
        self.load_state_dict({name: weights[self._get_key(name)] for name in self.state_dict()})

    def _get_key(self, name: str) -> str:
        return ".".join(self.stored_keys.get(part, part) for part in name.split("."))
