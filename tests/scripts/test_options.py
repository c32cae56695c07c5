"""Options as people type them."""

import random
import shlex
from dataclasses import dataclass, field
from typing import Any

import pytest

from beamzero.errors import InputError
from beamzero.scripts.cli.mappings import read_mappings
from beamzero.scripts.cli.options import expand_multirun, parse_options
from beamzero.scripts.cli.schemas import PlanCommand
from beamzero.selfplay.config import TrainConfig

NAMES = [
    "Rückenmark",
    "Spinal Cord",
    "PTV (#3)",
    "PTV 50.4",
    "脊髄",
    "Patient's skin",
    "Lung-GTV+5mm",
    "${x}",
    "???",
    "70",
]


@dataclass
class Settings:
    weights: dict[str, float] = field(default_factory=dict)
    structures: dict[str, str] = field(default_factory=dict)
    compare: dict[str, str] = field(default_factory=dict)
    prescription: Any = None
    fractions: int | None = None


@pytest.mark.parametrize("name", NAMES)
def test_any_name_is_a_key_or_a_value_in_both_forms_quoted_or_not(name):
    for typed in (name, repr(name), f'"{name}"'):
        dotted = [f"weights.{typed}=2", f"structures.{typed}={typed}", f"prescription.{typed}=66"]
        braced = [f"weights={{{typed}:2}}", f"structures={{ {typed} : {typed} }}", f"prescription={{{typed}:66,}}"]
        expected = {"weights": {name: 2}, "structures": {name: name}, "prescription": {name: 66}}
        assert read_mappings(dotted) == read_mappings(braced) == expected
    assert parse_options(Settings, dotted) == Settings(**expected)


def test_whatever_a_message_quotes_is_read_back():
    rng = random.Random(0)
    for _ in range(500):
        names = list({"".join(rng.choices("aü ,:={}()[]#'\"\\.$\t\xa0", k=rng.randint(1, 6))) for _ in range(3)})
        entries = dict(zip(names, reversed(names), strict=True))
        typed = ",".join(f"{key!r}:{value!r}" for key, value in entries.items())
        assert read_mappings([f"structures={{{typed}}}"]) == {"structures": entries}
        assert read_mappings([f"weights.{names[0]!r}=2"]) == {"weights": {names[0]: 2}}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("prescription=60 fractions=30", Settings(prescription=60, fractions=30)),
        ("prescription=60Gy", Settings(prescription="60Gy")),
        ("'prescription={PTV_high:66,PTV low:54 Gy}'", Settings(prescription={"PTV_high": 66, "PTV low": "54 Gy"})),
        ("'weights={A:1,B:2}' +weights.B=3 weights.C:D=4", Settings(weights={"A": 1, "B": 3, "C:D": 4})),
        ("\"structures={A:'',B:x (1, 2)}\" structures.C=", Settings(structures={"A": "", "B": "x (1, 2)", "C": ""})),
        (r"'structures={A:PTV\ \(1\)}' structures.B=1.50", Settings(structures={"A": "PTV (1)", "B": "1.50"})),
        ("'compare.v0.1=runs/seed=1, [a]/best.pt'", Settings(compare={"v0.1": "runs/seed=1, [a]/best.pt"})),
    ],
)
def test_values(line, expected):
    assert parse_options(Settings, shlex.split(line)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("weights.Rectum=much", "needs a number, not 'much'"),
        ("weights=2", "as in weights.NAME=2"),
        ("weights={A:1,A:2}", "twice"),
        ("weights={A:1,5}", "cannot read '5'"),
        ("weights={A:1", "closing brace"),
        ("prescription=A:66 prescription=B:54", "whole option in quotes"),  # what a shell makes of unquoted braces
        ("prescription=60 prescription.PTV=66", "not both"),
    ],
)
def test_invalid_mappings_are_rejected(line, message):
    with pytest.raises(InputError, match=message):
        parse_options(Settings, line.split())


@pytest.mark.parametrize("option", ["angles=[[[0]]]", "angles=[{a:1}]", "export=[[dvh]]", "constraints.fixed=[[[0]]]"])
def test_nested_lists_are_refused(option):
    with pytest.raises(InputError, match=option.partition("=")[0].rpartition(".")[2]):
        parse_options(PlanCommand, ["case=synthetic", option])


def test_sweeps():
    def list_varied(*options):
        return [",".join(changes) for _, changes in expand_multirun(list(options))]

    assert list_varied("network=glob(*)", "minutes=1") == ["network=large", "network=small"]
    assert list_varied("seed=range(0,2)", "structures.Spinal Cord=Rückenmark") == ["seed=0", "seed=1"]
    runs = expand_multirun(["structures.PTV=PTV (#3),Bööst"])
    assert [parse_options(TrainConfig, chosen).structures["PTV"] for chosen, _ in runs] == ["PTV (#3)", "Bööst"]
    for option in ("seed=glob(*)", "network=glob(x*)", "minutes=interval(0,1)", "seed=range(0,0)"):
        with pytest.raises(InputError, match="no values to sweep"):
            expand_multirun([option])
    with pytest.raises(InputError, match="at most"):
        expand_multirun(["seed=range(0,1000000000000)"])
