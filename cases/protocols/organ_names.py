"""Finds the organ, or the anatomy without a dose limit, that the words of a structure name denote."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from itertools import permutations
from typing import NamedTuple

from beamzero.cases.protocols.name_words import get_word_set, load_vocabulary, normalise_name, split_words

SIDES = ("left", "right", "same", "opposite")
MIN_ABBREVIATION_LENGTH = 4  # letters, summed over the words
VERTEBRAL_LEVEL = re.compile(r"\b(?:c|th?|l|s) \d\d?(?: \d\d?)?\b")  # in words joined by spaces
NUMBER = r"\d+(?:[.,]\d+)?"
QUANTITY = rf"{NUMBER}[ _]?(?:c?[ _]?gy|cc|cm3|%)?"


class OrganMatch(NamedTuple):
    identity: str  # such as `parotid_left`, or `body`
    is_part: bool = False  # the name denotes a part of the organ, or a contour that is only close to it


def strip_side(identity: str | None) -> str:
    """Return `identity` without its side: `parotid` for `parotid_left`."""
    return re.sub(f"_({'|'.join(SIDES)})$", "", identity or "")


def _iterate_spellings(section: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield (organ, words) for every word order of every spelling in `section` of names.yaml."""
    for organ, spellings in load_vocabulary()[section].items():
        for spelling in spellings if section == "parts" else (organ, *spellings):
            for words in permutations(split_words(spelling)):
                yield organ, words


@cache
def _build_spelling_table() -> dict[str, OrganMatch]:
    """Return the match for each spelling without separators, with a side between any two of its words."""
    vocabulary = load_vocabulary()
    table = {"".join(split_words(spelling)): OrganMatch("body") for spelling in vocabulary["body"]}
    for section in ("parts", "single", "paired"):
        for organ, words in _iterate_spellings(section):
            table["".join(words)] = OrganMatch(organ, section == "parts")
            for side in SIDES if organ in vocabulary["paired"] else ():
                match = OrganMatch(f"{organ}_{side}", section == "parts")
                for index in range(len(words) + 1):
                    before, after = "".join(words[:index]), "".join(words[index:])
                    for side_word in vocabulary[side]:
                        table.setdefault(before + side_word + after, match)
    return table


def remove_filler(words: list[str]) -> list[str]:
    """Return `words` without the `filler` words of names.yaml, such as `gland` and `auto`."""
    return [word for word in words if word not in get_word_set("filler")]


def match_spelling(words: list[str]) -> OrganMatch | None:
    """Return the organ for which `words`, with or without filler words, are a listed spelling."""
    table = _build_spelling_table()
    return table.get("".join(words)) or table.get("".join(remove_filler(words)))


def _match_segment(words: list[str]) -> OrganMatch | None:
    """Return the organ of which `words` denote a segment, as in SpinalCord_Cerv, Cord C1-C7 or Rib07_L."""
    match = match_spelling(VERTEBRAL_LEVEL.sub("", " ".join(words)).split())
    if match and match.identity.startswith("spinal"):
        return OrganMatch(match.identity, is_part=True)
    if get_word_set("numbered").intersection(words):
        words = [word for word in words if not word.isdigit()]
    match = match_spelling([word for word in words if word not in get_word_set("segment")])
    if not match:  # a side is a segment of an unpaired organ, as in Bronchus_L
        match = match_spelling([word for word in words if word not in get_word_set("segment", "left", "right")])
        match = match if match and match.identity in get_word_set("single") else None
    is_segment = match and strip_side(match.identity) in get_word_set("segmented")
    return OrganMatch(match.identity, is_part=True) if match and is_segment else None


def is_anatomy_without_limit(words: list[str]) -> bool:
    """Return whether `words` consist of `no_limit` phrases and of sides, positions and numbers."""
    qualifiers = get_word_set("filler", "segment", "position", *SIDES)
    essential = [word for word in words if word not in qualifiers and not word.isdigit()]
    phrases = _load_no_limit_phrases()
    covered = {word for phrase in phrases.values() if phrase.issubset(words) for word in phrase}
    return (bool(covered) and covered.issuperset(essential)) or "".join(essential) in phrases


