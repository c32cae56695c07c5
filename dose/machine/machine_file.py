"""Reads machine files, which take the spellings that protocols take: units, decimal commas, and keys in any case."""

from __future__ import annotations

from dataclasses import fields
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict, TypeAdapter, model_validator

from beamzero.cases.protocols.field_types import UnknownKey, make_unit_validator, normalise_keyword
from beamzero.cases.protocols.yaml_file import read_yaml_file
from beamzero.errors import InputError

TOP_LEVEL_KEYS = ("name", "sad_mm", "primary", "scatter", "off_axis", "clearance", "mlc", "output", "motion")
IN_MM = make_unit_validator({"mm": 1.0, "cm": 10.0})
PER_MM = make_unit_validator({"/mm": 1.0, "/cm": 0.1})
UNITLESS = make_unit_validator({})
Part = TypeVar("Part")


class MachineSection:
    """Base of the dataclasses in a machine file. An unknown key is an error, so that none falls back on a default."""

    __pydantic_config__: ClassVar = ConfigDict(allow_inf_nan=False)
    allowed_keys: ClassVar[tuple[str, ...]] = ()  # by default the dataclass's fields; others among these are skipped

    @model_validator(mode="before")
    @classmethod
    def _normalise_keys(cls: Any, entries: Any) -> Any:
        if not isinstance(entries, dict):
            return {} if entries is None else entries
        allowed_keys = cls.allowed_keys or [field.name for field in fields(cls)]
        for key in entries:
            if normalise_keyword(key) not in allowed_keys:
                raise UnknownKey(key, allowed_keys)
        return {normalise_keyword(key): value for key, value in entries.items()}


def read_machine_file(name_or_path: str, schema: type[Part]) -> Part:
    """Return the part of a shipped machine, or of a machine file, that the dataclass `schema` describes."""
    shipped = {path.stem: path for path in sorted(Path(str(files("beamzero.configs") / "machine")).glob("*.yaml"))}
    path = shipped.get(name_or_path, Path(name_or_path).expanduser())
    if not path.is_file():
        raise InputError(f"machine {name_or_path} is neither a file nor one of {', '.join(shipped)}")
    return read_yaml_file(path, "machine", TypeAdapter(schema).validate_python)
