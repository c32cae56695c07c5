"""Pydantic field types that accept units, decimal commas and case-insensitive keys."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

NUMBER = re.compile(r"(?P<number>[-+]?(\d[\d_.,]*|\.\d+)(e[-+]?\d+)?)\s*(?P<unit>[a-z%/]*)", re.IGNORECASE)
GY = {"Gy": 1.0, "cGy": 0.01}


class UnknownKey(ValueError):
    """Raised for a `key` that is not among its section's `choices`."""

    def __init__(self, key: str, choices: Iterable[str]) -> None:
        super().__init__(f"unknown key {key!r}")
        split_number = key[:1].isdigit()  # YAML reads {dose_gy: 50,4} as two entries
        self.key, self.suggestion = (
            key,
            "write decimals with a point, not a comma" if split_number else format_suggestion(key, choices),
        )


def normalise_keyword(text: str) -> str:
    """Return `text` in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def format_suggestion(text: str, choices: Iterable[str]) -> str:
    """Return a message that suggests the closest of `choices` to `text`, or lists all of them."""
    text, choices = normalise_keyword(text), list(choices)
    close = [c for c in choices if c.startswith(f"{text}_")] or get_close_matches(text, choices, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"


def read_number(text: str, key: str, units: Mapping[str, float]) -> float:
    """Parse the number in `text`, multiplied by its unit's factor in `units`. A `ValueError` names `key`."""
    parts = NUMBER.fullmatch(text.strip())
    if parts is None or len(re.findall("[.,]", text)) > 1:
        raise ValueError(f"{key} must be a number such as 1.5, not {text!r}")
    number = parts["number"].replace("_", "")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", number):
        readings = f"{number.replace(',', '')} or {number.replace(',', '.')}"
        raise ValueError(f"{key}: the comma in {text!r} is ambiguous; write {readings}")
    factors = {"": 1.0} | {unit.lower(): factor for unit, factor in units.items()}
    if parts["unit"].lower() not in factors:
        expected = f"is in {' or '.join(units)}" if units else "takes no unit"
        raise ValueError(f"{key} {expected}, so {text!r} does not fit")
    return round(float(number.replace(",", ".")) * factors[parts["unit"].lower()], 12)


def make_unit_validator(units: Mapping[str, float]) -> BeforeValidator:
    """Return a validator that parses strings as numbers. `units` maps each accepted unit to its factor."""

    def parse_value(value: object, info: ValidationInfo) -> object:
        return read_number(value, info.field_name or "a value", units) if isinstance(value, str) else value

    return BeforeValidator(parse_value)


def validate_choice(value: object, key: str | None, choices: tuple[str, ...]) -> object:
    """Return `value` in the canonical spelling of one of `choices`. A `ValueError` names `key`."""
    if isinstance(value, str) and normalise_keyword(value) not in choices:
        raise ValueError(f"{key} cannot be {value!r}; {format_suggestion(value, choices)}")
    return normalise_keyword(value) if isinstance(value, str) else value


def make_choice_validator(*choices: str) -> BeforeValidator:
    """Return a validator that accepts only `choices`, ignoring case and separators."""
    return BeforeValidator(lambda value, info: validate_choice(value, info.field_name, choices))


def _to_sequence(value: object) -> object:
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else [value]


def _split_names(value: object) -> object:
    return (
        [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else _to_sequence(value)
    )


def _validate_pair(value: object, info: ValidationInfo) -> object:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"{info.field_name} needs 2 values in brackets, with a point for decimals")
    return value


Listed = BeforeValidator(_to_sequence)  # a single item needs no brackets
Pair = BeforeValidator(_validate_pair)
Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
Number = Annotated[float, make_unit_validator({})]
Positive = Annotated[float, Field(gt=0), make_unit_validator({})]
NonNegative = Annotated[float, Field(ge=0), make_unit_validator({})]
Gy = Annotated[float, Field(ge=0), make_unit_validator(GY)]
Mm = Annotated[float, Field(le=200, ge=-200), make_unit_validator({"mm": 1.0, "cm": 10.0})]
Fraction = Annotated[float, Field(ge=0, le=1), make_unit_validator({"%": 0.01})]
Percent = Annotated[float, Field(gt=0, lt=100), make_unit_validator({"%": 1.0})]


class Section(BaseModel):
    """Base class for a mapping in a protocol, with normalised keys. Unknown keys are rejected."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalise_keys(cls, entries: Any) -> Any:
        if entries is None:
            return {}
        if not isinstance(entries, dict):
            return entries
        for key in entries:
            if normalise_keyword(key) not in cls.model_fields:
                raise UnknownKey(key, cls.model_fields)
        return cls._parse_entries({normalise_keyword(key): value for key, value in entries.items()})

    @classmethod
    def _parse_entries(cls, entries: dict[str, Any]) -> dict[str, Any]:
        """Return `entries`. Subclasses override this hook to parse values that depend on another entry."""
        return entries
