"""Parses the options that map names to values: `weights.NAME=2` or `weights={NAME:2,OTHER:3}`.

They bypass Hydra, whose grammar rejects the spaces, accents and `#` that structure names may contain.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable
from typing import Any

from beamzero.errors import InputError

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ITEM = re.compile(rf"\s*(?:{_QUOTED})?(?:\\.|:\s*(?:{_QUOTED})|\([^()]*\)|[^,])*")


def _parse_text(text: str) -> str:
    """Return `text` without its quotes or backslash escapes. Python's quoting, which messages use, is accepted."""
    text = text.strip()
    if not re.fullmatch(_QUOTED, text):
        return re.sub(r"\\([ ()\[\]{}:=,\\])", r"\1", text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(text))
    except (SyntaxError, ValueError):
        return text[1:-1]


def _parse_number(text: str) -> float:
    return float(_parse_text(text))


def _parse_number_or_text(text: str) -> float | str:
    try:
        return _parse_number(text)
    except ValueError:
        return _parse_text(text)


def _parse_path(text: str) -> str:
    if not text:
        raise ValueError
    return strip_quotes(text)


def strip_quotes(text: str) -> str:
    return re.sub(r"^(['\"])(.*)\1$", r"\2", text)


# For each option, the parser of its values and their description in error messages.
MAPPINGS: dict[str, tuple[Callable[[str], Any], str]] = {
    "weights": (_parse_number, "a number"),
    "prescription": (_parse_number_or_text, "a dose"),
    "structures": (_parse_text, "a name"),
    "compare": (_parse_path, "a value"),
}
NAME_LISTS = ("trade_off",)  # list options that also bypass Hydra
NUMERIC = ("weights", "prescription")


def get_setting_name(option: str) -> str:
    """Return the setting that `option` assigns: `weights` for both `weights.Rectum=2` and `weights={Rectum:2}`."""
    return re.split(r"[.=]", option.lstrip("+"), maxsplit=1)[0]


def split_at_commas(text: str) -> list[str]:
    """Split `text` at the commas that are not quoted, in parentheses or escaped by a backslash."""
    items, start = [], 0
    while start <= len(text) and (match := _ITEM.match(text, start)):
        items.append(match[0])
        start = match.end() + 1
    return items


def read_names(setting: str, text: str) -> list[str]:
    """Parse `text`, a bracketed list of arbitrary names, as the value of `setting`."""
    if not (match := re.fullmatch(r"\[(.*)\]", strip_quotes(text.strip()), re.DOTALL)):
        raise InputError(f"{setting} takes a list in brackets; put the whole option in quotes: '{setting}=[A,B]'")
    return [_parse_text(item) for item in split_at_commas(match[1]) if item.strip()]


def split_entry(setting: str, entry: str, separator: str) -> tuple[str, str]:
    """Split `entry` of `setting` at `separator` into its unparsed name and value.

    The name may contain `separator` if it is quoted, or if the setting's values are numbers.
    """
    bare = ".*" if setting in NUMERIC else r"(?:\\.|[^\\])*?"
    match = re.fullmatch(rf"\s*({_QUOTED}|{bare})\s*{separator}(.*)", entry, re.DOTALL)
    if not match or not match[1].strip():
        raise InputError(
            f"cannot read {entry.strip()!r} in {setting}; write {setting}.NAME=VALUE or "
            f"\"{setting}={{NAME:VALUE,'NAME, WITH COMMA':VALUE}}\""
        )
    return match[1], match[2]


def read_mappings(options: list[str]) -> dict[str, Any]:
    """Return the merged entries of `options` for each setting. `prescription` may be a single value instead."""
    settings: dict[str, Any] = {}
    for option in options:
        setting = get_setting_name(option)
        value, previous = _parse_mapping(setting, option.lstrip("+").removeprefix(setting)), settings.get(setting)
        if previous is not None and value is not None and isinstance(previous, dict) != isinstance(value, dict):
            raise InputError(f"give {setting} either one value or one for each name, not both")
        settings[setting] = previous | value if isinstance(previous, dict) and value is not None else value
    return settings


def _parse_mapping(setting: str, suffix: str) -> Any:
    """Parse `suffix`, the part of an option that follows the name `setting`."""
    if suffix.startswith("."):
        return _parse_entries(setting, [split_entry(setting, suffix[1:], "=")])
    text = suffix[1:].strip()
    if (braced := strip_quotes(text)).startswith("{"):
        if not braced.endswith("}"):
            raise InputError(
                f'{setting}={text} has no closing brace; put the whole option in quotes: "{setting}={{...}}"'
            )
        items = [item for item in split_at_commas(braced[1:-1]) if item.strip()]
        return _parse_entries(
            setting, [(name, value.strip()) for name, value in (split_entry(setting, i, ":") for i in items)]
        )
    if setting == "prescription" and text and ":" not in text:
        return None if text == "null" else _parse_number_or_text(text)
    if ":" in text and setting != "compare":  # the shell has expanded the braces
        raise InputError(f'{setting}={text} has no braces; put the whole option in quotes: "{setting}={{{text},...}}"')
    raise InputError(f"{setting} needs a name for each entry, as in {setting}.NAME={text or 'VALUE'}")


def _parse_entries(setting: str, pairs: list[tuple[str, str]]) -> dict[str, Any]:
    """Parse the (name, value) texts in `pairs` for `setting`, rejecting duplicate names."""
    parse_value, kind = MAPPINGS[setting]
    entries = {}
    for name_text, text in pairs:
        if (name := _parse_text(name_text)) in entries:
            raise InputError(f"{setting} names {name!r} twice")
        try:
            entries[name] = parse_value(text)
        except ValueError:
            raise InputError(f"{setting}.{name} needs {kind}, not {text!r}") from None
    return entries
