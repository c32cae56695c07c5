"""Cases that share a CT are one patient."""

import gzip
from dataclasses import replace

import numpy as np
import pytest
from small import make_train_config

from beamzero.cases.cohort import load_case
from beamzero.cases.geometry.structure import Structure
from beamzero.errors import InputError
from beamzero.networks.checkpoint import Checkpoint
from beamzero.selfplay import cohorts
from beamzero.selfplay.records.game_log import read_games
from beamzero.selfplay.training import train


def load_fake_case(reference):
    """Roe/SEED/PLAN stands for a real case. Each further plan on the same CT has fewer voxels in its rectum."""
    _, seed, plan = reference.split("/")
    case = load_case(f"synthetic:{seed}")
    rectum = Structure.from_voxels(case.grid, case.structures["Rectum"].voxels[20 * int(plan) :])
    return replace(case, name=reference, synthetic=False, structures=case.structures | {"Rectum": rectum})


@pytest.fixture(autouse=True)
def real_cases(monkeypatch):
    monkeypatch.setattr(cohorts, "load_case", load_fake_case)


def test_every_case_is_played_and_no_patient_is_on_both_sides_or_named(tmp_path):
    sources = ["Roe/2/0", "Roe/1/0", "Roe/3/0", "Roe/1/1", "Roe/3/1", "Roe/2/1"]
    config = make_train_config(tmp_path, cases="Roe", episodes=4)
    train(config, sources=sources)
    tasks = [episode.task for _, episode in read_games(tmp_path)]
    played = np.array([[task.is_of(case) for task in tasks] for case in map(load_fake_case, sources)])
    assert played.sum(axis=1).tolist() == [1, 1, 0, 1, 0, 1]
    assert len(cohorts.load_cohorts(config, print, sources).validation) == 2
    provenance = Checkpoint.load(tmp_path / "checkpoints" / "best.pt").provenance
    assert len({*provenance.trained_on, *provenance.chosen_on}) == len(provenance.trained_on) + 1 == 3
    assert not any(b"Roe" in gzip.decompress(path.read_bytes()) for path in tmp_path.glob("games/*.gz"))
    with pytest.raises(InputError, match="number of cases changed"):
        train(config, sources=sources[:-1])


def test_one_patients_cases_cannot_validate_each_other(tmp_path, monkeypatch):
    config = make_train_config(tmp_path, cases="Roe")
    with pytest.raises(InputError, match="second patient"):
        cohorts.load_cohorts(config, print, ["Roe/1/0", "Roe/1/1"])
    monkeypatch.setattr(cohorts, "list_cases", lambda *_: ["Roe/1/1"])
    with pytest.raises(InputError, match="also training patients"):
        cohorts.load_cohorts(replace(config, val_cases="others"), print, ["Roe/1/0", "Roe/2/0"])


@pytest.mark.parametrize(("cases", "protocol"), [("synthetic:lung", "prostate"), ("synthetic:mixed", "brain")])
def test_generated_patients_are_not_trained_under_another_sites_protocol(monkeypatch, tmp_path, cases, protocol):
    monkeypatch.setattr(cohorts, "load_case", load_case)
    with pytest.raises(InputError, match="the organs point to protocol="):
        train(replace(make_train_config(tmp_path), cases=cases, count=9, protocol=protocol))


def test_only_real_patients_decide_which_organs_of_a_shipped_protocol_are_missing(monkeypatch, tmp_path):
    def load_case_without_bladder(reference):
        if reference.startswith("synthetic"):
            return load_case(reference)
        case = load_fake_case(reference)
        return replace(case, structures={name: each for name, each in case.structures.items() if name != "Bladder"})

    monkeypatch.setattr(cohorts, "load_case", load_case_without_bladder)
    config, notes = replace(make_train_config(tmp_path), cases="synthetic:mixed", protocol=None), []
    cohorts.load_cohorts(replace(config, count=1, val_count=1), notes.append)
    assert not notes
    config = replace(config, cases="Roe", generated=1, generated_sites=["prostate"])
    cohorts.load_cohorts(config, notes.append, ["synthetic:brain:1", "Roe/1/0", "Roe/2/0"])
    assert len(notes) == 1 and "Bladder" in notes[0] and "protocol prostate" in notes[0]
