"""Machine files take the spellings that protocols take, and report errors with their line."""

from importlib.resources import files

import pytest

from beamzero import InputError
from beamzero.dose.machine.linac import load_linac
from beamzero.dose.machine.model import load_machine

SHIPPED_TEXT = (files("beamzero.configs") / "machine" / "generic_hd120.yaml").read_text()
SPELLINGS = {
    "sad_mm: 1000.0": "SAD mm: 100 cm",
    "primary:": "Primary:",
    "attenuation_per_mm: 0.0044296": "attenuation_per_mm: 0,044296 /cm",
    "wide_share: 0.16132": "Wide-Share: 16.132 %",
    "head_face_mm: 415.0": "head_face_mm: 41,5cm",
    "mlc:": "MLC:",
    "[32, 2.5]": "[32, 0.25 cm]",
    "speed_mm_per_s: 25.0": "speed_mm_per_s: 2,5 cm/s",
    "dosimetric_gap_mm: 1.2": "Dosimetric gap mm: 1,2 mm",
    "transmission: 0.012": "transmission: 1,2%",
    "jaws: tracking": "jaws: Tracking",
    "energy_mv: 6.0": "energy_MV: 6 MV",
    "mu_per_min: 400.0": "MU_per_min: 400 MU/min",
    "gy_per_mu: 0.01": "Gy_per_MU: 1 cGy/MU",
    "gantry_deg_per_s: 6.0": "gantry_deg_per_s: 1 rpm",
    "couch_move_s: 30.0": "couch_move_s: 0,5 min",
}


def load_text(directory, text, encoding="utf-8"):
    path = directory / "linac.yaml"
    path.write_text(text, encoding, newline="\r\n")
    return load_machine(str(path)), load_linac(str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_units_decimal_commas_and_case_give_the_same_machine(tmp_path, encoding):
    text = SHIPPED_TEXT
    for old, new in SPELLINGS.items():
        assert old in text
        text = text.replace(old, new)
    assert load_text(tmp_path, text, encoding) == (load_machine("generic_hd120"), load_linac("generic_hd120"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sad_mm: 1000.0", "sad_mm: 1,000", "in the machine, sad_mm: the comma in '1,000' is ambiguous"),
        ("span_mm: 150.0", "span_mm: 6 in", "in mlc, span_mm is in mm or cm"),
        ("mlc:", "mlcs:", "unknown key 'mlcs' in the machine; did you mean mlc"),
        ("jaws: tracking", "jaws: traking", "in mlc, jaws cannot be 'traking'; did you mean tracking"),
        ("[32, 2.5]", "[32, 2,5]", "in mlc, leaves needs 2 values in brackets, with a point for decimals"),
        ("depth_mm: 15.0", "SSD_mm: 900", "SSD_mm is given twice"),
        ("margin_mm: 30.0", "margin_mm:", "in clearance, margin_mm has no value"),
    ],
)
def test_an_error_names_its_line_and_cause(tmp_path, old, new, message):
    line_number = SHIPPED_TEXT[: SHIPPED_TEXT.index(old)].count("\n") + 1
    with pytest.raises(InputError, match=f"line {line_number}: {message}"):
        load_text(tmp_path, SHIPPED_TEXT.replace(old, new))


def test_a_legacy_encoding_raises_with_the_remedy(tmp_path):
    with pytest.raises(InputError, match="save it as UTF-8"):
        load_text(tmp_path, f"# Gerät\n{SHIPPED_TEXT}", "cp1252")
