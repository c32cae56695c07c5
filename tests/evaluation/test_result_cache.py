"""A cached result is served only for the same code, inputs and settings, and says that it is cached."""

import csv
from dataclasses import fields, replace

import numpy as np
from scipy.sparse import csr_array
from small import COARSE_OPTIONS, load_small_inputs, make_plan_config

from beamzero.cases.case import Case, SuppliedInfluence
from beamzero.evaluation import result_cache
from beamzero.evaluation.result_cache import CaseKeys, compute_source_digest
from beamzero.evaluation.results import Evaluation, Result
from beamzero.scripts.main import main


def test_the_source_digest_follows_code_and_data_but_not_reports(tmp_path):
    names = ["dose/__init__.py", "dose/deep/pencil.py", "dose/names.yaml", "reports/__init__.py", "dose/x.pyc"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("a")
    changed = []
    for name in names:
        before = compute_source_digest.__wrapped__(tmp_path)
        (tmp_path / name).write_text("b")
        changed.append(compute_source_digest.__wrapped__(tmp_path) != before)
    assert changed == [True, True, True, False, False]


def test_every_field_of_a_case_counts_but_where_it_is_stored():
    inputs, config = load_small_inputs(), make_plan_config()

    def compute_key(**changes):
        return CaseKeys(replace(inputs, case=replace(inputs.case, **changes))).compute_key("equispaced", config, inputs)

    names = {field.name for field in fields(Case)} - {"influence"}
    assert {name for name in names if compute_key(**{name: "other"}) == compute_key()} == {"name", "dicom_source"}
    matrices = [SuppliedInfluence((0,), (0,), lambda beam, n=n: csr_array(n * np.eye(2))) for n in (1, 1, 2)]
    first, same, other = (compute_key(influence=supplied) for supplied in matrices)
    assert first == same != other


def test_cached_numbers_are_announced_and_end_with_the_source_or_an_edit(tmp_path, capsys, monkeypatch):
    def is_reported_as_cached():
        assert (
            main(["evaluate", "count=1", "methods=[equispaced]", "workers=1", f"out={tmp_path}", *COARSE_OPTIONS]) == 0
        )
        texts = capsys.readouterr().out, (tmp_path / "report.html").read_text("utf-8")
        (is_cached,) = {"1 of 1 results, with their times, come from the cache" in text for text in texts}
        return is_cached

    assert [is_reported_as_cached(), is_reported_as_cached()] == [False, True]
    (entry,) = (tmp_path / "cache").glob("[!.]*.json")
    entry.write_text(entry.read_text().replace('"seed": 0', '"seed": 1'))
    assert not is_reported_as_cached()
    monkeypatch.setattr(result_cache, "compute_source_digest", lambda: "changed")
    assert not is_reported_as_cached()
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert (row["angles_deg"], row["couch_deg"]) == ("0 120 240", "0 0 0")


def test_each_beam_has_its_couch_angle():
    result = Result("a", "x", 0, [90.0, 90.0], 1, 1, 1, 0.0, {}, [], None, True, [], couch_deg=[0.0, 270.0])
    (row,) = csv.DictReader(Evaluation([result]).format_results_csv().splitlines())
    assert (row["angles_deg"], row["couch_deg"]) == ("90 90", "0 270")
