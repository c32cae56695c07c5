"""Builds a typed configuration from its defaults, the YAML files of the option groups, and the user's options."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import Any, TypeVar, cast, get_type_hints

import yaml

from beamzero.errors import InputError

Config = TypeVar("Config")
# The default choice of each group. `experiment` is last, as it overrides the others.
GROUP_DEFAULTS = {"network": "small", "search": "gumbel", "fmo": "cpu", "runtime": "ray", "experiment": "demo"}


def list_group_choices(group: str) -> list[str]:
    return sorted(entry.name.removesuffix(".yaml") for entry in (files("beamzero.configs") / group).iterdir())


@cache
def get_option_types(schema: type) -> dict[str, Any]:
    """Return the type of each field of the dataclass `schema` and of its nested dataclasses, by dotted name."""
    types = get_type_hints(schema)
    sections = {name: kind for name, kind in types.items() if isinstance(kind, type) and is_dataclass(kind)}
    return types | {f"{name}.{key}": t for name, kind in sections.items() for key, t in get_option_types(kind).items()}


def build_config(schema: type[Config], options: Mapping[str, Any]) -> Config:
    """Return an instance of the dataclass `schema`, or raise `InputError` with the name of the invalid option.

    A key of `options` is a dotted field name, or a group whose value names one of its files. A mapping or a dataclass
    sets the fields of a section: `{"game": {"games": 4}}` equals `{"game.games": 4}`.
    """
    types = get_option_types(schema)  # type: ignore[arg-type]
    requested = dict(_flatten_options(options, types))
    values: dict[str, Any] = {}
    for group, default in GROUP_DEFAULTS.items():
        if group in types or (group == "experiment" and "game" in types):
            if (choice := requested.pop(group, default)) not in list_group_choices(group):
                raise InputError(f"{group} must be one of {', '.join(list_group_choices(group))}, not {choice!r}")
            content = yaml.safe_load((files("beamzero.configs") / group / f"{choice}.yaml").read_bytes())
            values |= _flatten_options(content if group == "experiment" else {group: content}, types)
    values |= {name: _validate_option(name, value, types) for name, value in requested.items()}
    try:
        return _instantiate_section(schema, values)
    except ValueError as error:
        raise InputError(str(error)) from None


def _flatten_options(options: Mapping[str, Any], types: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each option, expanding the sections among `types`."""
    for key, value in options.items():
        if is_dataclass(types.get(name := f"{prefix}{key}")) and (is_dataclass(value) or isinstance(value, Mapping)):
            yield from _flatten_options(value if isinstance(value, Mapping) else vars(value), types, f"{name}.")
        else:
            yield name, value


def _validate_option(name: str, value: Any, types: dict[str, Any]) -> Any:
    """Return `value` converted to the type of the option `name`."""
    from pydantic import ConfigDict, TypeAdapter, ValidationError  # not needed to show the help

    if name not in types:
        close = difflib.get_close_matches(name.lstrip("-"), [*types, *GROUP_DEFAULTS], n=1)
        raise InputError(f"unknown option {name!r}" + (f"; did you mean {close[0]}=?" if close else "; see --help"))
    if is_dataclass(types[name]):
        raise InputError(f"{name} is a section; set its fields, as in {name}.{fields(types[name])[0].name}=VALUE")
    try:
        return TypeAdapter(types[name], config=ConfigDict(coerce_numbers_to_str=True)).validate_python(_to_plain(value))
    except ValidationError as error:
        raise InputError(f"{name} cannot be {value!r}: {error.errors()[0]['msg'].lower()}") from None


def _to_plain(value: Any) -> Any:
    """Return `value` with paths as strings, and with arrays, tuples and other iterables as lists."""
    if isinstance(value, str | PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): _to_plain(entry) for key, entry in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_to_plain(entry) for entry in value] if isinstance(value, Iterable) else value


def _instantiate_section(schema: Any, values: dict[str, Any], default: Any = None, prefix: str = "") -> Any:
    """Return `default`, or else a new `schema`, with the entries of `values` whose dotted names start with `prefix`."""
    changes = {}
    for field in fields(schema):
        name = prefix + field.name
        if name in values:
            changes[field.name] = values[name]
        elif any(key.startswith(f"{name}.") for key in values):
            section = getattr(default, field.name) if default else cast(Any, field.default_factory)()
            changes[field.name] = _instantiate_section(section, values, section, f"{name}.")
        elif default is None and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"{name}= is required")
    return replace(default, **changes) if default else schema(**changes)
