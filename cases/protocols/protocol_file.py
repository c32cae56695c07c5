"""Reads protocols from YAML or from a mapping, and reports each error with its location."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from beamzero.cases.protocols.field_types import normalise_keyword
from beamzero.cases.protocols.protocol import Protocol
from beamzero.cases.protocols.yaml_file import explain_error, read_yaml_file
from beamzero.errors import InputError

ProtocolSource = str | Path | Mapping[str, Any]
CLINIC = "clinic"  # the protocol whose goals come from each case's RTDOSE


def _read_protocol_file(path: Path) -> Protocol:
    """Read the protocol in the YAML file `path`. Its name defaults to the file's stem."""

    def validate_entries(entries: Any) -> Protocol:
        if isinstance(entries, dict) and not any(
            normalise_keyword(key) == "name" and value for key, value in entries.items()
        ):
            entries["name"] = path.stem
        return Protocol.model_validate(entries)

    return read_yaml_file(path, "protocol", validate_entries)


def _to_builtin_types(value: Any) -> Any:
    """Convert `value` recursively to YAML's types: dictionaries with string keys, lists and Python numbers."""
    if isinstance(value, Mapping):
        return {str(key): _to_builtin_types(entry) for key, entry in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_to_builtin_types(entry) for entry in value] if isinstance(value, list | tuple) else value


def _from_mapping(entries: Mapping[str, Any]) -> Protocol:
    try:
        return Protocol.model_validate({"name": "custom"} | _to_builtin_types(entries))
    except ValidationError as error:
        raise InputError(f"protocol: {explain_error(error, 'protocol')[1]}") from None


def to_protocol_setting(protocol: ProtocolSource | None) -> str | dict[str, Any] | None:
    """Return `protocol` as a configuration value. A mapping is copied, so that later edits have no effect."""
    if isinstance(protocol, Mapping):
        return read_protocol(protocol)
    return str(protocol) if protocol else None


def read_protocol(source: ProtocolSource) -> dict[str, Any]:
    """Return the protocol `source`, a shipped name or a file, as a new mapping to edit and pass as `protocol`."""
    if source == CLINIC:
        raise InputError("protocol clinic takes its goals from each case's RTDOSE, so it has no entries to edit")
    return load_protocol(source).model_dump(mode="json", exclude_unset=True)


@cache
def list_shipped_protocols() -> dict[str, Path]:
    """Return the path of each shipped protocol, by name."""
    directory = Path(str(files("beamzero.configs") / "protocol"))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


@cache
def _load_shipped(name: str) -> Protocol:
    return _read_protocol_file(list_shipped_protocols()[name])


def is_shipped(protocol: Protocol) -> bool:
    """Return whether `protocol` is an unedited shipped protocol.

    The goals on normal tissue are not compared: a stored checkpoint's can date from a release that defined the region
    differently.
    """

    def dump_terms(other: Protocol) -> str:
        tissue = {name: rule.model_copy(update={"goals": ()}) for name, rule in other.get_rules("body").items()}
        return other.model_copy(update={"structures": other.structures | tissue}).dump_terms()

    return protocol.name in list_shipped_protocols() and dump_terms(protocol) == dump_terms(
        _load_shipped(protocol.name)
    )


def load_protocol(source: ProtocolSource) -> Protocol:
    """Load `source`: the name of a shipped protocol, a YAML file, or a mapping with the same entries.

    For `clinic` the result is the generic protocol under that name. Adaptation replaces it with the site's.
    """
    if isinstance(source, Mapping):
        return _from_mapping(source)
    if source == CLINIC:
        return _load_shipped("generic").model_copy(update={"name": CLINIC})
    if str(source) in list_shipped_protocols():
        return _load_shipped(str(source))
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(
            f"protocol {source} is neither a file nor one of {', '.join([*list_shipped_protocols(), CLINIC])}"
        )
    return _read_protocol_file(path)
