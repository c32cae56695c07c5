"""Training, evaluating and writing from Python, and the example script."""

import csv
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from small import COARSE

import beamzero
from beamzero.api.keywords import build_keyword_config
from beamzero.cases.protocols.protocol_file import list_shipped_protocols, load_protocol
from beamzero.evaluation.config import EvaluateConfig
from beamzero.scripts.cli.options import parse_options

SMALL = {"fmo": COARSE, "beams": 3, "candidates": 12}


def test_the_example_runs(tmp_path, capsys, registries):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "own_method.py"))["main"](tmp_path)
    assert json.loads((tmp_path / "plan" / "plan.json").read_text())["method"] == "best_rotation"
    assert "column_generation" in (tmp_path / "plan" / "report.html").read_text("utf-8")
    assert (tmp_path / "plan" / "dvh.csv").read_text().startswith("dose_gy")
    rows = csv.DictReader((tmp_path / "cohort" / "doses.csv").read_text().splitlines())
    row = next(row for row in rows if (row["structure"], row["metric"]) == ("Rectum", "mean"))
    assert f"best_rotation: the rectum's mean dose is {float(row['value']):.1f} Gy" in capsys.readouterr().out


def test_a_trained_network_is_evaluated_to_plain_records_without_writing(tmp_path, monkeypatch):
    protocol = beamzero.read_protocol("prostate") | {"name": "mine", "ring_mm": np.float32(15)}
    options = {"runtime": "inline", "episodes": 1, "count": 2, "val_count": 1, "game": {"games": 2}}
    options |= {"val_tasks": 2, "val_budget": 0}
    options["learner"] = {"steps_per_episode": 1, "batch_episodes": 2}
    with pytest.warns(UserWarning, match="protocol mine on synthetic prostates"):
        run = beamzero.train(tmp_path / "a run, [1]", protocol=protocol, **options, **SMALL)
    assert run.games > 0
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="nobody FAILED"):
        evaluation = beamzero.evaluate(
            ["synthetic:77", "nobody"], methods=["policy"], checkpoint=run.checkpoint, **SMALL
        )
    assert [path.name for path in tmp_path.iterdir()] == ["a run, [1]"]
    (record,) = evaluation.records()
    assert (record["case"], record["method"], record["gap"]) == ("synthetic_77", "policy", 0)
    cells = [cell for row in (record, *evaluation.dose_records()) for cell in row.values()]
    assert {type(cell) for cell in cells} == {str, int, float, bool}


def test_keywords_mean_what_the_commands_options_do():
    keywords = {
        "methods": ("search@64", "equispaced"),
        "constraints": beamzero.Constraints(forbidden=[[150, 210]], fixed=[[90, 270]], avoid_artefacts=False),
        "weights": {"Cord, 'upper'": np.float64(2)},
        "structures": {"PTV": "PTV (#3)", "Bladder": ""},
        "compare": {"old": Path("a b/c,d.pt")},
        "prescription": 60,
        "fmo": {"search": {"tolerance": 1e-5}},
        "search": "puct",
        "checkpoint": None,
    }
    options = [
        *("methods=[search@64,equispaced]", "constraints.forbidden=[[150,210]]", "constraints.fixed=[[90,270]]"),
        *("constraints.avoid_artefacts=false", "weights.Cord, 'upper'=2", "structures={PTV:PTV (#3),Bladder:''}"),
        *("compare.old=a b/c,d.pt", "prescription=60", "fmo.search.tolerance=0.00001", "search=puct"),
    ]
    assert build_keyword_config(EvaluateConfig, keywords) == parse_options(EvaluateConfig, options)


def test_every_shipped_protocol_comes_back_from_its_mapping():
    for name in list_shipped_protocols():
        mapped, shipped = load_protocol(beamzero.read_protocol(name)), load_protocol(name)
        assert mapped == shipped and mapped.model_fields_set == shipped.model_fields_set


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: beamzero.evaluate("synthetic", seedz=2), "did you mean seed"),
        (lambda: beamzero.evaluate([]), "cases is empty"),
        (lambda: beamzero.evaluate(["a/pt_1", "b/pt_1"]), "two cases are called pt_1"),
        (lambda: beamzero.train("run", minutes="soon"), "soon"),
        (lambda: beamzero.score_angles("synthetic", [0], protocol={}), "structures is missing"),
        (lambda: beamzero.score_angles("synthetic", [0], protocol={"structures": {70: {"rol": 1}}}), "'rol' in 70"),
        (lambda: beamzero.choose_beams("synthetic", beams=[5, 7]), "sweep_beams"),
        (lambda: beamzero.write_report(beamzero.Evaluation(), "out", export=["dvh"]), "with a plan only"),
        (lambda: beamzero.write_report("plan.json", "out"), "takes the result of"),
    ],
)
def test_invalid_input_is_named_and_writes_nothing(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(beamzero.InputError, match=message):
        call()
    assert not list(tmp_path.iterdir())
