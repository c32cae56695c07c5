"""Formats the defaults that a command's help shows."""

from __future__ import annotations

from dataclasses import MISSING, fields

from beamzero.configs.loader import GROUP_DEFAULTS, build_config, list_group_choices
from beamzero.evaluation.config import DEFAULT_METHODS
from beamzero.scripts.cli.schemas import CROSSVAL_RUN_DIR, ROWS, SCHEMAS, SUITES


def format_defaults(command: str) -> dict[str, str]:
    """Return the text for each `$name` in the help of `command`. A group lists its choices, the default first."""
    schema = SCHEMAS[command]
    required = {f.name: "" for f in fields(schema) if f.default is MISSING and f.default_factory is MISSING}
    constants = {"DEFAULT_METHODS": DEFAULT_METHODS, "RUN_DIR": CROSSVAL_RUN_DIR, "ROWS": ROWS, "SUITES": SUITES}
    values = {name: _format_value(value) for name, value in (vars(build_config(schema, required)) | constants).items()}
    groups = {group: dict.fromkeys([default, *list_group_choices(group)]) for group, default in GROUP_DEFAULTS.items()}
    return values | {group: "|".join(choices) for group, choices in groups.items()}


def _format_value(value: object) -> str:
    """Return `value` as it would be typed on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
