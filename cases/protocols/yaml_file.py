"""Reads a YAML file that a user has written, and reports its first error with the line number."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import yaml
from pydantic import ValidationError

from beamzero.cases.protocols.field_types import UnknownKey, normalise_keyword
from beamzero.errors import InputError

MAX_FILE_BYTES = 1_000_000
Model = TypeVar("Model")


class _Entries(dict[str, Any]):
    """A mapping that records its line number and the line numbers of its keys."""

    line: int
    lines: dict[str, int]


class _Loader(yaml.SafeLoader):
    """Leaves every scalar but null as text, for the model to read: `NO` and `007` are names."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if (word := normalise_keyword(str(key.value))) in seen and word != "<<":
                raise InputError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
            seen.add(word)
        return node

    def build_entries(self, node: yaml.MappingNode) -> _Entries:
        entries = _Entries({str(key): value for key, value in self.construct_mapping(node, deep=True).items()})
        entries.line = node.start_mark.line + 1
        entries.lines = {normalise_keyword(key.value): key.start_mark.line + 1 for key, _ in node.value}
        return entries


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.build_entries)


def _find_line(entries: Any, path: list[str | int]) -> int:
    """Return the line number of the deepest prefix of the key `path` that exists in `entries`."""
    line = 1
    for step in path:
        if isinstance(entries, _Entries) and isinstance(step, str):
            line = entries.lines.get(normalise_keyword(step), entries.line)
            entries = {normalise_keyword(key): value for key, value in entries.items()}.get(normalise_keyword(step))
        elif isinstance(entries, list) and isinstance(step, int):
            entries = entries[step]
            line = getattr(entries, "line", line)
    return line


def explain_error(error: ValidationError, kind: str) -> tuple[list[str | int], str]:
    """Return the key path of the first error and its message. `kind` is what the file holds, such as "protocol"."""
    first = error.errors()[0]
    path, cause = list(first["loc"]), first.get("ctx", {}).get("error")
    names = [f"the {kind}", *(step for step in path if isinstance(step, str))]
    section, key = names[0], names[-1]
    if len(names) > 2:
        section = names[2] if names[1] == "structures" else names[1]
    elif isinstance(first["input"], dict) and cause:
        section = key
    if isinstance(cause, UnknownKey):
        return [*path, cause.key], f"{cause} in {section}; {cause.suggestion}"
    if first["type"] in ("model_type", "dataclass_type", "dict_type"):
        return path, f"{key} must hold 'key: value' entries, with a space after each colon"
    if first["type"] == "missing":
        problem = f"{key} is missing"
    elif first["input"] is None and not cause:
        problem = f"{key} has no value"
    else:
        problem = str(cause or first["msg"].replace("Input", key).replace("Tuple", key))
    return path, f"in {section}, {problem}"


def read_yaml_file(path: Path, kind: str, validate: Callable[[Any], Model]) -> Model:
    """Return `validate` of the file's content, in which every scalar is text. See `explain_error` for `kind`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is too large for a {kind}; the limit is 1 MB")
    try:
        entries = yaml.load(path.read_bytes(), _Loader)
        if entries is None:
            raise InputError("line 1: the file is empty")
        return validate(entries)
    except ValidationError as error:
        key_path, message = explain_error(error, kind)
        raise InputError(f"{path}, line {_find_line(entries, key_path)}: {message}") from None
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "indent with spaces, not tabs" if r"'\t'" in str(error.problem) else error.problem
        if error.problem_mark and "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or ""):
            problem = f"{problem}; replace the file's no-break spaces with plain ones"
        raise InputError(f"{path}, line {line}: not valid YAML: {problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
