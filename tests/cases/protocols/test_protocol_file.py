"""Parsing of hand-written protocol YAML, and its error messages."""

import pytest
import yaml

from beamzero.cases.protocols.protocol import Protocol
from beamzero.cases.protocols.protocol_file import list_shipped_protocols, load_protocol
from beamzero.errors import InputError

PLAIN = """\
name: mine
smoothing: 0.001
ring_mm: 20
structures:
  PTV:
    role: target
    required: true
    aliases: [PTV_High]
    prescription_gy: 70.2
    goals: [{metric: D95, at_least: 66}]
  Rectum:
    weight: 2
    penalties: [{type: max_dose_volume, dose_gy: 50, volume_percent: 35}]
    goals: [{metric: V50, at_most: 40}]
  Bladder: {}
"""


def load_text(directory, text, encoding="utf-8"):
    (directory / "mine.yaml").write_text(text, encoding=encoding)
    return load_protocol(directory / "mine.yaml")


@pytest.mark.parametrize("name", list_shipped_protocols())
def test_shipped_protocols_read_as_standard_yaml_does(name):
    assert load_protocol(name) == Protocol.model_validate(yaml.safe_load(list_shipped_protocols()[name].read_text()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    assert load_text(tmp_path, PLAIN.replace("\n", "\r\n"), encoding) == load_text(tmp_path, PLAIN)


@pytest.mark.parametrize(
    ("plain", "typed"),
    [
        ("70.2", "70.2 Gy"),
        ("70.2", "7020cGy"),
        ("70.2", "70,2"),
        ("70.2", "'70.2'"),
        ("0.001", "1e-3"),
        ("0.001", "0,001"),
        ("ring_mm: 20", "Ring mm: 2 cm"),
        ("ring_mm: 20", "ring_mm: 020"),
        ("35}", "35%}"),
        ("D95, at_least: 66", "D95%, At-Least: 66 Gy"),
        ("metric: V50, at_most: 40", "at_most: 40 %, metric: V50Gy"),
        ("role: target", "Role: Target"),
        ("true", "Yes"),
        ("[PTV_High]", "PTV_High"),
        ("[{metric: V50, at_most: 40}]", "{metric: V50, at_most: 40}"),
        ("name: mine\n", ""),
        ("name: mine", "name:"),
        ("Bladder: {}", "Bladder:"),
        ("weight: 2", "<<: {Weight: 5, role: organ}\n    weight: 2"),
    ],
)
def test_other_ways_to_type_the_same_protocol(tmp_path, plain, typed):
    assert plain in PLAIN
    assert load_text(tmp_path, PLAIN.replace(plain, typed)) == Protocol.model_validate(yaml.safe_load(PLAIN))


def test_names_stay_text(tmp_path):
    protocol = load_text(tmp_path, PLAIN.replace("Rectum", "007").replace("Bladder", "NO").replace("PTV_High", "70.0"))
    assert list(protocol.structures) == ["PTV", "007", "NO"]
    assert protocol.structures["PTV"].aliases == ("70.0",)


@pytest.mark.parametrize(
    ("plain", "typed", "message"),
    [
        ("weight", "wieght", "line 12: unknown key 'wieght' in Rectum; did you mean weight"),
        ("prescription_gy", "prescription", "did you mean prescription_gy"),
        ("target", "traget", "line 6: .*did you mean target"),
        ("Bladder", "rectum", "line 15: rectum is given twice"),
        ("weight: 2", "weight: 2\n    Weight: 3", "line 13: Weight is given twice"),
        ("weight: 2", "weight: 1,500", "write 1500 or 1.500"),
        ("dose_gy: 50", "dose_gy: 50,4", "line 13: .*point, not a comma"),
        ("weight: 2", "weight_range: [0,5, 2]", "needs 2 values"),
        ("weight: 2", "weight: -2", "line 12: in Rectum, weight should be greater"),
        ("weight: 2", "weight:", "weight has no value"),
        ("weight: 2", "weight: .nan", "must be a number"),
        ("weight: 2", "weight: 2 Gy", "takes no unit"),
        ("at_least: 66", "at_least: 95 cc", "at_least is in Gy or cGy or %"),
        ("metric: D95, ", "", "metric is missing"),
        ("weight: 2", "prescription_gy: 2", "in Rectum, prescription_gy goes with"),
        ("    weight", "\tweight", "line 12: .*spaces, not tabs"),
        ("name: ", "name:\N{NO-BREAK SPACE}", "no-break spaces"),
        ("[PTV_High]", "[PTV_High", "not valid YAML"),
        (PLAIN, "# nothing", "is empty"),
        (PLAIN, "- a list", "must hold 'key: value' entries"),
        (PLAIN, "&a {<<: *a}", "structures is missing"),
    ],
)
def test_errors_are_reported_with_their_line(tmp_path, plain, typed, message):
    with pytest.raises(InputError, match=message) as error:
        load_text(tmp_path, PLAIN.replace(plain, typed))
    assert "mine.yaml" in str(error.value) and "\n" not in str(error.value)


def test_other_encodings_and_unknown_names_say_what_to_do(tmp_path):
    with pytest.raises(InputError, match="save it as UTF-8"):
        load_text(tmp_path, PLAIN.replace("Rectum", "Hüftkopf"), "cp1252")
    with pytest.raises(InputError, match="neither a file nor one of brain, brain_srs"):
        load_protocol("knee")