@cache
def _load_no_limit_phrases() -> dict[str, frozenset[str]]:
    """Return the words of each `no_limit` phrase, keyed by the phrase without spaces."""
    return {phrase.replace(" ", ""): frozenset(phrase.split()) for phrase in load_vocabulary()["no_limit"]}


@cache
def _index_spellings_by_initials() -> dict[str, list[tuple[str, ...]]]:
    index: dict[str, list[tuple[str, ...]]] = {}
    for section in ("single", "paired"):
        for _, words in _iterate_spellings(section):
            index.setdefault("".join(word[0] for word in words), []).append(words)
    return index


def _is_abbreviation(word: str, full_word: str) -> bool:
    """Return whether `word` is a prefix of `full_word`, or `full_word` without its inner vowels."""
    return full_word.startswith(word) or word == full_word[0] + re.sub("[aeiou]", "", full_word[1:])


def _match_abbreviation(words: list[str]) -> OrganMatch | None:
    """Return the only organ with a spelling whose words `words` abbreviate one by one, as in 'OPTIC N. LT'."""
    side_words = [word for word in words if word in get_word_set(*SIDES)]
    stems = [word for word in remove_filler(words) if word not in side_words]
    other_words = get_word_set("helper", "segment", "complete_words")
    if len("".join(stems)) < MIN_ABBREVIATION_LENGTH or other_words.issuperset(stems):
        return None
    if match_spelling(without_initials := [word for word in stems if len(word) > 1]) and without_initials != stems:
        return None  # Brain_S is not evidently the brainstem
    matches = {
        match_spelling([*spelling, *side_words])
        for spelling in _index_spellings_by_initials().get("".join(word[0] for word in stems), ())
        if all(map(_is_abbreviation, stems, spelling))
    }
    return matches.pop() if len(matches) == 1 else None


def match_organ(words: list[str]) -> OrganMatch | None:
    """Return the organ that `words` denote by a listed spelling, as a segment, or by an abbreviation."""
    if match := match_spelling(words) or _match_segment(words):
        return match
    return None if is_anatomy_without_limit(words) else _match_abbreviation(words)


def match_truncated_name(words: list[str]) -> OrganMatch | None:
    """Return the organ of a name whose last word may be truncated, if every completion agrees."""
    if len(words) > 1 and any(filler.startswith(words[-1]) for filler in get_word_set("filler")):
        return match_spelling(words[:-1])
    start = "".join(remove_filler(words))
    matches = sorted({match for key, match in _build_spelling_table().items() if key.startswith(start)})
    return matches[0] if matches and all(m.identity.startswith(matches[0].identity) for m in matches) else None


@cache
def _compile_limit_patterns() -> tuple[re.Pattern[str], ...]:
    """Return the pattern of a dose limit, and one that includes the D of 'D mean', which can also be a side."""
    statistic = "|".join(sorted(get_word_set("limit"), key=len, reverse=True))
    return tuple(
        re.compile(
            rf"(?<![a-z])(?:{dose_prefix})?(?:{statistic})(?![a-z])(?:[\W_]*{QUANTITY})?"
            rf"|(?<![a-z])[dv]{QUANTITY}(?:[\W_]+|(?<!\d)){QUANTITY}|[<≤][= _]*{QUANTITY}|{NUMBER}[ _]?c?[ _]?gy"
        )
        for dose_prefix in ("d", r"d[\W_]*")
    )


def iterate_words_without_limit(name: str) -> Iterator[list[str]]:
    """Yield the words of `name`, then each reading of them without a limit, as in 'Cord max 45' or 'Parotid_L<26Gy'."""
    yield split_words(name)
    text = normalise_name(name)
    for pattern in _compile_limit_patterns():
        remainder, limit_count = pattern.subn(" ", text)
        if limit_count:
            yield split_words(remainder)
