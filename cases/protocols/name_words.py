"""Splits structure names into words, and loads the vocabulary in names.yaml."""

from __future__ import annotations

import re
import unicodedata
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

TRUNCATED_LENGTH = 16  # several planning systems truncate names to this length
DUPLICATE_NUMBER = re.compile(r" \(#\d+\)$")  # appended by the readers to distinguish equal names
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Capitals within TG-263's words that are not camel-case boundaries: PTVsb, PRVxx and NAdj (non-adjacent).
STANDARD_WORD = re.compile(r"(?:[PCGI]TV|PRV)(?=[a-z])|NAdj")


@cache
def load_vocabulary() -> dict[str, Any]:
    return yaml.safe_load((files("beamzero.cases.protocols") / "names.yaml").read_bytes())


@cache
def get_word_set(*sections: str) -> frozenset[str]:
    """Return the union of the word lists that `sections` name in names.yaml."""
    return frozenset(word for section in sections for word in load_vocabulary()[section])


def normalise_name(name: str) -> str:
    """Return `name` in lower case and without accents, with a space at each camel-case boundary."""
    decomposed = unicodedata.normalize("NFKD", DUPLICATE_NUMBER.sub("", name))
    text = "".join(character for character in decomposed if not unicodedata.combining(character))
    text = STANDARD_WORD.sub(lambda word: f"{word[0].upper()} ", text)
    return CAMEL_CASE_BOUNDARY.sub(" ", text).casefold().replace("œ", "oe")


def split_words(name: str) -> list[str]:
    """Return the normalised words and numbers of `name`: 'TêteFémorale_G2' gives tete, femorale, g, 2."""
    return re.findall(r"\d+|[^\W\d_]+", normalise_name(name))


def has_truncated_length(name: str) -> bool:
    """Return whether `name` has the length of a truncated name, which is one less if it ended in a space."""
    return TRUNCATED_LENGTH - 1 <= len(name) <= TRUNCATED_LENGTH
