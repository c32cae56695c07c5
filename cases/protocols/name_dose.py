"""Parses the dose and the fraction count that a target's name states."""

from __future__ import annotations

import re

VALUE = r"(?<![\d.])(\d+(?:\.\d+)?)"
GY = r" ?(c?gy)"
FRACTIONS = r"(?:fx|fr|frac|fractions|f|#)(?![a-z])"
# Numbers that are not doses: the readers' mark on repeated names, vertebrae, dates, margins and volumes.
NOT_A_DOSE = re.compile(
    r"\(#\d+\)|(?<![a-z])(?:th?|bwk?|d)[ _]?(?:1[0-2]|0?\d)(?:[-_ ](?:th?|l)?(?:1[0-2]|\d))?(?![\d.]| ?c?gy)"
    r"|\d{2,4}[-./_]\d\d[-./_]\d{2,4}(?!\d)|\+ ?[\d.]+(?![\d.]| ?c?gy)|[\d.]+[ _]?(?:[mc]m|cc|%)"
)
# A goal in a target's name, as in "PTV70 D95>66.5" or "PTV60 max 64".
GOAL = re.compile(
    r"(?:(?<![a-z])[dv][\d.]+ ?(?:c?gy|%|cc)? ?[<>≤≥=]|[<>≤≥]|(?<![a-z])d?m(?:ax|in)[ _<>≤≥])=? ?[\d.]+ ?(?:c?gy|%)?"
)
SKIN_CROP = re.compile(r"-(\d\d)(?=$|\^| \(#)")
MAX_SKIN_CROP_MM = 20
SAME_DOSE_GY = 0.5  # PTV_6996 is PTV70
# Above either value, the dose in 24Gyx3 can as well be the total.
MAX_REPEATED_FRACTION_GY, MAX_PRODUCT_GY = 20.0, 85.0
FRACTION_GY = (1.1, 35.0)  # the range of a plausible dose per fraction
MIN_UNITLESS_GY = 15.0  # a smaller number without a unit counts lesions or nodal stations
MAX_FRACTION_COUNT = 60


def _parse_dose_gy(number: str, unit: str | None) -> float | None:
    """Return `number` as a dose in Gy, or None if it is not one. Without a `unit`, its magnitude implies the unit."""
    value = float(number)
    if unit:
        return (value / 100 if unit == "cgy" else value) or None
    if len(number) == 4 and number.isdigit() and 100 <= value < 1000:  # 0800 is in cGy
        return value / 100
    if MIN_UNITLESS_GY <= value < 100:
        return value
    if 150 <= value < 800:  # 594 is 59.4 Gy, while 800 could be 8 Gy as well
        return value / 10
    is_year = 1990 <= value < 2040 and value != 2000
    return value / 100 if 1000 <= value < 10000 and not is_year else None


def _join_decimal(found: re.Match[str]) -> str:
    """Return the match `found` of two numbers around an underscore as one decimal if it is one, and else unchanged.

    50_4 is a decimal, as 50.4 Gy is 28 fractions of 1.8 Gy. So is 36_25, as 36 Gy in 25 fractions is implausible. 50_25
    is not.
    """
    whole, rest = found[1], found[2]
    decimal = float(f"{whole}.{rest}")
    if len(rest) == 1:
        is_decimal = bool(found[3]) or round(decimal * 10) % 18 == 0
    else:
        is_decimal = bool(found[3]) or (int(whole) < 1.5 * int(rest) and not 50 <= int(rest) <= 70)
    return f"{whole}.{rest}{found[3] or ''}" if is_decimal else found[0]


def _validate_schedule(total_gy: float | None, fractions: float) -> tuple[float | None, int | None]:
    """Return `total_gy` and the rounded count `fractions`, or (None, None) if they are not a plausible schedule."""
    whole = round(fractions)
    is_plausible = (
        total_gy and 1 <= whole <= MAX_FRACTION_COUNT and FRACTION_GY[0] <= total_gy / whole <= FRACTION_GY[1]
    )
    return (total_gy, whole) if is_plausible and abs(fractions - whole) < 0.05 else (None, None)


