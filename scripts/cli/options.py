"""Parses the `name=value` arguments of a command, and `--multirun` sweeps, with Hydra's override grammar."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from beamzero.configs.loader import GROUP_DEFAULTS, Config, build_config, list_group_choices
from beamzero.errors import InputError
from beamzero.scripts.cli.mappings import (
    MAPPINGS,
    NAME_LISTS,
    get_setting_name,
    read_mappings,
    read_names,
    split_at_commas,
    strip_quotes,
)

# Paths bypass Hydra's grammar, in which their spaces, commas, brackets and accents mean something else.
PATH_OPTIONS = (
    "case", "cases", "val_cases", "out", "run_dir", "log", "checkpoint", "start_from", "protocol", "machine", "scans",
    "cache",
)  # fmt: skip
MAX_RUNS = 1000


def parse_options(schema: type[Config], arguments: list[str]) -> Config:
    """Return the configuration of type `schema` that the command-line `arguments` describe."""
    return build_config(schema, _parse_arguments(arguments))


def _parse_arguments(arguments: list[str]) -> dict[str, Any]:
    """Return the options of `arguments` by name. `arms.NAME.OPTION=VALUE` has the syntax of `OPTION=VALUE`."""
    options: dict[str, Any] = {}
    mappings, arm_arguments = [], defaultdict(list)
    for argument in arguments:
        if argument.lstrip("+").startswith("arms."):
            if not (match := re.fullmatch(r"\+*arms\.([^.=]+)\.([^=]+=.*)", argument, re.DOTALL)):
                raise InputError(f"cannot read {argument}; write arms.NAME.OPTION=VALUE, as in arms.nine.beams=9")
            arm_arguments[match[1]].append(match[2])
        elif "=" in argument and get_setting_name(argument) in MAPPINGS:
            mappings.append(argument)
        else:
            options.update([_parse_argument(argument)])
    if arm_arguments:
        if "arms" in options:
            raise InputError("give either arms={...} or arms.NAME.OPTION=VALUE, not both")
        options["arms"] = {name: _parse_arguments(entries) for name, entries in arm_arguments.items()}
    return options | read_mappings(mappings)


def _parse_argument(argument: str) -> tuple[str, Any]:
    """Return the name and the value of one `name=value` argument."""
    name, equals, text = argument.lstrip("+").partition("=")
    if not equals:
        raise InputError(f"options are written name=value, which {argument!r} is not")
    if name in PATH_OPTIONS:
        if not text:
            raise InputError(f"{name}= needs a value")
        return name, None if text == "null" else strip_quotes(text)
    if name in NAME_LISTS:
        return name, read_names(name, text)
    try:
        override = OverridesParser.create().parse_override(f"option={text}")
    except HydraException:
        override = None
    if override is None or override.is_sweep_override():
        raise InputError(f"cannot read {name}={text}; lists are written [a,b], in quotes for the shell")
    return name, override.value()


def expand_multirun(options: list[str]) -> list[tuple[list[str], list[str]]]:
    """Return each run of the `--multirun` sweep `options`, as a pair of all its options and those that vary."""
    runs: list[tuple[list[str], list[str]]] = [([], [])]
    for option in options:
        if choices := _expand_option(option):
            runs = [([*chosen, choice], [*varied, choice]) for chosen, varied in runs for choice in choices]
        else:
            runs = [([*chosen, option], varied) for chosen, varied in runs]
        if len(runs) > MAX_RUNS:
            raise InputError(f"a sweep may have at most {MAX_RUNS} runs")
    return runs


def _expand_option(option: str) -> list[str] | None:
    """Return one option for each value that `option` sweeps over, or None if it is not a sweep."""
    key, equals, value = option.partition("=")
    if key in PATH_OPTIONS or not equals:
        return None
    try:
        override = OverridesParser.create().parse_override(f"swept={value}")
    except HydraException:
        if get_setting_name(option) not in MAPPINGS:
            raise InputError(f"cannot read the option {option}") from None
        values = [value] if value.lstrip().startswith("{") else split_at_commas(value)
        return [f"{key}={each}" for each in values] if len(values) > 1 else None
    if not override.is_sweep_override():
        return None
    if isinstance(pattern := override.value(), Glob):
        values = pattern.filter(list_group_choices(key)) if key in GROUP_DEFAULTS else []
    else:
        values = [] if override.is_interval_sweep() else list(islice(override.sweep_string_iterator(), MAX_RUNS + 1))
    if not values:
        example = ",".join(list_group_choices(key)) if key in GROUP_DEFAULTS else "a,b,c"
        raise InputError(f"{option} gives no values to sweep over; list them, as in {key}={example}")
    return [f"{key}={each}" for each in values]