def _parse_product(first: str, first_unit: str, second: str, second_unit: str) -> tuple[float | None, int | None]:
    """Return the total dose in Gy and the fraction count of the product `first` x `second`.

    Examples are 35x2Gy, 2Gyx35, 5x7.25, and 70Gyx35, whose dose is the total. Without a unit, the count comes first.
    """
    if first_unit or "." in first or float(first) > MAX_FRACTION_COUNT:
        first, first_unit, second, second_unit = second, second_unit, first, first_unit
    count, fraction_gy = float(first), float(second) / (100 if second_unit == "cgy" or float(second) >= 100 else 1)
    if count * fraction_gy > 100:
        return _validate_schedule(fraction_gy, count)
    total_gy, fractions = _validate_schedule(round(count * fraction_gy, 4), count)
    if count > 1 and (fraction_gy > MAX_REPEATED_FRACTION_GY or count * fraction_gy > MAX_PRODUCT_GY):
        total_gy = None
    is_unambiguous = bool(second_unit) or "." in second or float(second) >= 100
    return total_gy, fractions if is_unambiguous or count > FRACTION_GY[1] / 2 else None


def remove_skin_crop(name: str) -> str:
    """Return `name` without TG-263's suffix -NN, the distance in mm by which a target is cropped from the skin.

    A number above `MAX_SKIN_CROP_MM` is kept unless it follows a dose in cGy: PTV-70 states a dose.
    """
    crop = SKIN_CROP.search(name)
    if crop and (int(crop[1]) <= MAX_SKIN_CROP_MM or re.search(r"\d{4}$", name[: crop.start()])):
        return name[: crop.start()] + name[crop.end() :]
    return name


def parse_name_schedule(name: str) -> tuple[float | None, int | None]:
    """Return the total dose in Gy and the fraction count, each None unless `name` states it unambiguously."""
    standard_name, _, free_text = name.casefold().partition("^")
    schedule = _parse_schedule(standard_name)
    return _parse_schedule(free_text) if schedule == (None, None) and "gy" in free_text else schedule


def _parse_schedule(text: str) -> tuple[float | None, int | None]:
    """Return the total dose in Gy and the fraction count in the lower-case `text`, each None if it is ambiguous."""
    text = remove_skin_crop(NOT_A_DOSE.sub(" ", GOAL.sub(" ", text)).rstrip())
    text = re.sub(r"(?<=\d)[,p](?=\d)", ".", re.sub(r"(?<![a-z])ev\d\d(?!\d)", " ", text))
    text = re.sub(rf"(?<![\d.])([1-9]\d)_(\d\d?)(?![\d.]|[x×*]|{FRACTIONS})( ?gy)?", _join_decimal, text).replace(
        "_", " "
    )
    if product := re.search(rf"{VALUE}(?:{GY})? ?(?:{FRACTIONS})? ?[x×*] ?(\d+(?:\.\d+)?)(?:{GY})?", text):
        return _parse_product(*product.groups(""))
    count_match = re.search(rf"(?<![\d.])(\d\d?) ?{FRACTIONS}", text)
    count_match = count_match or re.search(r"(?:(?<=\d)|(?<=gy)) ?(?:/|in) ?([1-4]?\d)(?![\d.]| ?c?gy)", text)
    if count_match:
        text = f"{text[: count_match.start()]} {text[count_match.end() :]}"
    numbers = re.findall(rf"{VALUE}(?:{GY})?", text)
    with_unit = [dose for number, unit in numbers if unit and (dose := _parse_dose_gy(number, unit))]
    bare = [dose for number, unit in numbers if not unit and (dose := _parse_dose_gy(number, None))]
    fraction_gy = min(with_unit, default=0)
    if 0 < fraction_gy < MIN_UNITLESS_GY and (totals := [dose for dose in with_unit + bare if dose >= 2 * fraction_gy]):
        return _validate_schedule(totals[0], totals[0] / fraction_gy)  # 2Gy/70Gy
    doses = with_unit or bare
    if len(doses) == 2 and not with_unit and doses[0] >= 1.5 * doses[1]:  # 70_35
        return _validate_schedule(*doses)
    if len(set(doses)) != 1 or re.search("gy ?(?:/|per) ?(?:f|d)", text):
        return None, int(count_match[1]) or None if count_match else None
    if count_match and doses[0] / max(int(count_match[1]), 1) < FRACTION_GY[0]:  # 2Gy 35fx
        return _validate_schedule(round(doses[0] * int(count_match[1]), 4), int(count_match[1]))
    return doses[0], int(count_match[1]) or None if count_match else None


def parse_name_dose_gy(name: str) -> float | None:
    """Return the dose in Gy that `name` states: 70 for PTV70, PTV_7000 and PTV 35x2Gy; None for PTV2 and PTV_10mm."""
    return parse_name_schedule(name)[0]
